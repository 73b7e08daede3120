"""Learned drafters: small networks that read the target's hidden states.

These are the entry points. Each method has one module, which `config.head_methods` names.
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from localspec.config.head_methods import HEAD_METHODS, may_be_in_target
from localspec.config.methods import UNIVERSAL
from localspec.errors import IncompatibleError, ModelFileError
from localspec.gguf_header import Header, read_header
from localspec.heads import detect
from localspec.heads.detect import ORDINARY, identify
from localspec.heads.method import Head, method_named
from localspec.heads.resolve import obtain, resolve_head
from localspec.models import gate
from localspec.models.fetch import local_path, require_portable
from localspec.models.ref import ModelRef

if TYPE_CHECKING:
    from localspec.engine import Knobs, LlamaModel

__all__ = [
    "ORDINARY", "Head", "identify", "judge", "may_be_in_target", "obtain", "open_head", "require_runnable",
    "resolve_head", "target_needs",
]  # fmt: skip

_ARCHITECTURES = {*detect.HEAD_ARCHITECTURES, "dflash"}  # that one is a head too, but cannot run here


def judge(
    target: ModelRef, draft: ModelRef | None, method: str | None = None, rollback: bool = False
) -> gate.Verdict:
    """The gate's verdict on this target, and on this draft or head. `method` is the one stated, if any.

    `rollback` admits a hybrid target whose state can be rolled back.
    Nothing is downloaded, so judge again after `fetch`. A damaged file raises `ModelFileError`.
    """
    facts, draft_header = _facts(target, _header(target)), _header(draft)
    return gate.with_rollback(facts, rollback, lambda facts: _judge(facts, draft, draft_header, method))


def _judge(
    facts: gate.Facts, draft: ModelRef | None, draft_header: Header | None, method: str | None
) -> gate.Verdict:
    target, header = facts.ref, facts.header
    if not (alone := gate.judge(facts)).ok:
        return alone
    if draft is None:
        if not (method and may_be_in_target(method)):
            return alone
        problem = header and detect.own_layers_problem(method, header, target.name)
        return gate.Verdict(False, problem) if problem else gate.judge_own_layers(facts, method)
    try:
        if draft_header and draft_header.architecture == "dflash":
            detect.refuse_unsupported(draft.name, "dflash")
        found = identify(draft, None if method == "auto" else method)
        if not found.certain and found.config is None:
            detect.refuse_unsupported(draft.name, draft.name)
    except IncompatibleError as error:
        return gate.Verdict(False, str(error))
    if found.method == ORDINARY:
        return gate.judge(facts, _facts(draft, draft_header), any_tokenizer=method == UNIVERSAL)
    problem = facts.architecture and detect.target_problem(found.method, facts.architecture, target.name)
    if problem := problem or (header and detect.head_problem(found, draft.name, header)):
        return gate.Verdict(False, problem)
    present = bool(found.header or found.checkpoint)
    recorded = draft.entry.hidden_size if draft.entry and not present else None
    wanted = found.header.count("embedding_length_out") if found.header else recorded
    width = header.count("embedding_length") if header else target.entry and target.entry.hidden_size
    if wanted and width and wanted != width and not (present and header):
        sizes = f"is for a model of hidden size {wanted}, and {target.name} has {width}"
        return gate.Verdict(False, f"The head {draft.name} {sizes}. Use the target's own head.")
    return gate.judge_head(facts, draft, found.method, present=present)


def require_runnable(path: Path, *, or_embed: bool = False) -> None:
    """Raise `ModelFileError` unless the file can generate text, or with `or_embed` make vectors."""
    header = read_header(path)
    head = header.architecture if header.architecture in _ARCHITECTURES else None
    layers_only = detect.of_header(header) != ORDINARY
    if problem := gate.cannot_run(header.architecture, header, head, layers_only, or_embed=or_embed):
        raise ModelFileError(f"{path} {problem}.")


def _header(ref: ModelRef | None) -> Header | None:
    if ref is None:
        return None
    require_portable(ref)
    return read_header(path) if (path := local_path(ref)) else None


def _facts(ref: ModelRef, header: Header | None) -> gate.Facts:
    facts = gate.Facts(ref, header)
    if facts.architecture in _ARCHITECTURES:
        return replace(facts, head=facts.architecture)
    if facts.architecture is None and (found := identify(ref)).certain and found.method != ORDINARY:
        return replace(facts, head=found.method)
    return replace(facts, layers_only=header is not None and detect.of_header(header) != ORDINARY)


def target_needs(method: str, head: Path, target: Path) -> tuple[int, bool]:
    """The fewest drafted rows that `target` must have room for, and whether to load its MTP layers."""
    rows = HEAD_METHODS[method].rows if method in HEAD_METHODS else 0
    return rows, may_be_in_target(method) and head == target


def open_head(method: str, path: Path, target: "LlamaModel", knobs: "Knobs") -> Head:
    """Load a file from `resolve_head`, on the engine's thread."""
    return method_named(method).open_head(path, target, knobs)
