"""Medusa (arXiv 2401.10774): from one hidden state, head i predicts the token i + 2 positions on.

- The original layout has `H.L.linear.weight` and `.bias` for head H and layer L, and the output matrix
  `H.N.weight` after N layers. vLLM's has `blocks.H.layers.L.weight`, with or without a bias, and
  `lm_heads.H.weight` or one `lm_head.weight`. The tensors give the counts; the config's are not read.
- With `original_lm_head` all heads share the first matrix, and with no matrix they use the target's.
- `token_map` limits the heads to those tokens, unless `truncated_vocab_size` is the whole vocabulary.
  `logit_scale` applies.
- Names may start with `medusa_head.` or `medusa_heads.`. The other tensors are then the base model's.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from localspec.engine import HEAD_FORMAT, MOST_LAYERS, Floats, Graph, Network
from localspec.heads.conversion import Conversion
from localspec.heads.method import Evidence, Method, Signs
from localspec.heads.on_ggml import GgmlHead, HeadDrafter
from localspec.heads.published import HeadCheckpoint

_OUTPUT = re.compile(r"(medusa_head\.)?\d+\.\d+\.weight")
_PREFIX = re.compile(r"(?:.*\.)?medusa_heads?\.")


def _evidence(signs: Signs) -> Evidence:
    named = signs.kind == "medusa" or "medusa_num_heads" in signs.config or "medusa_head" in signs.parts
    return Evidence.PROOF if named else Evidence.NONE


def _stated_sizes(checkpoint: HeadCheckpoint) -> tuple[int, int] | None:
    """The width and vocabulary of an output matrix, since the original config gives no sizes."""
    shapes = (shape for name, shape in checkpoint.shapes.items() if _OUTPUT.fullmatch(name))
    return next(((shape[1], shape[0]) for shape in shapes if len(shape) == 2), None)


def convert(checkpoint: HeadCheckpoint, target: Path, out: Path) -> None:
    """Convert the original layout or vLLM's. Configs often misstate the counts, so the tensors give them."""
    work, config = Conversion(checkpoint, target, _keys(checkpoint), coarse_outputs=True), checkpoint.config
    layers = work.numbered(r"blocks\.\d+\.layers\.#\.weight", "layers")
    heads = work.numbered(r"(?:blocks|lm_heads)\.#\..*", "heads")
    if not heads:
        raise work.refusal("it has no Medusa tensors, such as 0.0.linear.weight or blocks.0.layers.0.weight")
    first = "blocks.0.layers.0.weight" if layers else "lm_heads.0.weight"
    work.require_width(work.matrix_shape(first)[1])
    tokens, scale = _token_map(work, config), work.factor(config, "logit_scale", 1.0)

    own = [name for name in ("lm_head.weight", "lm_heads.0.weight") if name in work.shapes]
    shared = bool(config.get("original_lm_head")) or "lm_heads.0.weight" not in own
    if shared:
        work.output(own[0] if own else None, "output", work.width, tokens, scale)
        if config.get("original_lm_head"):
            work.ignore(r"lm_heads\.\d+\.weight")
    for head in range(heads):
        for layer in range(layers):
            work.layer(f"blocks.{head}.layers.{layer}", f"head.{head}.blk.{layer}", work.width, work.width)
        if not shared:
            work.output(f"lm_heads.{head}.weight", f"head.{head}.output", work.width, tokens, scale)
    work.write(out, "medusa", {"head_count": heads, "block_count": layers})


def _keys(checkpoint: HeadCheckpoint) -> dict[str, str]:
    """By vLLM's names. Where the heads were saved inside their base model, the rest of it is left out."""
    inside = [key for key in checkpoint.shapes if _PREFIX.match(key)]
    keys = {}
    for key in [*inside, *checkpoint.shapes.keys() & {"token_map"}] if inside else checkpoint.shapes:
        name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", _PREFIX.sub("", key))
        keys[re.sub(r"^(\d+)\.\d+\.weight$", r"lm_heads.\1.weight", name)] = key
    return keys


def _token_map(work: Conversion, config: dict[str, Any]) -> NDArray[np.int32] | None:
    """The tokens that the heads can predict, if those are not all."""
    stated = work.setting(config, "vocab_size", work.n_vocab, most=2**31)
    truncated = work.setting(config, "truncated_vocab_size", stated, most=2**31)
    if "token_map" not in work.shapes:
        if truncated < stated:
            raise work.refusal("config.json sets truncated_vocab_size, but it lacks the tensor token_map")
        return None
    work.require_vocabulary(stated)
    tokens = work.values("token_map")
    if config.get("truncated_vocab_size") and truncated >= stated:
        return None
    if tokens.dtype.kind == "f" or tokens.ndim != 1 or not 0 < len(np.unique(tokens)) == len(tokens):
        raise work.refusal("token_map is not a list of distinct tokens")
    if tokens.min() < 0 or tokens.max() >= work.n_vocab:
        raise work.refusal(f"token_map names a token outside the vocabulary of {work.n_vocab}")
    if len(tokens) == work.n_vocab:
        return None
    work.array("token_map", mapped := tokens.astype(np.int32))
    return mapped


class Medusa:
    """The network: for each head, residual layers and an output matrix."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.depth = network.weights.count("head_count", MOST_LAYERS)
        self._layers = network.weights.count("block_count", MOST_LAYERS, least=0)
        self._shared_output = "output.weight" in network.weights.stored
        self._heads = [self._build(head) for head in range(self.depth)] if self._layers else []

    def _build(self, head: int) -> tuple[Graph, Floats, Floats]:
        network, width = self._network, self._network.width
        graph = Graph(network.passes)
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


class MedusaDrafter(HeadDrafter[Medusa]):
    """The drafter. Each head reads only the last verified state, so one serves a whole depth."""

    def logits(self, tokens: list[int], pending: list[int]) -> Floats:
        depth = (len(pending),)
        if depth not in self._nodes:
            self._nodes[depth] = self._layers.logits(len(pending), self._state)
        return cast(Floats, self._nodes[depth])

    def _missing(self, pending: list[int]) -> int:
        return 1


open_head = partial(GgmlHead, "medusa", Medusa, MedusaDrafter)
METHOD = Method(_evidence, open_head, convert, HEAD_FORMAT, stated_sizes=_stated_sizes)
