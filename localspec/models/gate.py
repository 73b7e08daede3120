"""Decides, without loading weights, whether a model can run and whether a pair can speculate."""

from dataclasses import dataclass
from pathlib import Path

from localspec.engine.header import Header, read_header
from localspec.errors import IncompatibleError, ModelFileError
from localspec.models import vocabulary
from localspec.models.fetch import local_path
from localspec.models.heads import fit
from localspec.models.heads.detect import ORDINARY, Draft, identify, of_header
from localspec.models.heads.files import HEAD_ARCHITECTURES
from localspec.models.ref import ModelRef

# llama.cpp can be asked about these only with the weights loaded: it gives them no KV cache.
_NOT_GENERATORS = {
    "bert", "modern-bert", "nomic-bert", "nomic-bert-moe", "neo-bert", "jina-bert-v2", "jina-bert-v3",
    "eurobert", "gemma-embedding", "gemma-embedding2", "llama-embed", "wavtokenizer-dec", "clef", "kokoro",
    "tiny-voca",
}  # fmt: skip
_DRAFT_HEADS = {*HEAD_ARCHITECTURES, "dflash"}
_MAX_LAYERS = 512  # llama.cpp aborts beyond this


@dataclass(frozen=True)
class Verdict:
    ok: bool
    reason: str
    known: bool = True  # false if `ok` only means that a model is absent and nothing is recorded about it


@dataclass(frozen=True)
class _Facts:
    ref: ModelRef
    header: Header | None  # None until the model is downloaded

    @property
    def architecture(self) -> str | None:
        if self.header:
            return self.header.architecture
        return self.ref.entry.architecture if self.ref.entry else None

    @property
    def vocab_size(self) -> int | None:
        if self.header:
            return vocabulary.size(self.header)
        return self.ref.entry.vocab_size if self.ref.entry else None

    def __str__(self) -> str:
        return f"{self.ref.name} ({self.architecture})" if self.architecture else self.ref.name


def judge(target: ModelRef, draft: ModelRef | None, method: str | None = None) -> Verdict:
    """Can this target speculate, and with this draft or head? `method` is the one stated, if any.

    Nothing is downloaded. A model that is not present is judged by what the registry records, and passes
    where nothing is recorded. So judge again after `fetch`. A damaged file raises `ModelFileError`.
    """
    models = [_facts(ref) for ref in (target, draft) if ref]
    if problem := _cannot_speculate(models[0]):
        return Verdict(False, f"The target {target.name} {problem}.")
    try:
        found = identify(draft, None if method == "auto" else method) if draft else None
    except IncompatibleError as error:
        return Verdict(False, str(error))
    if draft and found and found.method != ORDINARY:
        return _judge_head(models[0], draft, found)
    if not draft and method == "mtp":
        return _judge_mtp_layers(models[0])
    if draft and (problem := _cannot_speculate(models[1])):
        return Verdict(False, f"The draft {draft.name} {problem}.")
    if len(models) == 2 and (difference := _vocabulary_difference(*models)):
        return Verdict(False, f"The tokenizers of {target} and {draft} differ: {difference}.")

    pair = f"{models[0]} can speculate" + "".join(f" with {model}" for model in models[1:])
    absent = [model for model in models if model.header is None]
    if unknown := [model.ref.name for model in absent if not model.architecture]:
        return _unknown(unknown[0])
    if absent:
        return Verdict(True, f"{pair}, going by the registry. The files are checked once downloaded.")
    return Verdict(True, f"{pair}{': their tokenizers match' if draft else ''}.")


def require_runnable(path: Path) -> None:
    """Raise `ModelFileError` unless the file can generate text, with or without speculation."""
    header = read_header(path)
    if problem := _cannot_run(header.architecture, header):
        raise ModelFileError(f"{path} {problem}.")


def _unknown(name: str) -> Verdict:
    return Verdict(True, f"Nothing is known yet about {name}. Pull it and check again.", known=False)


def _judge_head(target: _Facts, ref: ModelRef, head: Draft) -> Verdict:
    if target.architecture is None:
        return _unknown(target.ref.name)
    if problem := fit.target_problem(head.method, target.architecture, target.ref.name):
        return Verdict(False, problem)
    if target.header and (problem := fit.head_problem(head, ref.name, target.header)):
        return Verdict(False, problem)
    pair = f"{target} can speculate with the {head.method} head {ref.name}"
    if target.header and (head.header or head.checkpoint):
        return Verdict(True, f"{pair}: no mismatch shows in their headers.")
    if not (ref.entry and ref.entry.architecture):
        return _unknown(target.ref.name if head.header or head.checkpoint else ref.name)
    if difference := _vocabulary_difference(target, _Facts(ref, None)):
        return Verdict(False, f"The tokenizers of {target.ref} and {ref} differ: {difference}.")
    return Verdict(True, f"{pair}, going by the registry. The files are checked once downloaded.")


def _judge_mtp_layers(target: _Facts) -> Verdict:
    if target.header is None:
        return _unknown(target.ref.name)
    if problem := fit.mtp_layers_problem(target.header, target.ref.name):
        return Verdict(False, problem)
    return Verdict(True, f"{target} can speculate with its own MTP layers.")


def _facts(ref: ModelRef) -> _Facts:
    path = local_path(ref)
    return _Facts(ref, read_header(path) if path else None)


def _cannot_run(architecture: str, header: Header | None) -> str | None:
    from localspec.engine import probe

    metadata = header.metadata if header else {}
    if architecture == "clip" or metadata.get("general.type") == "mmproj":
        return "is a vision or audio projector, not a language model"
    if metadata.get("general.type") in ("adapter", "imatrix"):
        return f"is an {metadata['general.type']} file, not a language model"
    if not architecture:
        return "names no architecture, so it is not a language model"
    if architecture in _DRAFT_HEADS:
        return f"is a draft head ({architecture}), which cannot run as a model of its own"
    traits = probe.traits(architecture)
    if traits is None:
        return f"has the architecture {architecture[:64]!r}, which this llama.cpp does not know"
    if traits.diffusion:
        return f"is a diffusion model ({architecture}), which does not generate token by token"
    if traits.has_encoder:
        return f"has an encoder ({architecture}), and only decoder-only models can run"
    if architecture in _NOT_GENERATORS or metadata.get(f"{architecture}.attention.causal") is False:
        return f"is an encoder or embedding model ({architecture}), which cannot generate text"
    if header is None:
        return None
    if not header.tensors:
        return "holds no weights"
    if of_header(header) == "mtp":
        return "holds only MTP layers, which cannot run as a model of their own"
    layers = metadata.get(f"{architecture}.block_count")
    if not isinstance(layers, int) or not 0 < layers <= _MAX_LAYERS:
        return f"is damaged: its layer count is {layers}"
    if not vocabulary.size(header):
        return "has no tokenizer"
    return None


def _cannot_speculate(model: _Facts) -> str | None:
    from localspec.engine import probe

    if model.architecture is None:
        found = identify(model.ref)
        is_head = found.certain and found.method != ORDINARY
        return (
            f"is a draft head ({found.method}), which cannot run as a model of its own" if is_head else None
        )
    if problem := _cannot_run(model.architecture, model.header):
        return problem
    traits = probe.traits(model.architecture)
    if traits and (traits.hybrid or traits.recurrent):
        kind = "hybrid" if traits.hybrid else "recurrent"
        return (
            f"is a {kind} model ({model.architecture}): its recurrent state cannot be rolled back "
            "when a drafted token is rejected"
        )
    return None


def _vocabulary_difference(target: _Facts, draft: _Facts) -> str | None:
    if target.header and draft.header:
        return vocabulary.first_difference(target.header, draft.header)
    ours, theirs = (model.ref.entry.tokenizer if model.ref.entry else None for model in (target, draft))
    if ours and theirs and ours != theirs:
        return f"the target uses that of {ours} and the draft that of {theirs}"
    if target.vocab_size and draft.vocab_size:
        return vocabulary.size_difference(target.vocab_size, draft.vocab_size)
    return None
