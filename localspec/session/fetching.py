"""The step of a plan that acts on the gate's verdict and makes the files present."""

import logging
from dataclasses import replace
from pathlib import Path

from localspec.config.methods import UNIVERSAL
from localspec.errors import ConfigError, IncompatibleError, LocalSpecError
from localspec.gguf_header import read_header
from localspec.heads import ORDINARY, bundled, judge, may_be_in_target, require_runnable, resolve_head
from localspec.models.fetch import fetch, local_path
from localspec.models.long_jobs import Progress
from localspec.models.ref import ModelRef
from localspec.models.universal_draft import first_hint, is_universal, suitable_draft
from localspec.session import hybrid
from localspec.session.plan import Plan, Source

log = logging.getLogger("localspec")


def fetched(plan: Plan, progress: Progress | None = None) -> Plan:
    """Refuse what the gate refuses, and make the rest present."""
    if plan.file:
        return plan
    plan = _admitted(plan)
    provisional = plan.speculate and not plan.present
    ref, source = plan.settings.target.ref, None
    was_here, path = local_path(ref), fetch(ref, progress)
    require_runnable(path, or_embed=True)
    if not was_here and plan.speculate and not plan.asked_for and plan.settings.speculative.recommend_draft:
        if not plan.draft or is_universal(plan.draft.ref):
            bundled.fetch_published_head(ref, read_header(path), progress)
        plan = plan.with_bundled_head()
    try:
        source = _source(plan, path, progress) if plan.speculate else None
    except LocalSpecError as error:
        if plan.asked_for:
            raise
        plan = plan.without_recommended_draft(str(error)) or plan
    if provisional:  # recorded facts spare a long download, but only the files can pass the gate
        before, plan = plan.draft, _admitted(replace(plan))
        source = source if plan.speculate and plan.draft is before else None
    if source and plan.judgement[1] == UNIVERSAL:
        source = source._replace(method=UNIVERSAL)
    settings, snapshots = plan.settings, 0
    if plan.speculate and plan.may_roll_back:
        settings, snapshots = hybrid.fit_drafts(settings, read_header(path))
    _hint_at_draft(plan)
    return replace(plan, settings=settings, file=path, source=source, snapshots=snapshots)


def fetch_runnable(ref: ModelRef, progress: Progress | None) -> Path:
    """The file of a model that can generate text, downloaded if need be."""
    path = fetch(ref, progress)
    require_runnable(path)
    return path


def _admitted(plan: Plan) -> Plan:
    if plan.speculate and not plan.asked_for and plan.embeds:
        return replace(plan, speculate=False, draft=None)
    if not plan.speculate or plan.verdict.ok:
        return plan
    speculative, reason = plan.settings.speculative, plan.verdict.reason.rstrip(".")
    if plan.asked_for and speculative.on_incompatible == "error":
        raise IncompatibleError(f"{reason}. Use --method none, or on_incompatible: plain, to run it plainly.")
    target = plan.settings.target.ref
    if speculative.method == "auto" and plan.draft and judge(target, None, None, plan.may_roll_back).ok:
        log.warning("%s. The %sdraft model is not used.", reason, "" if plan.asked_for else "recommended ")
        return replace(plan, draft=None)
    return plan.plainly(f"{reason}.")


def _source(plan: Plan, target: Path, progress: Progress | None) -> Source | None:
    speculative, draft = plan.settings.speculative, plan.draft
    if not draft and not (plan.own_layers or may_be_in_target(speculative.method)):
        return None
    head = resolve_head(plan.judgement[1], draft.ref if draft else None, target, progress)
    name = (draft or plan.settings.target).ref.name
    if head is None:
        assert draft
        return Source(ORDINARY, name, fetch(draft.ref, progress), draft.knobs)
    if isinstance(speculative.draft_vocab, Path):
        raise ConfigError(
            f"draft_vocab trims a draft model, but {name} is a head for {head[0]}. Leave it out."
        )
    return Source(head[0], name, head[1], speculative.draft_knobs)


def _hint_at_draft(plan: Plan) -> None:
    """The universal draft is never downloaded unasked for a model that is here, so say once how to."""
    speculative, target = plan.settings.speculative, plan.settings.target
    if (
        not plan.speculate
        or plan.draft
        or plan.own_layers
        or plan.asked_for
        or not speculative.recommend_draft
    ):
        return
    draft = None if target.knobs.gpu_layers else suitable_draft(target.ref)
    if draft and is_universal(draft) and not local_path(draft) and first_hint():
        log.warning(
            "A small draft model can make %s faster, with the same output. `localspec pull %s` gets it.",
            target.ref.name,
            draft.name,
        )
