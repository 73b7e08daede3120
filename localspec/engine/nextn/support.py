"""Which targets can feed which heads. Importing this module loads nothing native.

llama.cpp has no call that reports this, and aborts the process when it is asked for a state that a graph
lacks. So the lists come from its graph builders, less the hybrid models.
"""

from collections.abc import Sequence
from typing import Any

from localspec.engine.header import Header

ASSISTANT = "gemma4-assistant"  # a separate MTP head, which attends to the cache of a gemma4 target

LAYER_INPUTS = frozenset({
    "llama", "qwen3", "qwen3moe", "qwen3vl", "gemma4", "gpt-oss", "granite", "granitemoe", "granite_swa",
    "minicpm", "hunyuan-dense", "hunyuan_vl", "minimax-m2", "minimax-m3", "mimo2", "mistral-large4", "flint",
    "k2-horizon", "maion-coder", "muse-glimmer", "muse-spark", "sensenova_u1",
})  # fmt: skip
LAST_OUTPUT = frozenset({"gpt-oss"})  # these also give the output of their last layer, before the final norm
MTP_LAYERS = frozenset({
    "cohere2moe", "deepseek2", "deepseek32", "glm-dsa", "glm4moe", "hy_v3", "mellum", "mimo2", "step35",
    "xing4_0",
})  # fmt: skip


def setting(header: Header, key: str, default: Any = None) -> Any:
    """A metadata value of the file's own architecture."""
    return header.metadata.get(f"{header.architecture}.{key}", default)


def whole_number(header: Header, key: str) -> int:
    """Like `setting`, but 0 for a value that is absent or no count."""
    value = setting(header, key)
    return value if type(value) is int and value > 0 else 0


def trunk_layers(header: Header) -> int:
    """The layers of an ordinary pass, which leaves out the MTP layers."""
    return whole_number(header, "block_count") - whole_number(header, "nextn_predict_layers")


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


def mtp_layers_problem(header: Header) -> str | None:
    """Why a file has no MTP layers that can run, as the rest of a sentence that starts with its name."""
    first = f"blk.{trunk_layers(header)}.nextn.eh_proj.weight"
    if not whole_number(header, "nextn_predict_layers") or all(t.name != first for t in header.tensors):
        return "holds no MTP layers. Name a separate MTP head as the draft model, or use another method"
    if header.architecture not in MTP_LAYERS:
        return f"has MTP layers ({header.architecture[:64]}) that cannot run here. Use another method"
    return None
