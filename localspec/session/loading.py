"""From a plan to its session, by way of the trials of its files."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from localspec.config.methods import DRAFT_MODELS
from localspec.config.options import RequestOptions
from localspec.engine import (
    LlamaModel,
    can_roll_back,
    graph_facts,
    later,
    on_engine_thread,
    require_model_trial,
    require_trial,
    watching,
)
from localspec.errors import ConfigError, IncompatibleError, LocalSpecError, ModelFileError, ReplacedError
from localspec.gguf_header import read_header
from localspec.heads import target_needs
from localspec.machine import free_bytes, room_under_ulimit
from localspec.models.long_jobs import Progress, silent
from localspec.session.embedding import EmbeddingSession
from localspec.session.fetching import fetched
from localspec.session.fitting import fitted, mapped_bytes
from localspec.session.plan import Plan
from localspec.session.session import HeadNotExact, Session


def load(plan: Plan, progress: Progress | None = None) -> Session:
    """Fetch, fit and load a plan. On failure nothing stays loaded."""
    try:
        return _load(fetched(plan, progress), progress or silent)
    except ReplacedError:
        return _load(fetched(Plan.of(plan.settings), progress), progress or silent)


def _load(given: Plan, report: Progress) -> Session:
    stages = _Stages(report, given.path.stat().st_size, mapped_bytes(given))
    made: list[Session] = []  # a wait that Ctrl-C ends would lose a return value
    try:
        plan = on_engine_thread(lambda: _fitted_here(given))  # after any freeing that is queued
        try:
            with stages.up_to(0.5):
                plan = plan if plan.embeds else _tried(plan)
            with stages.up_to(0.95):
                on_engine_thread(lambda: made.append(_open(plan)))
        except (IncompatibleError, ModelFileError) as error:  # some faults of a head show only when it runs
            if isinstance(error, ReplacedError) or not plan.source or plan.source.method in DRAFT_MODELS:
                raise
            may_go_plain = (
                isinstance(error, IncompatibleError) and plan.settings.speculative.on_incompatible == "plain"
            )
            if plan.asked_for and not (may_go_plain or isinstance(error, HeadNotExact)):
                raise
            plan = plan.without_recommended_draft(str(error)) or plan.plainly(str(error))
            on_engine_thread(lambda: made.append(_open(plan)))
        stages.reach(1.0)
        return made[0]
    except BaseException:
        later(lambda: made[0].close() if made else None)
        raise


class _Stages:
    """Reports "load" in bytes of the target's file. A stage that packs no weights is hardly counted."""

    def __init__(self, report: Progress, size: int, weights: int) -> None:
        self._report, self._size, self._weights, self._share = report, size, max(weights, 1), 0.0
        report("load", 0, size)

    @contextmanager
    def up_to(self, end: float) -> Iterator[None]:
        start = self._share
        with watching(lambda packed: self.reach(start + (end - start) * min(packed / self._weights, 1))):
            yield
        self.reach(self._share + 0.02)

    def reach(self, share: float) -> None:
        self._share = share
        self._report("load", int(share * self._size), self._size)


def _fitted_here(plan: Plan) -> Plan:
    free, limit = free_bytes(), room_under_ulimit(mapped_bytes(plan))
    try:
        return fitted(plan, free if limit is None else min(free, limit))
    except ConfigError as error:
        if limit is None or limit >= free:
            raise
        raise ConfigError(f"{error} Or raise the process's limit: see `ulimit -d` and `ulimit -v`.") from None


def _open(plan: Plan) -> Session:
    target = plan.settings.target
    if plan.snapshots and not can_roll_back(LlamaModel, plan.path, target.knobs, plan.snapshots, plan.repack):
        problem = f"{target.ref.name} fails the self-test of hybrid rollback: a rejected draft changes it."
        if plan.settings.speculative.on_incompatible == "error":
            raise IncompatibleError(f"{problem} Use --method none to run it plainly.")
        plan = plan.plainly(problem)
    return EmbeddingSession(plan) if plan.embeds else Session(plan)


def _tried(plan: Plan) -> Plan:
    """Loading would try the models itself, but on the engine's thread, where other runners would wait."""
    target, source, knobs = read_header(plan.path), plan.source, plan.settings.target.knobs
    load_mtp = bool(source and target_needs(source.method, source.path, plan.path)[1])
    require_model_trial(target, knobs, False, load_mtp, plan.repack)
    if source and source.method in DRAFT_MODELS:
        try:
            require_model_trial(read_header(source.path), source.knobs, False, False, plan.repack)
        except ModelFileError as error:
            if not (lighter := plan.without_recommended_draft(str(error))):
                raise
            return lighter
    elif source:
        facts = source.method, graph_facts(knobs, False), graph_facts(source.knobs, False)
        require_trial([target, read_header(source.path)], facts, _try_head, plan)
    return plan


def _try_head(plan: Plan) -> None:
    """A head runs only beside its target, so its trial is a few short replies that always draft."""
    assert plan.source
    speculative = plan.settings.speculative.model_copy(update={"adaptive": False, "max_model_len": None})
    changes: dict[str, object] = {"speculative": speculative, "prompt_cache_dir": None, "keep_opening": False}
    changes["exact"] = False  # a GPU's self-test is the parent's
    session = Session(replace(plan, settings=plan.settings.model_copy(update=changes)))
    with closing(session), suppress(LocalSpecError):  # only a crash counts from here on
        decoder = session.decoder([plan.source.method])
        for prompt in ("Hello", "1, 2, 3,"):
            request = session.request(prompt, RequestOptions(max_tokens=6, temperature=0))
            while not request.finish_reason:
                decoder.advance(request)
