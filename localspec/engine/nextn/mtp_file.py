"""Checks MTP layers against their target, before llama.cpp runs them. Loads nothing native."""

from localspec.engine.header import Array, Header
from localspec.engine.nextn import checks
from localspec.engine.nextn.support import ASSISTANT, mtp_layers_problem, setting, trunk_layers, whole_number
from localspec.errors import IncompatibleError

_SEVERAL = ("step35", "mimo2", "hy_v3")  # the other graphs abort on a second MTP layer
_LATENT = ("deepseek2", "deepseek32", "glm-dsa", "xing4_0")  # their MTP graphs have only latent attention
_DENSE = ("ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = ("ffn_gate_inp", "ffn_down_exps")
_MAY_DIFFER = ("block_count", "nextn_predict_layers", "context_length")


def check(head: Header, target: Header) -> int:
    """Returns how many heads take turns while drafting. For layers inside the target, pass it twice."""
    if head.architecture == ASSISTANT:
        _check_assistant(head, target)
        return 1
    if problem := mtp_layers_problem(head):
        raise IncompatibleError(f"{head.shards[0].name} {problem}.")
    if head.shards != target.shards:
        _check_split_off(head, target)
    heads, names = whole_number(head, "nextn_predict_layers"), {tensor.name for tensor in head.tensors}
    architecture = head.architecture
    if (heads > 1 and architecture not in _SEVERAL) or setting(head, "attention.temperature_scale"):
        raise IncompatibleError(f"llama.cpp cannot run the MTP layers of {head.shards[0].name}.")
    for layer in range(trunk_layers(head), trunk_layers(head) + heads):
        block = f"blk.{layer}"
        dense = architecture == "mimo2" or (
            architecture in _SEVERAL and f"{block}.ffn_gate_inp.weight" not in names
        )
        needed = ["nextn.eh_proj", "nextn.enorm", "nextn.hnorm", *(_DENSE if dense else _EXPERTS)]
        needed += ["attn_k_b"] * (architecture in _LATENT) + ["attn_qkv"] * (architecture == "mimo2")
        needed += ["nextn.shared_head_head"] * (architecture == "step35" and "output.weight" not in names)
        if missing := [part for part in needed if f"{block}.{part}.weight" not in names]:
            checks.damaged(head, f"its MTP layer lacks {block}.{missing[0]}.weight")
    return heads


def _check_split_off(head: Header, target: Header) -> None:
    """A file with only a model's MTP layers repeats that model's settings, which are known to load."""
    checks.require_equal(head, target, "the architecture", head.architecture, target.architecture)
    sizes = (setting(header, "embedding_length") for header in (head, target))
    checks.require_equal(head, target, "the hidden size", *sizes)
    checks.require_equal(head, target, "a layer count of", trunk_layers(head), trunk_layers(target))
    checks.check_common(head, target, experts=True)
    prefix, layers = f"{head.architecture}.", trunk_layers(head)
    keys = {key.removeprefix(prefix) for key in head.metadata | target.metadata if key.startswith(prefix)}
    for key in sorted(keys.difference(_MAY_DIFFER)):
        values = (setting(header, key) for header in (head, target))
        checks.require_equal(
            head, target, key, *(v.read()[:layers] if isinstance(v, Array) else v for v in values)
        )


def _check_assistant(head: Header, target: Header) -> None:
    if target.architecture != "gemma4":
        checks.mismatched(head, target, f"needs a gemma4 target, not {target.architecture[:64]}")
    hidden = whole_number(target, "embedding_length")
    checks.require_equal(head, target, "the hidden size", setting(head, "embedding_length_out"), hidden)
    checks.check_common(head, target)
    if setting(head, "nextn_predict_layers") != setting(head, "block_count"):
        checks.damaged(head, "not all of its layers are MTP layers")
    checks.per_layer(head, "feed_forward_length")
    checks.count(head, "attention.sliding_window")
    windowed = _windowed(head)
    if not any(windowed):
        checks.damaged(head, "none of its layers has a sliding window")

    # Layers with a window read the cache of the target's last layer but one, and the others that of its last.
    sources, cached = (
        _windowed(target),
        trunk_layers(target) - whole_number(target, "attention.shared_kv_layers"),
    )
    if sources[-2:] != [True, False] or sources[cached - 2 : cached] != [True, False]:
        checks.mismatched(head, target, "needs a windowed and then a full layer at the end of the target")
    theirs = checks.key_heads(target)
    for has_window, ours in zip(windowed, checks.key_heads(head), strict=True):
        sizes = (checks.head_size(header, "_swa" * has_window) for header in (head, target))
        checks.require_equal(head, target, "the head size", *sizes)
        checks.require_equal(head, target, "a key head count of", ours, theirs[cached - 1 - has_window])


def _windowed(header: Header) -> list[bool]:
    pattern = setting(header, "attention.sliding_window_pattern")
    if not isinstance(pattern, Array) or len(pattern) != setting(header, "block_count"):
        checks.damaged(header, "it does not say which of its layers have a sliding window")
    return [bool(each) for each in pattern.read()]
