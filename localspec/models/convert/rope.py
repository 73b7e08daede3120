"""Carries a checkpoint's rotary embedding settings over to GGUF."""

import math
from typing import Any

import numpy as np

from localspec.errors import ModelFileError, brief
from localspec.models.convert.checkpoint import Floats, positive

# YaRN settings that llama.cpp does not read from the files of these architectures
_FIXED = {"beta_fast": (None, 32), "beta_slow": (None, 1), "truncate": (None, True), "mscale": (None,)}


def rope_settings(config: dict[str, Any], head_size: int, name: str) -> tuple[dict[str, Any], Floats | None]:
    """The metadata, and for Llama 3 scaling the divisor of each frequency."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    usual_base = 2e6 if config["model_type"] == "smollm3" else 1e4
    base = positive(config | rope, "rope_theta", usual_base)
    kind = rope.get("rope_type", rope.get("type", "default"))
    metadata: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": head_size}
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        kind = "partial"
    elif kind == "yarn" and (odd := [key for key, usual in _FIXED.items() if rope.get(key) not in usual]):
        kind = f"yarn with {odd[0]} set"

    if kind == "default":
        return metadata, None
    if kind == "llama3" and config["model_type"] in ("llama", "mistral"):
        return metadata, _llama3_divisors(rope, base, head_size)
    if kind not in ("linear", "yarn"):
        raise ModelFileError(f"Cannot convert {name}: its rope scaling, {brief(kind)}, is not supported.")

    factor = positive(rope, "factor")
    metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind == "yarn":
        trained = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
        metadata["rope.scaling.original_context_length"] = int(trained)
        if rope.get("attention_factor"):  # llama.cpp multiplies this key by YaRN's default factor
            usual = 1 + 0.1 * math.log(factor)
            metadata["rope.scaling.attn_factor"] = positive(rope, "attention_factor") / usual
    return metadata, None


def _llama3_divisors(rope: dict[str, Any], base: float, head_size: int) -> Floats:
    """Fast rotations are kept, slow ones are slowed by the factor, and those between are blended."""
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    turns = positive(rope, "original_max_position_embeddings") * frequencies / (2 * math.pi)
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / positive(rope, "factor")), np.float32)
