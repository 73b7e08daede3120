"""The plan of a runner: its files, the gate's verdict, its drafters and its memory."""

import logging
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from typing_extensions import Self

from localspec.config.methods import UNIVERSAL
from localspec.config.settings import RunnerSettings
from localspec.engine import embedding, params
from localspec.engine.header import Header, read_header
from localspec.engine.knobs import Knobs
from localspec.engine.machine import free_bytes
from localspec.errors import ConfigError, IncompatibleError, LocalSpecError
from localspec.heads import ORDINARY, identify, judge, may_be_in_target, require_runnable, resolve_head
from localspec.models.fetch import fetch, local_path
from localspec.models.gate import Facts, Verdict, embeds, embeds_in_pieces
from localspec.models.progress import Progress
from localspec.models.ref import ModelRef
from localspec.models.universal import first_hint, is_universal, suitable_draft
from localspec.planner.tuning import in_force
from localspec.session import hybrid, memory
from localspec.session.memory import Memory, gigabytes

log = logging.getLogger("localspec")

_FREE_SHARE = 0.9  # of free memory that a context chosen by us may fill


class Source(NamedTuple):
    """The file of a draft model or a head, and the method that drafts from it."""

    method: str
    name: str
    path: Path
    knobs: Knobs


class Plan:
    """What a runner will load, resolved once from its settings and the stored tuning.

    Only `fetch` uses the network. It acts on the verdict, and settles `path`, `source` and `speculate`.
    """

    path: Path  # the target's

    def __init__(self, settings: RunnerSettings) -> None:
        tuned = in_force(settings)
        self.settings, self.timings, self.tuned_file = tuned.settings, tuned.timings, tuned.file
        self.draft = tuned.draft  # asked for, tuned or recommended; None once it is given up
        self.source: Source | None = None
        speculative = settings.speculative
        self.speculate = speculative.method != "none"
        self._stated = speculative.method if speculative.method_given else None
        self._asked_for = speculative.method != "auto" or speculative.draft is not None
        self._rollback = speculative.hybrid == "rollback"
        self.snapshots = 0  # of a hybrid target's state, which bound a draft
        self._fetched = False
        self.repack = True  # until `fit` finds no room for that

    @cached_property
    def verdict(self) -> Verdict:
        """The gate's answer, from the files that are here and the recorded facts of the others."""
        target, draft = self.settings.target.ref, self.draft.ref if self.draft else None
        verdict = judge(target, draft, self._stated, self._rollback)
        if not verdict.ok and self.settings.speculative.method == "auto" and draft and is_universal(draft):
            self._stated = UNIVERSAL
            return judge(target, draft, UNIVERSAL, self._rollback)
        return verdict

    @property
    def present(self) -> bool:
        """Whether there is nothing to download."""
        return bool(local_path(self.settings.target.ref)) and (not self.draft or _is_present(self.draft.ref))

    @property
    def embeds(self) -> bool:
        """Whether the target makes vectors in place of text, as far as is known."""
        ref = self.settings.target.ref
        return embeds(Facts(ref, read_header(path) if (path := local_path(ref)) else None))

    def fetch(self, progress: Progress | None = None) -> Self:
        """Refuse what the gate refuses, and make the rest present. A second call does nothing."""
        if self._fetched:
            return self
        self._admit()
        provisional = self.speculate and not self.present
        self.path = fetch(self.settings.target.ref, progress)
        require_runnable(self.path, or_embed=True)
        try:
            self.source = self._fetch_source(progress) if self.speculate else None
        except LocalSpecError as error:
            if self._asked_for:
                raise
            log.warning("The recommended draft model is not used. %s", error)
            self.draft = None
        if provisional:  # recorded facts spare a long download, but only the files can pass the gate
            del self.verdict
            self._admit()
        if self.source and self._stated == UNIVERSAL:
            self.source = self.source._replace(method=UNIVERSAL)
        if self.speculate and self._rollback:
            self.settings, self.snapshots = hybrid.fit_drafts(self.settings, read_header(self.path))
        self._hint_at_draft()
        self._fetched = True
        return self

    def _hint_at_draft(self) -> None:
        """The universal draft is never downloaded unasked for a model that is here, so say once how to."""
        speculative, target = self.settings.speculative, self.settings.target
        if not self.speculate or self.draft or self._asked_for or not speculative.recommend_draft:
            return
        draft = None if target.knobs.gpu_layers else suitable_draft(target.ref)
        if draft and is_universal(draft) and not local_path(draft) and first_hint():
            log.warning(
                "A small draft model can make %s faster, with the same output. `localspec pull %s` gets it.",
                target.ref.name,
                draft.name,
            )

    def drop_recommended_draft(self, reason: str) -> bool:
        """Give up a draft that nobody asked for, with a notice. Returns whether there was one."""
        if not self.draft or self._asked_for:
            return False
        log.warning("The recommended draft model is not used. %s", reason)
        self.draft = self.source = None
        return True

    def run_plainly(self, reason: str) -> None:
        """Give up speculation, with a notice."""
        log.warning("%s Running without speculation.", reason)
        self.speculate, self.draft, self.source, self.snapshots = False, None, None, 0

    @property
    def methods(self) -> tuple[str, ...]:
        """The drafters of a fetched plan."""
        from_file = (self.source.method,) if self.source else ()
        return self.settings.speculative.model_free + from_file if self.speculate else ()

    @property
    def why_rows_cannot_mix(self) -> str | None:
        """Why a fetched plan has one slot and no trees. Loading can find further reasons."""
        settings = self.settings
        return params.why_rows_cannot_mix(settings.target.knobs, read_header(self.path), settings.n_parallel)

    @property
    def memory(self) -> Memory:
        """The estimate for the files that are here. After `fetch`, that is all of them."""
        return self._estimate(*self._shape(self.settings.agent_memory))

    @property
    def memory_bytes(self) -> int:
        return self.memory.total

    def fit(self) -> None:
        """Settle the context and `repack` by the memory that is free now, or refuse."""
        settings, free = self.settings, free_bytes()
        knobs, name = settings.target.knobs, settings.target.ref.name
        room = settings.agent_memory and min(settings.agent_memory, int(_FREE_SHARE * free))
        context, slots = self._shape(room)
        if room and not self.embeds:
            target = settings.target.model_copy(update={"knobs": self._knobs(context)})
            self.settings = settings.model_copy(update={"target": target, "n_parallel": slots})
            if not knobs.context_length and (slots < settings.n_parallel or context < self._agent_context):
                log.warning("Memory limits %s to context_length %d and n_parallel %d.", name, context, slots)
        needed = self._estimate(context, slots)
        if needed.total <= free or (knobs.gpu_layers and params.has_gpu()):
            return
        if self.drop_recommended_draft("Memory is short."):
            self.settings = settings
            return self.fit()
        short = f"{name} needs {gigabytes(needed.total)} of memory, and {gigabytes(free)} are free."
        if needed.total - needed.weights > free:
            times = f" or n_parallel ({slots})" if slots > 1 else ""
            raise ConfigError(f"{short} Lower context_length ({context}){times}, or quantise the cache.")
        if knobs.use_mlock:
            raise ConfigError(f"{short} Turn use_mlock off, or lower context_length ({context}).")
        log.warning(
            "%s Its weights stay in their file, which is slower and rounds differently. %s",
            short,
            "A lower context_length may avoid that.",
        )
        self.repack = False

    def _headers(self) -> list[Header]:
        """The target's and then that of a draft or head with a file of its own, as far as they are here."""
        if self._fetched:
            paths = [self.path, self.source.path if self.source and self.draft else None]
        else:
            paths = [local_path(model.ref) for model in (self.settings.target, self.draft) if model]
        return [read_header(path) for path in takewhile(bool, paths) if path]

    def _knobs(self, context: int) -> Knobs:
        return self.settings.target.knobs.model_copy(update={"context_length": context})

    @property
    def _agent_context(self) -> int:
        return min(params.trained_context(self._headers()[0]), memory.AGENT_CONTEXT)

    def _shape(self, room: int | None) -> tuple[int, int]:
        """The context and n_parallel. Given `room`, those that were not set are chosen to suit agents."""
        settings, headers = self.settings, self._headers()
        knobs, slots = settings.target.knobs, settings.n_parallel
        trained = params.trained_context(headers[0]) if headers else params.DEFAULT_CONTEXT
        if self.embeds:
            return knobs.context_length or min(trained, embedding.DEFAULT_CONTEXT), 1
        if knobs.context_length or not room or (knobs.gpu_layers and params.has_gpu()):
            return knobs.context_length or min(trained, params.DEFAULT_CONTEXT), slots
        shapes = memory.shapes_for_agents(trained, slots, slots if settings.n_parallel_given else 1)
        for context, count, share in shapes:
            needed = self._estimate(context, count)
            if needed.total - needed.weights <= share * (room - needed.weights):
                return context, count
        return shapes[-1][:2]

    def _estimate(self, context: int, slots: int) -> Memory:
        headers, knobs = self._headers(), self._knobs(context)
        if not headers:
            return Memory()
        if params.why_rows_cannot_mix(knobs, headers[0], slots) or hybrid.has_state(headers[0]):
            slots = 1
        whole = self.embeds and not embeds_in_pieces(headers[0])
        total = memory.of_model(headers[0], knobs, context, slots, context if whole else 0, self.snapshots)
        if len(headers) > 1 and (draft := self.source or self.draft):
            own = draft.knobs.context_length or min(
                context, self.settings.speculative.max_model_len or context
            )
            total = total.plus(memory.of_model(headers[1], draft.knobs, own, slots))
        return total

    def _admit(self) -> None:
        if self.speculate and not self._asked_for and self.embeds:
            self.speculate, self.draft, self.source = False, None, None
        if not self.speculate or self.verdict.ok:
            return
        speculative, reason = self.settings.speculative, self.verdict.reason.rstrip(".")
        if self._asked_for and speculative.on_incompatible == "error":
            raise IncompatibleError(
                f"{reason}. Use --method none, or on_incompatible: plain, to run it plainly."
            )
        target = self.settings.target.ref
        if speculative.method == "auto" and self.draft and judge(target, None, None, self._rollback).ok:
            log.warning(
                "%s. The %sdraft model is not used.", reason, "" if self._asked_for else "recommended "
            )
            self.draft = self.source = None
        else:
            self.run_plainly(f"{reason}.")

    def _fetch_source(self, progress: Progress | None) -> Source | None:
        speculative, draft = self.settings.speculative, self.draft
        if not draft and not may_be_in_target(speculative.method):
            return None
        head = resolve_head(self._stated, draft.ref if draft else None, self.path, progress)
        name = (draft or self.settings.target).ref.name
        if head is None:
            assert draft
            return Source(ORDINARY, name, fetch(draft.ref, progress), draft.knobs)
        if isinstance(speculative.draft_vocab, Path):
            raise ConfigError(
                f"draft_vocab trims a draft model, but {name} is a head for {head[0]}. Leave it out."
            )
        return Source(head[0], name, head[1], speculative.draft_knobs)


def fetch_runnable(ref: ModelRef, progress: Progress | None) -> Path:
    """The file of a model that can generate text, downloaded if need be."""
    path = fetch(ref, progress)
    require_runnable(path)
    return path


def _is_present(draft: ModelRef) -> bool:
    """Whether a draft's GGUF is here, or the checkpoint of a head, which is converted as it loads."""
    if local_path(draft):
        return True
    found = identify(draft)
    return found.checkpoint is not None and found.method != ORDINARY
