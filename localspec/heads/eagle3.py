"""EAGLE-3: one decoder layer that reads the inputs of three of the target's layers. llama.cpp runs it.

- SafeAILab's layout (`midlayer.*`) reads the inputs of layers 2, n/2 and n-3 of n.
- SpecForge's names layers by their outputs, in `eagle_config.eagle_aux_hidden_state_layer_ids`.
- That of speculators (`layers.0.*`, `transformer_layer_config`) and a GGUF name them by their inputs.

Only gpt-oss can supply the output of its last layer. `d2t`, `norm_before_residual`, `norm_before_fc` and rope
scaling carry over; a sliding window does not. Missing embeddings and output matrices are the target's, with
no copy. The graph computes logits for every row that it reads, so a small vocabulary also reads faster.

Refused: more than one layer, other than three states, biases, `norm_output`, and parallel drafting.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from localspec.engine import LAST_OUTPUT, LAYER_INPUTS, GraphKind, Knobs, LayerTap, LlamaModel, stored_tensors
from localspec.errors import IncompatibleError
from localspec.gguf_header import Array, Header, read_header
from localspec.heads import gguf_checks as checks
from localspec.heads.conversion import Conversion
from localspec.heads.gguf_checks import trunk_layers
from localspec.heads.method import Evidence, Head, Method, Signs
from localspec.heads.on_llama import LlamaHead
from localspec.heads.published import HeadCheckpoint

FORMAT = 1

# Variants that have the same tensors, but that llama.cpp's graph would run wrongly, with their usual values
_USUAL = {"hidden_act": "silu", "use_aux_hidden_state": True, "norm_output": False, "num_hidden_layers": 1}
_UNUSED = r"t2d|.*\.inv_freq|verifier_(lm_head|norm)\.weight"
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def _evidence(signs: Signs) -> Evidence:
    if "eagle3" in signs.kind + signs.classes or signs.parts & {"midlayer", "hidden_norm"}:
        return Evidence.VARIANT
    return Evidence.HINT if "draft_vocab_size" in signs.config else Evidence.NONE


def layer_inputs_problem(architecture: str) -> str | None:
    """Why a target cannot use EAGLE-3, as the rest of a sentence that starts with its name."""
    if architecture in LAYER_INPUTS:
        return None
    return (
        f"is a {architecture[:64]} model, whose inner states llama.cpp does not expose, "
        "so it cannot use eagle3. Use another method"
    )


def layer_ids_problem(target: Header, layers: Sequence[Any]) -> str | None:
    """Why a head cannot read the inputs of these layers, as the rest of a sentence about the head."""
    count = trunk_layers(target)
    most = count if target.architecture in LAST_OUTPUT else count - 1
    for layer in layers:
        if type(layer) is not int or not 0 <= layer <= most:
            return f"reads the input of layer {layer!r:.40}, and the target has {count} layers, from 0"
    return None


def eagle3_layers(config: Mapping[str, Any], target: Header) -> list[int] | None:
    """The layers whose inputs an EAGLE-3 checkpoint reads. None if its config names them wrongly.

    speculators and vLLM name those layers. SpecForge, under `eagle_config`, names the ones before them.
    """
    layers, shift, nested = config.get(LAYER_IDS), 0, config.get("eagle_config")
    if layers is None and isinstance(nested, dict):
        layers, shift = nested.get(LAYER_IDS), 1
    if layers is None:
        count = trunk_layers(target)
        return [2, count // 2, count - 3]
    if not isinstance(layers, list) or len(layers) != 3 or any(type(each) is not int for each in layers):
        return None
    return [layer + shift for layer in layers]


def convert(checkpoint: HeadCheckpoint, target: Path, out: Path) -> None:
    """Convert SafeAILab's, SpecForge's or speculators' layout to llama.cpp's format."""
    header = read_header(target)
    if problem := layer_inputs_problem(header.architecture):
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
    if problem := layer_ids_problem(target, layers):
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


def check_file(head: Header, target: Header) -> list[int]:
    """Check a GGUF head before llama.cpp sees it. Returns the target's layers whose inputs it reads."""
    if head.architecture != "eagle3":
        raise IncompatibleError(f"{head.shards[0]} is a {head.architecture[:64]} file, not an eagle3 head.")
    if problem := layer_inputs_problem(target.architecture):
        raise IncompatibleError(f"The target {target.shards[0].name} {problem}.")
    hidden, width = target.count("embedding_length"), checks.count(head, "embedding_length")
    checks.require_equal(head, target, "the hidden size", head.setting("target_hidden_size"), hidden)
    checks.check_common(head, target)
    if head.setting("block_count") != 1 or head.setting("nextn_predict_layers"):
        checks.damaged(head, "an eagle3 head has exactly one layer")
    if head.setting("embedding_length_out") not in (None, 0, width):
        checks.damaged(head, "its input and output widths differ")
    checks.head_size(head)
    checks.key_heads(head)
    checks.per_layer(head, "feed_forward_length")
    _check_ends(head, target, borrowable=width == hidden)

    stored = head.setting("target_layers")
    if not isinstance(stored, Array) or len(stored) != 3:
        checks.damaged(head, "it does not name three layers of the target")
    layers = stored.read()
    if problem := layer_ids_problem(target, layers):
        checks.mismatched(head, target, problem)
    return layers


def _check_ends(head: Header, target: Header, *, borrowable: bool) -> None:
    """A head may lack embeddings or an output matrix, and then uses the target's."""
    tensors, n_vocab = {tensor.name: tensor for tensor in head.tensors}, checks.vocabulary_size(target)
    for name in ("token_embd.weight", "output.weight"):
        if name not in tensors and not borrowable:
            checks.mismatched(head, target, f"has no {name}, and the target's has another width")
    if (embeddings := tensors.get("token_embd.weight")) and embeddings.shape[1:2] < (n_vocab,):
        checks.damaged(head, f"it has embeddings for fewer than {n_vocab} tokens")
    if (d2t := tensors.get("d2t")) and (
        d2t.type != "I64" or not d2t.n_bytes or "output.weight" not in tensors
    ):
        checks.damaged(head, "d2t must hold 64-bit ids, one for each row of the head's own output matrix")


def open_head(path: Path, target: LlamaModel, knobs: Knobs) -> Head:
    header = read_header(path)
    layers = check_file(header, target.header)
    if d2t := stored_tensors(path).get("d2t"):  # llama.cpp writes logits to these places unchecked
        ids = d2t.data.view("<i8")
        if ids.min() < 0 or ids.max() >= target.n_vocab or len(np.unique(ids)) < len(ids):
            checks.damaged(header, "d2t does not hold distinct ids of the target's tokens")
    kind = GraphKind(encoder=True, output_states=True)
    return LlamaHead("eagle3", header, target, knobs, lambda: LayerTap(target, layers), kind)


METHOD = Method(
    _evidence,
    open_head,
    convert,
    FORMAT,
    target_problem=layer_inputs_problem,
    config_problem=lambda config, target: layer_ids_problem(target, eagle3_layers(config, target) or ()),
    check_file=check_file,
)
