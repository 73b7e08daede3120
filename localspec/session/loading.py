"""From settings to loaded models: the gate, downloads, and what kind of drafter a draft turns out to be."""

import logging
from pathlib import Path

from localspec.config.settings import ModelSettings, RunnerSettings
from localspec.engine.worker import on_engine_thread
from localspec.errors import ConfigError, IncompatibleError, LocalSpecError
from localspec.models.fetch import fetch, local_path
from localspec.models.gate import judge, require_runnable
from localspec.models.heads.resolve import resolve_head
from localspec.models.progress import Progress, silent
from localspec.planner.tuning import in_force
from localspec.session.drafting import Source
from localspec.session.loaded import Loaded

__all__ = ["Loaded", "load"]

log = logging.getLogger("localspec")


def load(settings: RunnerSettings, progress: Progress | None) -> Loaded:
    """Fetch and load what the settings name. On failure nothing stays loaded."""
    chosen = in_force(settings)
    speculate, draft = settings.speculative.method != "none", chosen.draft
    refs = [settings.target.ref, *([draft.ref] if draft else [])]
    present = all(local_path(ref) for ref in refs)
    # The gate is asked from recorded facts, to refuse before a long download, and then from the files.
    if speculate:
        speculate, draft = _admit(settings, draft)
    path = fetch(settings.target.ref, progress)
    require_runnable(path)
    source = _fetch_source(settings, draft, path, progress) if speculate else None
    if speculate and not present:
        speculate, admitted = _admit(settings, draft if source else None)
        source = source if speculate and (admitted or not draft) else None

    report, size = progress or silent, path.stat().st_size
    report("load", 0, size)
    try:
        loaded = on_engine_thread(lambda: Loaded(chosen, speculate, path, source))
    except IncompatibleError as error:
        if not source or source.method == "draft_model" or settings.speculative.on_incompatible == "error":
            raise
        log.warning("%s Running without speculation.", error)
        loaded = on_engine_thread(lambda: Loaded(chosen, False, path, None))
    try:
        report("load", size, size)
    except BaseException:
        loaded.close()
        raise
    return loaded


def _stated_method(settings: RunnerSettings) -> str | None:
    return settings.speculative.method if settings.speculative.method_given else None


def _admit(settings: RunnerSettings, draft: ModelSettings | None) -> tuple[bool, ModelSettings | None]:
    """Whether to speculate, and with which draft model."""
    speculative, target = settings.speculative, settings.target.ref
    verdict = judge(target, draft.ref if draft else None, _stated_method(settings))
    if verdict.ok:
        return True, draft
    reason = verdict.reason.rstrip(".")
    asked_for = speculative.method != "auto" or speculative.draft is not None
    if asked_for and speculative.on_incompatible == "error":
        raise IncompatibleError(f"{reason}. Use --method none, or on_incompatible: plain, to run it plainly.")
    if speculative.method == "auto" and draft and judge(target, None).ok:
        log.warning("%s. The %sdraft model is not used.", reason, "" if asked_for else "recommended ")
        return True, None
    log.warning("%s. Running without speculation.", reason)
    return False, None


def _fetch_source(
    settings: RunnerSettings, draft: ModelSettings | None, target: Path, progress: Progress | None
) -> Source | None:
    """A draft that nobody asked for may fail."""
    try:
        return _resolve_source(settings, draft, target, progress)
    except LocalSpecError as error:
        if settings.speculative.draft or settings.speculative.method != "auto":
            raise
        log.warning("The recommended draft model is not used. %s", error)
        return None


def _resolve_source(
    settings: RunnerSettings, draft: ModelSettings | None, target: Path, progress: Progress | None
) -> Source | None:
    speculative = settings.speculative
    if not draft and speculative.method != "mtp":
        return None
    head = resolve_head(_stated_method(settings), draft.ref if draft else None, target, progress)
    name = (draft or settings.target).ref.name
    if head is None:
        assert draft
        return Source("draft_model", name, fetch(draft.ref, progress), draft.knobs)
    if isinstance(speculative.draft_vocab, Path):
        raise ConfigError(
            f"draft_vocab trims a draft model, but {name} is a head for {head[0]}. Leave it out."
        )
    return Source(head[0], name, head[1], speculative.draft_knobs)
