"""The gate: whether a model can run and whether a pair can speculate, decided without loading weights.

It knows no head. `localspec.heads.judge` finds the facts about those, and passes them in.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from localspec import engine
from localspec.engine import (
    LLAMA_MAX_LAYERS,
    LLAMA_POOLING_TYPE_CLS,
    LLAMA_POOLING_TYPE_LAST,
    LLAMA_POOLING_TYPE_MEAN,
    LLAMA_POOLING_TYPE_RANK,
    ROLL_BACK,
    WITHOUT_CACHE,
)
from localspec.gguf_header import Header
from localspec.models import tokenizer_match
from localspec.models.ref import ModelRef

_POOLINGS = LLAMA_POOLING_TYPE_MEAN, LLAMA_POOLING_TYPE_CLS, LLAMA_POOLING_TYPE_LAST
_HYBRID = "its recurrent state cannot be rolled back when a drafted token is rejected"
_IS_HEAD = "is a draft head ({}), which cannot run as a model of its own"


@dataclass(frozen=True)
class Verdict:
    ok: bool
    reason: str
    known: bool = True  # false if `ok` only means that a model is absent and nothing is recorded about it


@dataclass(frozen=True)
class Facts:
    """What is known of a model."""

    ref: ModelRef
    header: Header | None  # None until the model is downloaded
    head: str | None = None  # the architecture or method that shows it to be a head
    layers_only: bool = False  # it holds a model's MTP layers without the model
    rolls_back: bool = False  # it is a hybrid that will keep a snapshot of its state for each drafted token

    @property
    def architecture(self) -> str | None:
        if self.header:
            return self.header.architecture
        return self.ref.entry.architecture if self.ref.entry else None

    @property
    def vocab_size(self) -> int | None:
        if self.header:
            return tokenizer_match.size(self.header)
        return self.ref.entry.vocab_size if self.ref.entry else None

    def __str__(self) -> str:
        return f"{self.ref.name} ({self.architecture})" if self.architecture else self.ref.name


def judge(target: Facts, draft: Facts | None = None, *, any_tokenizer: bool = False) -> Verdict:
    """Whether this target can speculate, and with this draft model.

    A model that is not present is judged by what the registry records, and passes where nothing is recorded.
    """
    models = [model for model in (target, draft) if model]
    if problem := _cannot_speculate(target):
        return Verdict(False, f"The target {target.ref.name} {problem}.")
    if draft and (problem := _cannot_speculate(draft)):
        return Verdict(False, f"The draft {draft.ref.name} {problem}.")
    if draft and not any_tokenizer and (difference := _vocabulary_difference(target, draft)):
        remedy = "--method universal drafts with any tokenizer."
        return Verdict(
            False, f"The tokenizers of {target.ref} and {draft.ref} differ: {difference}. {remedy}"
        )

    pair = f"{models[0]} can speculate" + "".join(f" with {model}" for model in models[1:])
    absent = [model for model in models if model.header is None]
    if unknown := [model.ref.name for model in absent if not model.architecture]:
        return _unknown(unknown[0])
    if absent:
        return Verdict(True, f"{pair}, going by the registry. The files are checked once downloaded.")
    if any_tokenizer:
        return Verdict(True, f"{pair} as a universal draft, which needs no shared tokenizer.")
    return Verdict(True, f"{pair}{': their tokenizers match' if draft else ''}.")


def with_rollback(target: Facts, wanted: bool, judged: Callable[[Facts], Verdict]) -> Verdict:
    """`judged(target)`, with rollback if that is `wanted`. Otherwise the refusal names the flag."""
    if target.architecture not in ROLL_BACK:
        return judged(target)
    verdict = judged(replace(target, rolls_back=wanted))
    if wanted or _HYBRID not in verdict.reason:
        return verdict
    return replace(
        verdict, reason=f"{verdict.reason} It runs plainly unless --hybrid rollback turns speculation on."
    )


def _unknown(name: str) -> Verdict:
    needs = "It can run only if it comes as a GGUF file, or as a checkpoint of a kind that localspec converts"
    return Verdict(True, f"Nothing is known yet about {name}. {needs}.", known=False)


def judge_head(target: Facts, ref: ModelRef, method: str, *, present: bool) -> Verdict:
    """The verdict on a head in which no misfit was found. `present`: its weights are on this machine."""
    if target.architecture is None:
        return _unknown(target.ref.name)
    pair = f"{target} can speculate with the {method} head {ref.name}"
    if target.header and present:
        return Verdict(True, f"{pair}: no mismatch shows in their headers.")
    if not (ref.entry and ref.entry.architecture):
        return _unknown(target.ref.name if present else ref.name)
    if difference := _vocabulary_difference(target, Facts(ref, None)):
        return Verdict(False, f"The tokenizers of {target.ref} and {ref} differ: {difference}.")
    return Verdict(True, f"{pair}, going by the registry. The files are checked once downloaded.")


def judge_own_layers(target: Facts, method: str) -> Verdict:
    """The verdict on a head inside the target's file, in which no misfit was found."""
    if target.header is None:
        return _unknown(target.ref.name)
    return Verdict(True, f"{target} can speculate with its own {method.upper()} layers.")


def embeds(facts: Facts) -> bool:
    """Whether a model makes vectors or scores, by its file or else by what the registry records."""
    return pools(facts.header) if facts.header else facts.architecture in WITHOUT_CACHE


def reranks(header: Header) -> bool:
    """Whether it is an encoder with a classifier of one score on top."""
    shapes = {tensor.name: tensor.shape for tensor in header.tensors}
    last = shapes.get("cls.output.weight") or shapes.get("cls.weight")
    ranked = header.setting("pooling_type", LLAMA_POOLING_TYPE_RANK) == LLAMA_POOLING_TYPE_RANK
    return bool(last and last[1:] in ((), (1,)) and ranked and _is_encoder(header.architecture, header))


def pools(header: Header) -> bool:
    return header.setting("pooling_type") in _POOLINGS or reranks(header)


def embeds_in_pieces(header: Header) -> bool:
    """Whether an embedding model may read a text in several passes: a decoder pooled by its last token."""
    return header.setting("pooling_type") == LLAMA_POOLING_TYPE_LAST and not _is_encoder(
        header.architecture, header
    )


def _is_encoder(architecture: str, header: Header | None) -> bool:
    causal = header.metadata.get(f"{architecture}.attention.causal") if header else None
    return architecture in WITHOUT_CACHE or causal is False


def cannot_run(
    architecture: str, header: Header | None, head: str | None, layers_only: bool, *, or_embed: bool = False
) -> str | None:
    """Why a model cannot generate text, as the rest of a sentence. The arguments are those of `Facts`."""

    metadata = header.metadata if header else {}
    if architecture == "clip" or metadata.get("general.type") == "mmproj":
        return "is a vision or audio projector, not a language model"
    if metadata.get("general.type") in ("adapter", "imatrix"):
        return f"is an {metadata['general.type']} file, not a language model"
    if not architecture:
        return "names no architecture, so it is not a language model"
    if head:
        return _IS_HEAD.format(head)
    traits = engine.traits(architecture)
    if traits is None:
        return f"has the architecture {architecture[:64]!r}, which this llama.cpp does not know"
    if traits.diffusion:
        return f"is a diffusion model ({architecture}), which does not generate token by token"
    if traits.has_encoder:
        return f"has an encoder ({architecture}), and only decoder-only models can run"
    pooled = header is not None and pools(header)
    if (pooled or _is_encoder(architecture, header)) and not (pooled and or_embed):
        other = ", and has no pooling to embed with" if or_embed else ""
        return f"is an encoder or embedding model ({architecture}), which cannot generate text{other}"
    if header is None:
        return None
    if not header.tensors:
        return "holds no weights"
    if layers_only:
        return "holds only MTP layers, which cannot run as a model of their own"
    layers = metadata.get(f"{architecture}.block_count")
    if not isinstance(layers, int) or not 0 < layers <= LLAMA_MAX_LAYERS:
        return f"is damaged: its layer count is {layers}"
    if not tokenizer_match.size(header):
        return "has no tokenizer"
    return None


def _cannot_speculate(model: Facts) -> str | None:

    if model.architecture is None:
        return model.head and _IS_HEAD.format(model.head)
    if problem := cannot_run(model.architecture, model.header, model.head, model.layers_only):
        return problem
    traits = engine.traits(model.architecture)
    if traits and (traits.hybrid or traits.recurrent) and not model.rolls_back:
        kind = "hybrid" if traits.hybrid else "recurrent"
        return f"is a {kind} model ({model.architecture}): {_HYBRID}"
    return None


def _vocabulary_difference(target: Facts, draft: Facts) -> str | None:
    if target.header and draft.header:
        return tokenizer_match.first_difference(target.header, draft.header)
    ours, theirs = (model.ref.entry.tokenizer if model.ref.entry else None for model in (target, draft))
    if ours and theirs and ours != theirs:
        return f"the target uses that of {ours} and the draft that of {theirs}"
    if target.vocab_size and draft.vocab_size:
        return tokenizer_match.size_difference(target.vocab_size, draft.vocab_size)
    return None
