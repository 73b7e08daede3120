"""Multi-token prediction: layers inside the target's file, the same split off, or Gemma 4's assistant.

A single layer is fed its own state, so it drafts to any depth. Several draft one token each, and all read the
target's states for the verified positions. Layers in the target take its GPU settings. The assistant attends
to the target's cache and never writes to it, so it takes the target's context, cache types and rope.
llama.cpp does not use its centroids.
"""

from pathlib import Path

from localspec.engine import (
    ASSISTANT,
    MTP_LATENT,
    MTP_LAYERS,
    MTP_OUTPUT_STATES,
    MTP_SEVERAL,
    GraphKind,
    Knobs,
    LlamaModel,
    NextnTap,
)
from localspec.engine.protocol import Logits, States
from localspec.errors import EngineError, IncompatibleError
from localspec.gguf_header import Array, Header, read_header
from localspec.heads import gguf_checks as checks
from localspec.heads.gguf_checks import trunk_layers
from localspec.heads.method import Evidence, Head, Method, Signs
from localspec.heads.on_llama import Branch, CachedDrafter, FeedbackDrafter, LlamaHead

_DENSE = ("ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = ("ffn_gate_inp", "ffn_down_exps")
_MAY_DIFFER = ("block_count", "nextn_predict_layers", "context_length")


def _evidence(signs: Signs) -> Evidence:
    named = signs.kind.rpartition("_")[2] == "mtp" or signs.kind == ASSISTANT.replace("-", "_")
    return Evidence.PROOF if named else Evidence.NONE


def mtp_layers_problem(header: Header) -> str | None:
    """Why a file has no MTP layers that can run, as the rest of a sentence that starts with its name."""
    first = f"blk.{trunk_layers(header)}.nextn.eh_proj.weight"
    if not header.count("nextn_predict_layers") or all(t.name != first for t in header.tensors):
        return "holds no MTP layers. Name a separate MTP head as the draft model, or use another method"
    if header.architecture not in MTP_LAYERS:
        return f"has MTP layers ({header.architecture[:64]}) that cannot run here. Use another method"
    return None


def check_file(head: Header, target: Header) -> int:
    """Check MTP layers, and return how many take turns. For layers inside the target, pass it twice."""
    if head.architecture == ASSISTANT:
        _check_assistant(head, target)
        return 1
    if problem := mtp_layers_problem(head):
        raise IncompatibleError(f"{head.shards[0].name} {problem}.")
    if head.shards != target.shards:
        _check_split_off(head, target)
    heads, names = head.count("nextn_predict_layers"), {tensor.name for tensor in head.tensors}
    architecture = head.architecture
    if (heads > 1 and architecture not in MTP_SEVERAL) or head.setting("attention.temperature_scale"):
        raise IncompatibleError(f"llama.cpp cannot run the MTP layers of {head.shards[0].name}.")
    for layer in range(trunk_layers(head), trunk_layers(head) + heads):
        block = f"blk.{layer}"
        dense = architecture in ("mimo2", "qwen35") or (
            architecture in MTP_SEVERAL and f"{block}.ffn_gate_inp.weight" not in names
        )
        needed = ["nextn.eh_proj", "nextn.enorm", "nextn.hnorm", *(_DENSE if dense else _EXPERTS)]
        needed += ["attn_k_b"] * (architecture in MTP_LATENT) + ["attn_qkv"] * (architecture == "mimo2")
        needed += ["nextn.shared_head_head"] * (architecture == "step35" and "output.weight" not in names)
        if missing := [part for part in needed if f"{block}.{part}.weight" not in names]:
            checks.damaged(head, f"its MTP layer lacks {block}.{missing[0]}.weight")
    return heads


def _check_split_off(head: Header, target: Header) -> None:
    """A file with only a model's MTP layers repeats that model's settings, which are known to load."""
    checks.require_equal(head, target, "the architecture", head.architecture, target.architecture)
    sizes = (header.setting("embedding_length") for header in (head, target))
    checks.require_equal(head, target, "the hidden size", *sizes)
    checks.require_equal(head, target, "a layer count of", trunk_layers(head), trunk_layers(target))
    checks.check_common(head, target, experts=True)
    prefix, layers = f"{head.architecture}.", trunk_layers(head)
    keys = {key.removeprefix(prefix) for key in head.metadata | target.metadata if key.startswith(prefix)}
    for key in sorted(keys.difference(_MAY_DIFFER)):
        values = (header.setting(key) for header in (head, target))
        checks.require_equal(
            head, target, key, *(v.read()[:layers] if isinstance(v, Array) else v for v in values)
        )


def _check_assistant(head: Header, target: Header) -> None:
    if target.architecture != "gemma4":
        checks.mismatched(head, target, f"needs a gemma4 target, not {target.architecture[:64]}")
    hidden = target.count("embedding_length")
    checks.require_equal(head, target, "the hidden size", head.setting("embedding_length_out"), hidden)
    checks.check_common(head, target)
    if head.setting("nextn_predict_layers") != head.setting("block_count"):
        checks.damaged(head, "not all of its layers are MTP layers")
    checks.per_layer(head, "feed_forward_length")
    checks.count(head, "attention.sliding_window")
    windowed = _windowed(head)
    if not any(windowed):
        checks.damaged(head, "none of its layers has a sliding window")

    # Layers with a window read the cache of the target's last layer but one, and the others that of its last.
    sources, cached = (
        _windowed(target),
        trunk_layers(target) - target.count("attention.shared_kv_layers"),
    )
    if sources[-2:] != [True, False] or sources[cached - 2 : cached] != [True, False]:
        checks.mismatched(head, target, "needs a windowed and then a full layer at the end of the target")
    theirs = checks.key_heads(target)
    for has_window, ours in zip(windowed, checks.key_heads(head), strict=True):
        sizes = (checks.head_size(header, "_swa" * has_window) for header in (head, target))
        checks.require_equal(head, target, "the head size", *sizes)
        checks.require_equal(head, target, "a key head count of", ours, theirs[cached - 1 - has_window])


def _windowed(header: Header) -> list[bool]:
    pattern = header.setting("attention.sliding_window_pattern")
    if not isinstance(pattern, Array) or len(pattern) != header.setting("block_count"):
        checks.damaged(header, "it does not say which of its layers have a sliding window")
    return [bool(each) for each in pattern.read()]


class AssistantDrafter(FeedbackDrafter):
    """The drafter for Gemma 4's head, which reads the target's cache and drafts at one position."""

    def read(self, tokens: list[int]) -> None:
        """The target has read them for it."""

    def _most_states(self) -> int:
        return 1

    def _cost(self, tokens: list[int], path: Branch) -> int | None:
        if not len(self._target.cached[self._slot]) == len(tokens) - 1 == self._positions[-1] + 1:
            return None
        return 1 + sum(path[:depth] not in self._after for depth in range(len(path)))

    def _step(self, tokens: list[int], path: Branch) -> tuple[Logits, States] | None:
        token, state = (path[-1], self._after[path[:-1]]) if path else (tokens[-1], self._states[-1])
        return self._context.run(self._slot, len(tokens) - 1, [token], state[None])


def open_head(path: Path, target: LlamaModel, knobs: Knobs) -> Head:
    header = read_header(path)
    if header.shards[0].samefile(target.path):
        header = target.header
    heads = check_file(header, target.header)
    if header is target.header and not target.load_mtp:
        raise EngineError(f"{target.path.name} was loaded without its MTP layers.")
    assistant = header.architecture == ASSISTANT
    kind = GraphKind(heads, shares_cache=assistant, output_states=header.architecture in MTP_OUTPUT_STATES)
    drafter = AssistantDrafter if assistant else CachedDrafter
    return LlamaHead(
        "mtp", header, target, knobs, lambda: NextnTap(target, every_row=not assistant), kind, drafter
    )


METHOD = Method(_evidence, open_head, layers_problem=mtp_layers_problem, check_file=check_file)
