"""The MLP speculator (arXiv 2404.19124): each stage mixes the last state with a token's embedding."""

import math
from typing import Any

from numpy.typing import NDArray

from localspec.engine.heads.graph import Graph
from localspec.engine.heads.network import Network
from localspec.engine.heads.stored import Floats
from localspec.engine.heads.weights import MOST_LAYERS

_EPSILON = 1e-6


class MlpSpeculator:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.depth = network.weights.count("block_count", MOST_LAYERS)
        self._inner = network.weights.count("inner_length", 2**20)
        self._tied = network.weights.says("tie_weights", True)
        self._stages = [self._build(stage) for stage in range(self.depth)]

    def _build(self, stage: int) -> tuple[Graph, NDArray[Any], Floats, Floats]:
        network, inner = self._network, self._inner
        size = inner if stage else network.width
        # The first projection reads the target's width, so it is never tied to the later ones.
        own, projection = (0, min(stage, 1)) if self._tied else (stage, stage)
        embeddings = network.weights.tensor(f"blk.{own}.token_embd.weight", network.n_vocab, inner)
        # With these weights, the target's state makes up half of the last stage's.
        state_weight = 0.5 ** (0.5 / self.depth)
        token_weight = math.sqrt((1 - state_weight**2) * inner / 2)

        graph = Graph(network.executor)
        with graph.building():
            token, given_token = graph.input("I32", 1)
            x, given_state = graph.input("F32", size)
            if stage == 0 and network.weights.says("scale_input", True):
                x = graph.op("scale", graph.op("rms_norm", x, _EPSILON), math.sqrt(0.5))
            x = graph.op(
                "scale", network.linear(graph, f"blk.{projection}.proj", x, inner, size), state_weight
            )
            x = graph.op("add", x, graph.op("scale", graph.op("get_rows", embeddings, token), token_weight))
            x = graph.op("gelu_erf", network.norm(graph, f"blk.{own}.norm", x, inner, _EPSILON))
            result = graph.output(x)
        return graph, given_token, given_state, result

    def advance(self, stage: int, state: Floats, token: int) -> Floats:
        """A stage's state, from the one before it (the target's, for stage 0) and the token that followed."""
        self._network.check_tokens(token)
        graph, given_token, given_state, result = self._stages[stage]
        given_token[0], given_state[0] = token, state
        graph.run()
        return result.copy()

    def logits(self, stage: int, state: Floats) -> Floats:
        return self._network.project(f"blk.{0 if self._tied else stage}.output", state)
