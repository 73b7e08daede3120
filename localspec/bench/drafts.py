"""The draft models that a sweep or a tuning tries."""

import logging
from contextlib import suppress
from typing import Any

from localspec.config.methods import UNIVERSAL
from localspec.config.settings import ModelSettings, RunnerSettings
from localspec.errors import IncompatibleError, LocalSpecError
from localspec.heads import identify
from localspec.models.fetch import fetch, local_path
from localspec.models.long_jobs import Progress
from localspec.models.ref import ModelRef, recommended_draft, resolve
from localspec.models.universal_draft import is_universal
from localspec.session.fetching import fetched
from localspec.session.plan import Plan

log = logging.getLogger("localspec")

_QUANTS = ("q4_0", "q8_0", "q4_k_m", "q5_k_m", "q6_k", "f16")
_CHEAP_GB = 0.2  # a draft this small is also fetched in the first of _QUANTS


def default_draft(settings: RunnerSettings) -> ModelRef | None:
    speculative, target = settings.speculative, settings.target.ref
    unnamed = not speculative.draft and speculative.recommend_draft and speculative.method != UNIVERSAL
    if unnamed and (recommended := recommended_draft(target)):
        return recommended
    draft = speculative.draft or speculative.draft_for(target)
    return draft.ref if draft else None


def fetch_pair(settings: RunnerSettings, draft: ModelRef, progress: Progress | None, **fields: Any) -> Plan:
    """The fetched plan of `with_draft`. A refusal comes before the download if the registry allows."""
    method = settings.speculative.method
    if method != UNIVERSAL:  # "auto" finds out whether the universal draft shares the tokenizer
        method = "auto" if method == "auto" and is_universal(draft) else "draft_model"
    settings = with_draft(settings, draft, method=method, method_given=method == UNIVERSAL, **fields)

    def admitted() -> Plan:
        plan = Plan.of(settings)
        if not plan.verdict.ok:
            raise IncompatibleError(plan.verdict.reason)
        if identify(draft).method != "draft_model":
            raise IncompatibleError(
                f"{draft.name} is a learned head, and sweep and tune compare draft models. Use bench for it."
            )
        return plan

    plan = admitted()
    if not plan.present:
        fetch(settings.target.ref, progress)
        fetch(draft, progress)
        plan = admitted()
    return fetched(plan, progress)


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
    automatic = settings.speculative.draft_for(settings.target.ref)
    refs += [automatic.ref] if automatic and automatic.ref not in refs else []
    usable = []
    for ref in refs:
        try:
            fetch_pair(settings, ref, progress)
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
