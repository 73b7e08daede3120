"""Converts Medusa heads, in the original layout or in vLLM's."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.engine.heads.weights import FORMAT
from localspec.models.heads.checkpoint import HeadCheckpoint
from localspec.models.heads.conversion import Conversion

__all__ = ["FORMAT", "convert"]

_PREFIX = re.compile(r"(?:.*\.)?medusa_heads?\.")


def convert(checkpoint: HeadCheckpoint, target: Path, out: Path) -> None:
    """The tensors give the numbers of heads and layers, because published configs often misstate them."""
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
