"""Medusa (arXiv 2401.10774): from one hidden state, head i predicts the token i + 2 positions on."""

from localspec.engine.heads.graph import Graph
from localspec.engine.heads.network import Network
from localspec.engine.heads.stored import Floats
from localspec.engine.heads.weights import MOST_LAYERS


class Medusa:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.depth = network.weights.count("head_count", MOST_LAYERS)
        self._layers = network.weights.count("block_count", MOST_LAYERS, least=0)
        self._shared_output = "output.weight" in network.weights.stored
        self._heads = [self._build(head) for head in range(self.depth)] if self._layers else []

    def _build(self, head: int) -> tuple[Graph, Floats, Floats]:
        network, width = self._network, self._network.width
        graph = Graph(network.executor)
        with graph.building():
            x, given = graph.input("F32", width)
            for layer in range(self._layers):
                change = network.linear(graph, f"head.{head}.blk.{layer}", x, width, width)
                x = graph.op("add", x, graph.op("silu", change))
            feature = graph.output(x)
        return graph, given, feature

    def logits(self, head: int, state: Floats) -> Floats:
        """Runs this head alone."""
        if self._heads:
            graph, given, feature = self._heads[head]
            given[0] = state
            graph.run()
            state = feature
        return self._network.project("output" if self._shared_output else f"head.{head}.output", state)
