"""The plan of a runner: its files, the gate's verdict, its drafters and its memory."""

import logging
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from typing_extensions import Self

from localspec.config.methods import UNIVERSAL
from localspec.config.settings import RunnerSettings
from localspec.engine import params
from localspec.engine.header import read_header, shard_names
from localspec.engine.knobs import Knobs
from localspec.errors import ConfigError, IncompatibleError, LocalSpecError
from localspec.heads import ORDINARY, identify, judge, may_be_in_target, require_runnable, resolve_head
from localspec.models.fetch import fetch, local_path
from localspec.models.gate import Facts, Verdict, embeds
from localspec.models.progress import Progress
from localspec.models.ref import ModelRef
from localspec.models.universal import first_hint, is_universal, suitable_draft
from localspec.planner.tuning import in_force

log = logging.getLogger("localspec")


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
        self._fetched = False

    @cached_property
    def verdict(self) -> Verdict:
        """The gate's answer, from the files that are here and the recorded facts of the others."""
        target, draft = self.settings.target.ref, self.draft.ref if self.draft else None
        verdict = judge(target, draft, self._stated)
        if not verdict.ok and self.settings.speculative.method == "auto" and draft and is_universal(draft):
            self._stated = UNIVERSAL
            return judge(target, draft, UNIVERSAL)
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

    def run_plainly(self, reason: str) -> None:
        """Give up speculation, with a notice."""
        log.warning("%s Running without speculation.", reason)
        self.speculate, self.draft, self.source = False, None, None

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
    def memory_bytes(self) -> int:
        """An estimate for the weights and caches of a fetched plan."""
        knobs, source = self.settings.target.knobs, self.source
        trained = params.trained_context(read_header(self.path))
        context = knobs.context_length or min(trained, params.DEFAULT_CONTEXT)
        slots = 1 if self.why_rows_cannot_mix else self.settings.n_parallel
        total = _footprint(self.path, knobs, context * slots)
        if source and self.draft:  # without a draft, the source is layers in the target's file
            total += _footprint(source.path, source.knobs, (source.knobs.context_length or context) * slots)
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
        if speculative.method == "auto" and self.draft and judge(self.settings.target.ref, None).ok:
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


def _footprint(path: Path, knobs: Knobs, tokens: int) -> int:
    weights = sum(path.with_name(name).stat().st_size for name in shard_names(path.name))
    return weights + int(tokens * params.cache_bytes_per_token(knobs, read_header(path)))
