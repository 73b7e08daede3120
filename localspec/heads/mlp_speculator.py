"""The MLP speculator (arXiv 2404.19124): each stage mixes the last state with a token's embedding.

Stage S has `emb.S.weight`, `proj.S.weight`, `ln.S.weight`, `ln.S.bias` and `head.S.weight`, with or without
`speculator.` before them. With `tie_weights`, which needs `n_predict`, stages share all but the first
projection, and a shared tensor may be stored once. `scale_input` normalises the target's state first.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from localspec.engine import HEAD_FORMAT, MOST_LAYERS, Floats, Graph, Network
from localspec.heads.conversion import Conversion
from localspec.heads.method import Evidence, Method, Signs
from localspec.heads.on_ggml import GgmlHead, HeadDrafter
from localspec.heads.published import HeadCheckpoint

_EPSILON = 1e-6


def _evidence(signs: Signs) -> Evidence:
    return Evidence.PROOF if signs.kind == "mlp_speculator" else Evidence.NONE


def convert(checkpoint: HeadCheckpoint, target: Path, out: Path) -> None:
    """Convert the layout that IBM publishes and vLLM reads."""
    config = checkpoint.config
    keys = {key.removeprefix("speculator."): key for key in checkpoint.shapes}
    work = Conversion(checkpoint, target, keys, coarse_outputs=True)
    inner, width = work.matrix_shape("proj.0.weight")
    work.require_width(width)
    tied = bool(config.get("tie_weights"))
    # The number of stages sets the mixing weights, and a tied checkpoint's tensors do not show it.
    counted = None if tied else work.numbered(r"proj\.#\.weight", "stages")
    stages = work.setting(config, "n_predict", counted, most=MOST_LAYERS)

    def source(part: str, stage: int) -> str:
        """Of tied tensors, a checkpoint may hold all the copies or any one."""
        copies = range(stage, stages if tied and (stage or part != "proj") else stage)
        return next((f"{part}.{n}" for n in copies if f"{part}.{n}.weight" in work.shapes), f"{part}.{stage}")

    for stage in range(min(stages, 2) if tied else stages):
        work.layer(source("proj", stage), f"blk.{stage}.proj", inner, inner if stage else width)
        if not (tied and stage):
            work.embeddings(f"{source('emb', stage)}.weight", f"blk.{stage}.token_embd", inner)
            work.layer(source("ln", stage), f"blk.{stage}.norm", inner)
            work.output(f"{source('head', stage)}.weight", f"blk.{stage}.output", inner)
    if tied:
        work.ignore(r"(proj|emb|ln|head)\.\d+\.(weight|bias)")
    metadata = {
        "block_count": stages,
        "inner_length": inner,
        "tie_weights": tied,
        "scale_input": bool(config.get("scale_input")),
    }
    work.write(out, "mlp_speculator", metadata)


class MlpSpeculator:
    """The network: a graph for each stage."""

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

        graph = Graph(network.passes)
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


class MlpDrafter(HeadDrafter[MlpSpeculator]):
    """The drafter. Stage n reads the last verified state and n + 1 tokens after it."""

    def logits(self, tokens: list[int], pending: list[int]) -> Floats:
        state = self._state
        for stage, token in enumerate((tokens[-1], *pending)):
            branch = tuple(pending[:stage])
            if branch not in self._nodes:
                self._nodes[branch] = self._layers.advance(stage, state, token)
            state = self._nodes[branch]
        return self._layers.logits(len(pending), state)

    def _missing(self, pending: list[int]) -> int:
        return sum(tuple(pending[:stage]) not in self._nodes for stage in range(len(pending) + 1))


open_head = partial(GgmlHead, "mlp_speculator", MlpSpeculator, MlpDrafter)
METHOD = Method(_evidence, open_head, convert, HEAD_FORMAT)
