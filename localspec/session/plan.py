"""What a runner will load. `Plan.of`, `fetching.fetched` and `fitting.fitted` each return a new plan."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from localspec.config.methods import UNIVERSAL
from localspec.config.settings import ModelSettings, RunnerSettings
from localspec.engine import Knobs, has_gpu
from localspec.errors import ModelFileError
from localspec.gguf_header import read_header
from localspec.heads import ORDINARY, bundled, identify, judge
from localspec.models.fetch import local_path
from localspec.models.gate import Facts, Verdict, embeds
from localspec.models.ref import ModelRef, resolve
from localspec.models.universal_draft import is_universal
from localspec.planner.tuning import Timing, in_force

log = logging.getLogger("localspec")

LOOKUPS = "lookups"  # the drafters that need no model


class Source(NamedTuple):
    """The file of a draft model or a head, and the method that drafts from it."""

    method: str
    name: str
    path: Path
    knobs: Knobs


@dataclass(frozen=True)
class Plan:
    settings: RunnerSettings
    draft: ModelSettings | None  # asked for, tuned or recommended; None once it is given up
    speculate: bool
    timings: tuple[Timing, ...]
    tuned_file: Path | None
    own_layers: bool = False  # "auto" drafts with the MTP layers in the target's file
    # Settled by fetching:
    file: Path | None = None
    source: Source | None = None
    snapshots: int = 0  # of a hybrid target's state, which bound a draft
    # Settled by fitting, as are the context and the slots in `settings`:
    repack: bool = True
    context_source: str | None = None

    @classmethod
    def of(cls, settings: RunnerSettings) -> "Plan":
        """With the stored tuning and the choice of a draft. It uses no network."""
        tuned = in_force(settings)
        if settings.wants_gpu:
            has_gpu()
        speculate = settings.speculative.method != "none"
        return cls(tuned.settings, tuned.draft, speculate, tuned.timings, tuned.file).with_bundled_head()

    def with_bundled_head(self) -> "Plan":
        """Under "auto", a head that came with the target beats an absent draft, and the universal one."""
        speculative, target = self.settings.speculative, self.settings.target
        if self.asked_for or not (self.speculate and speculative.recommend_draft):
            return self
        better = self.draft and local_path(self.draft.ref) and not is_universal(self.draft.ref)
        if better or not (path := local_path(target.ref)):
            return self
        with suppress(ModelFileError):  # which loading reports
            header = read_header(path)
            if bundled.has_own_layers(header):
                return replace(self, draft=None, own_layers=True)
            if head := bundled.head_beside(header):
                return replace(self, draft=ModelSettings(ref=resolve(head), knobs=speculative.draft_knobs))
        return self

    @property
    def path(self) -> Path:
        """The target's file, in a fetched plan."""
        assert self.file
        return self.file

    @property
    def asked_for(self) -> bool:
        """Whether the user named the method or the draft."""
        return self.settings.speculative.method != "auto" or self.settings.speculative.draft is not None

    @property
    def on_gpu(self) -> bool:
        """Whether the target will have layers on a GPU."""
        return bool(self.settings.target.knobs.gpu_layers) and has_gpu()

    @property
    def exact_on_gpu(self) -> bool:
        """Whether a GPU is to be held to exactness, for which requests and branches cannot share a pass."""
        return self.on_gpu and self.settings.exact is not False

    @property
    def may_roll_back(self) -> bool:
        return self.settings.speculative.hybrid == "rollback"

    @cached_property
    def judgement(self) -> tuple[Verdict, str | None]:
        """The gate's answer, from the files here and the recorded facts of others, and its method."""
        speculative, target = self.settings.speculative, self.settings.target.ref
        draft = self.draft.ref if self.draft else None
        stated = speculative.method if speculative.method_given else None
        stated = "mtp" if self.own_layers else stated
        verdict = judge(target, draft, stated, self.may_roll_back)
        if not verdict.ok and speculative.method == "auto" and draft and is_universal(draft):
            return judge(target, draft, UNIVERSAL, self.may_roll_back), UNIVERSAL
        return verdict, stated

    @property
    def verdict(self) -> Verdict:
        return self.judgement[0]

    @property
    def present(self) -> bool:
        """Whether there is nothing to download."""
        return bool(local_path(self.settings.target.ref)) and (not self.draft or _is_present(self.draft.ref))

    @property
    def embeds(self) -> bool:
        """Whether the target makes vectors in place of text, as far as is known."""
        ref = self.settings.target.ref
        return embeds(Facts(ref, read_header(path) if (path := local_path(ref)) else None))

    @property
    def drafts_with(self) -> str | None:
        """What a run would draft with, as far as is known: a model's name, or words for something else."""
        target = self.settings.target.ref
        if not self.speculate or self.embeds:
            return None
        if self.verdict.ok:
            return self.draft.ref.name if self.draft else "its own MTP layers" if self.own_layers else LOOKUPS
        return LOOKUPS if not self.asked_for and judge(target, None, None, self.may_roll_back).ok else None

    @property
    def methods(self) -> tuple[str, ...]:
        """The drafters of a fetched plan."""
        from_file = (self.source.method,) if self.source else ()
        return self.settings.speculative.model_free + from_file if self.speculate else ()

    def without_recommended_draft(self, reason: str) -> "Plan | None":
        """With a notice. None if the draft was asked for, or there is none."""
        if not (self.draft or self.own_layers) or self.asked_for:
            return None
        log.warning("The recommended draft model is not used. %s", reason)
        return replace(self, draft=None, source=None, own_layers=False)

    def plainly(self, reason: str) -> "Plan":
        """Without speculation, with a notice."""
        log.warning("%s Running without speculation.", reason)
        return replace(self, speculate=False, draft=None, source=None, own_layers=False, snapshots=0)


def _is_present(draft: ModelRef) -> bool:
    """Whether a draft's GGUF is here, or the checkpoint of a head, which is converted as it loads."""
    if local_path(draft):
        return True
    found = identify(draft)
    return found.checkpoint is not None and found.method != ORDINARY
