"""Opens a runner's draft model or learned head, and makes planners from its settings."""

import logging
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from localspec.config.settings import RunnerSettings
from localspec.drafters.base import Drafter
from localspec.drafters.draft_model import DraftModel
from localspec.drafters.forced import Forced
from localspec.drafters.heads.base import Head
from localspec.drafters.ngram import Ngram
from localspec.drafters.prediction import Prediction
from localspec.drafters.recycle import Recycle
from localspec.drafters.suffix import Replies, Suffix
from localspec.drafters.vocabulary import DraftVocabulary, open_draft_vocabulary
from localspec.engine import params
from localspec.engine.header import read_header
from localspec.engine.knobs import Knobs
from localspec.engine.model import LlamaModel
from localspec.planner.costs import Timing
from localspec.planner.search import Limits, Planner

log = logging.getLogger("localspec")

_BRANCHES = 4  # side branches in a pass, when the planner shapes the trees
_SEQUENCES = 256  # the most that llama.cpp has
_EAGLE_ROWS = 31  # it needs the last state of every prompt token, which llama.cpp gives only with logits
_SHARED_ROWS = 64  # drafted rows in a pass of several requests


class Source(NamedTuple):
    """A draft model or a head, ready to load."""

    method: str
    name: str
    path: Path
    knobs: Knobs


def wanted_rows(settings: RunnerSettings, slots: int, source: Source | None) -> int:
    """The most rows of logits in a pass that has drafts."""
    draft = _max_draft(settings)
    least = _EAGLE_ROWS if source and source.method == "eagle" else draft
    return slots + max(draft, least, min(slots * draft, _SHARED_ROWS))


def wanted_branches(settings: RunnerSettings, slots: int) -> int:
    speculative = settings.speculative
    if speculative.token_tree:
        inner = {ranks[:-1] for ranks in speculative.token_tree}
        return min(slots * (len(speculative.token_tree) - len(inner)), _SEQUENCES - slots)
    return _BRANCHES if speculative.trees and speculative.adaptive else 0


def _max_draft(settings: RunnerSettings) -> int:
    return len(settings.speculative.token_tree or ()) or settings.speculative.num_speculative_tokens


class Drafting:
    """Make it on the engine's thread, and close it before the target."""

    def __init__(
        self, settings: RunnerSettings, target: LlamaModel, slots: int, source: Source | None
    ) -> None:
        self._settings, self._target, self._slots = settings, target, slots
        self.source = source
        self.model: LlamaModel | None = None
        self.vocabulary: DraftVocabulary | None = None
        self.head: Head | None = None
        self.methods = (*settings.speculative.model_free, *([source.method] if source else []))
        self.depth = settings.speculative.num_speculative_tokens
        try:
            self._pass_seconds = _one_row_seconds(target)
            if source and source.method == "draft_model":
                self.model = self._open_model(source)
                self.vocabulary = open_draft_vocabulary(settings.speculative.draft_vocab, self.model, target)
                self._step_seconds = _one_row_seconds(self.model)
            elif source:
                self._open_head(source)
        except BaseException:
            self.close()
            raise

    def _open_model(self, source: Source) -> LlamaModel:
        """Unless it has its own, a draft takes the target's threads and as much context as it can use."""
        target, knobs = self._target, source.knobs
        context = min(
            target.context_length, self._settings.speculative.max_model_len or target.context_length
        )
        inherited = {
            "context_length": knobs.context_length
            or min(context, params.longest_context(read_header(source.path))),
            "n_threads": knobs.n_threads or target.knobs.n_threads,
        }
        return LlamaModel(source.path, knobs.model_copy(update=inherited), slots=self._slots)

    def _open_head(self, source: Source) -> None:
        method = import_module(f"localspec.drafters.heads.{source.method}")
        head = self.head = method.open_head(source.path, self._target, source.knobs)
        speculative = self._settings.speculative
        if head.depth and self.depth > head.depth:
            if speculative.length_given or speculative.token_tree:
                log.warning("%s predicts at most %d tokens, not %d.", source.name, head.depth, self.depth)
            self.depth = head.depth

    def planner(
        self,
        methods: Sequence[str],
        timings: Sequence[Timing],
        replies: Replies | None = None,
        *,
        trees: bool = True,
    ) -> Planner:
        """With fresh drafters. A request's grammar and prediction draft beside any method."""
        speculative, target = self._settings.speculative, self._target
        replies, recycle = replies or Replies(speculative.suffix), Recycle()

        def drafter(method: str, slot: int) -> Drafter:
            if method == "ngram":
                return Ngram(speculative.prompt_lookup_min, speculative.prompt_lookup_max)
            if method == "suffix":
                return Suffix(speculative.suffix, replies)
            if method == "recycle":
                return recycle
            if self.head:
                return self.head.drafter(slot)
            assert self.model
            reuse = self._settings.prompt_cache
            return DraftModel(
                self.model.slot(slot), target.n_vocab, self._step_seconds, reuse, self.vocabulary
            )

        teams = [
            [*(drafter(m, slot) for m in methods), Forced(), Prediction()] for slot in range(self._slots)
        ]
        limits = Limits(
            max_draft=_max_draft(self._settings),
            adaptive=speculative.adaptive,
            max_depth=self.depth if self.head or speculative.token_tree else None,
            max_length=speculative.max_model_len,
            tree=frozenset(speculative.token_tree) if speculative.token_tree else None,
            branches=target.max_branches if trees else 0,
            rows=target.max_rows,
            context_length=target.context_length,
            busy=speculative.disable_by_batch_size,
        )
        return Planner(teams, self._pass_seconds, limits, timings=timings)

    def interrupt(self, on: bool) -> None:
        if loaded := self.model or self.head:
            loaded.interrupt(on)

    def close(self) -> None:
        if loaded := self.model or self.head:
            loaded.close()


def _one_row_seconds(model: LlamaModel) -> float:
    started = time.perf_counter()
    model.score([0], 1)
    seconds = time.perf_counter() - started
    model.rollback(0)
    return seconds
