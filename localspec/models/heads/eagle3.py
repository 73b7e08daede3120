"""Converts an EAGLE-3 head to llama.cpp's format, from SafeAILab's, SpecForge's or speculators' layout."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from localspec.engine.header import Header, read_header
from localspec.engine.nextn import support
from localspec.errors import IncompatibleError
from localspec.models.heads.checkpoint import HeadCheckpoint
from localspec.models.heads.conversion import Conversion
from localspec.models.heads.fit import LAYER_IDS, eagle3_layers

FORMAT = 1

# Variants that have the same tensors, but that llama.cpp's graph would run wrongly, with their usual values
_USUAL = {"hidden_act": "silu", "use_aux_hidden_state": True, "norm_output": False, "num_hidden_layers": 1}
_UNUSED = r"t2d|.*\.inv_freq|verifier_(lm_head|norm)\.weight"


def convert(checkpoint: HeadCheckpoint, target: Path, out: Path) -> None:
    header = read_header(target)
    if problem := support.layer_inputs_problem(header.architecture):
        raise IncompatibleError(f"The target {target.name} {problem}.")
    keys = {re.sub(r"^(model\.)?(layers\.0\.)?", _prefix, key): key for key in checkpoint.shapes}
    work = Conversion(checkpoint, target, keys)
    config = _flat_config(checkpoint.config)
    if odd := [key for key, usual in _USUAL.items() if config.get(key) not in (None, usual)]:
        raise work.refusal(f"{odd[0]} is {config[odd[0]]!r:.40}, and only {_USUAL[odd[0]]!r} can run")
    if biases := [key for name, key in keys.items() if name.endswith(".bias")]:
        raise work.refusal(f"llama.cpp runs eagle3 without biases, and it has {biases[0]}")

    width, joined = work.matrix_shape("fc.weight")
    work.require_width(work.setting(config, "target_hidden_size", width, most=2**31))
    work.require_vocabulary(work.setting(config, "vocab_size", work.n_vocab, most=2**31))
    layers = _target_layers(checkpoint, header, work)
    if joined != 3 * work.width:
        raise work.refusal(f"fc.weight reads {joined} values, not three states of {work.width}")
    work.layer("fc", "fc", width, joined)
    if config.get("norm_before_fc"):
        work.layer("input_norm", "enc.output_norm", joined)
    metadata = {
        "tokenizer.ggml.model": "none",  # a head never splits text
        "block_count": 1,
        "context_length": work.setting(config, "max_position_embeddings", 2048, most=2**31 - 1),
        "embedding_length": width,
        "target_layers": layers,
        "target_hidden_size": work.width,
        "norm_before_fc": bool(config.get("norm_before_fc")),
        # vLLM's default for the speculators layout is true
        "norm_before_residual": bool(config.get("norm_before_residual", "speculators_model_type" in config)),
        **_decoder_layer(work, config, width),
    }
    _ends(work, width)
    work.ignore(_UNUSED)
    work.write(out, "eagle3", metadata)


def _prefix(match: re.Match[str]) -> str:
    return "midlayer." if match[2] else ""


def _flat_config(config: dict[str, Any]) -> dict[str, Any]:
    parts = [config.get("eagle_config"), config, config.get("transformer_layer_config")]
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def _target_layers(checkpoint: HeadCheckpoint, target: Header, work: Conversion) -> list[int]:
    layers = eagle3_layers(checkpoint.config, target)
    if layers is None:
        raise work.refusal(f"{LAYER_IDS} in config.json must be three whole numbers")
    if problem := support.layer_ids_problem(target, layers):
        raise IncompatibleError(f"{checkpoint.name} {problem}. Use a head that was trained for this model.")
    return layers


def _decoder_layer(work: Conversion, config: dict[str, Any], width: int) -> dict[str, Any]:
    heads = work.setting(config, "num_attention_heads")
    kv_heads = work.setting(config, "num_key_value_heads", heads)
    size, rest = divmod(work.matrix_shape("midlayer.self_attn.q_proj.weight")[0], heads)
    if rest or size % 2 or size > 1024 or heads % kv_heads or config.get("head_dim") not in (None, size):
        raise work.refusal("the numbers of attention heads in config.json do not fit its tensors")
    inner = work.matrix_shape("midlayer.mlp.gate_proj.weight")[0]

    norms = {
        "input_layernorm": "attn_norm",
        "hidden_norm": "attn_norm_2",
        "post_attention_layernorm": "ffn_norm",
    }
    for old, new in norms.items():
        work.layer(f"midlayer.{old}", f"blk.0.{new}", width)
    for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
        # Hugging Face rotates row i of a head with row i + half; ggml rotates neighbours.
        rows = None if part == "v" else np.arange(count * size).reshape(count, 2, -1).swapaxes(1, 2).ravel()
        work.layer(
            f"midlayer.self_attn.{part}_proj", f"blk.0.attn_{part}", count * size, 2 * width, rows=rows
        )
    work.layer("midlayer.self_attn.o_proj", "blk.0.attn_output", width, heads * size)
    for part, shape in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
        work.layer(f"midlayer.mlp.{part}_proj", f"blk.0.ffn_{part}", *shape)
    return {
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": work.factor(config, "rms_norm_eps", 1e-6),
        **work.rope(config, size),
    }


def _ends(work: Conversion, width: int) -> None:
    """Embeddings or a whole output matrix that the checkpoint lacks are the target's, as it runs."""
    if width != work.width and not {"embed_tokens.weight", "lm_head.weight"} <= work.shapes.keys():
        raise work.refusal("it is not as wide as the target, so it needs its own embed_tokens and lm_head")
    if "embed_tokens.weight" in work.shapes:
        work.embeddings("embed_tokens.weight", "token_embd", width)
    work.layer("norm", "output_norm", width)

    ids = None
    if "d2t" in work.shapes:
        offsets = work.values("d2t")
        if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not len(offsets):
            raise work.refusal("d2t is not a list of whole numbers")
        if len(offsets) != work.n_vocab or offsets.any():
            ids = offsets.astype(np.int64) + np.arange(len(offsets))
            if ids.min() < 0 or ids.max() >= work.n_vocab or len(np.unique(ids)) < len(ids):
                raise work.refusal(f"d2t does not lead to distinct tokens among the target's {work.n_vocab}")
            work.array("d2t", ids)
    if "lm_head.weight" in work.shapes or ids is not None:
        work.output("lm_head.weight" if "lm_head.weight" in work.shapes else None, "output", width, ids)
