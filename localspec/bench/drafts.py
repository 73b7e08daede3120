"""The draft models that a sweep or a tuning tries."""

import logging
from contextlib import suppress
from typing import Any

from localspec.config.settings import ModelSettings, RunnerSettings
from localspec.errors import IncompatibleError, LocalSpecError
from localspec.models.fetch import fetch, local_path
from localspec.models.gate import judge
from localspec.models.heads.detect import identify
from localspec.models.progress import Progress
from localspec.models.ref import ModelRef, recommended_draft, resolve

log = logging.getLogger("localspec")

_QUANTS = ("q4_0", "q8_0", "q4_k_m", "q5_k_m", "q6_k", "f16")
_CHEAP_GB = 0.2  # a draft this small is also fetched in the first of _QUANTS


def default_draft(settings: RunnerSettings) -> ModelRef | None:
    speculative = settings.speculative
    if speculative.draft:
        return speculative.draft.ref
    return recommended_draft(settings.target.ref) if speculative.recommend_draft else None


def fetch_pair(target: ModelRef, draft: ModelRef, progress: Progress | None) -> None:
    """Make both present, or refuse them: before the download if the registry knows enough."""
    for _ in range(2):
        if not (verdict := judge(target, draft)).ok:
            raise IncompatibleError(verdict.reason)
        if identify(draft).method != "draft_model":
            raise IncompatibleError(
                f"{draft.name} is a learned head, and sweep and tune compare draft models. Use bench for it."
            )
        fetch(target, progress)
        fetch(draft, progress)


def candidate_drafts(settings: RunnerSettings, progress: Progress | None) -> list[ModelRef]:
    """The given or recommended draft, then its other quantisations that are present or cheap to get."""
    first = default_draft(settings)
    if first is None:
        return []
    refs = [first]
    if entry := first.entry:
        small = (entry.size_gb or float("inf")) <= _CHEAP_GB
        for quant in _QUANTS:
            with suppress(LocalSpecError):  # it does not come in this one
                ref = resolve(entry.key, quant=quant)
                if quant != first.quant and (local_path(ref) or (small and quant == _QUANTS[0])):
                    refs.append(ref)
    usable = []
    for ref in refs:
        try:
            fetch_pair(settings.target.ref, ref, progress)
            usable.append(ref)
        except LocalSpecError as error:
            if settings.speculative.draft and ref is first:
                raise
            log.warning("The draft %s is not tried. %s", ref.name, error)
    return usable


def with_draft(settings: RunnerSettings, draft: ModelRef, **fields: Any) -> RunnerSettings:
    """These settings with this draft, and with these fields of `SpeculativeSettings`."""
    model = ModelSettings(ref=draft, knobs=settings.speculative.draft_knobs)
    speculative = settings.speculative.model_copy(update={"draft": model, **fields})
    return settings.model_copy(update={"speculative": speculative})


def lasting_name(ref: ModelRef) -> str:
    """A name that means this model's file from any folder."""
    path = local_path(ref)
    with suppress(LocalSpecError):
        if ref.origin not in ("file", "folder") and local_path(resolve(ref.name)) == path:
            return ref.name
    return str(path)
