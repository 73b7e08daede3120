"""The drafting side of a session: its draft model or head, its drafters and its planners."""

import logging
import time
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from localspec import storage
from localspec.config.methods import MODEL_FREE, UNIVERSAL
from localspec.config.settings import RunnerSettings
from localspec.drafters.base import Drafter
from localspec.drafters.bridge import Bridge
from localspec.drafters.draft_model import DraftModel
from localspec.drafters.forced import Forced
from localspec.drafters.habits import Habits
from localspec.drafters.prediction import Prediction
from localspec.drafters.trimmed import DraftVocabulary, open_draft_vocabulary
from localspec.drafters.universal import ROWS, Universal
from localspec.engine import LLAMA_MAX_SEQ, SHAPE_ROWS, LlamaModel, longest_context, settled_context
from localspec.gguf_header import read_header
from localspec.heads import Head, open_head
from localspec.planner import learned
from localspec.planner.round import Limits
from localspec.planner.search import Planner
from localspec.session.plan import Plan, Source

log = logging.getLogger("localspec")

_BRANCHES = 8  # side branches in a pass, when the planner shapes the trees
_SHARED_ROWS = 64  # drafted rows in a pass of several requests


Drafters = Mapping[str, Sequence[Drafter]]
"""For each method, a drafter for each slot."""


def wanted_rows(settings: RunnerSettings, slots: int, head_rows: int) -> int:
    """The most rows of logits in a pass that has drafts."""
    draft = _max_draft(settings)
    return slots + max(draft, head_rows, min(slots * draft, _SHARED_ROWS))


def wanted_branches(settings: RunnerSettings, slots: int) -> int:
    """The most side branches in a pass."""
    speculative = settings.speculative
    if speculative.token_tree:
        inner = {ranks[:-1] for ranks in speculative.token_tree}
        return min(slots * (len(speculative.token_tree) - len(inner)), LLAMA_MAX_SEQ - slots)
    return _BRANCHES if speculative.trees and speculative.adaptive else 0


def _max_draft(settings: RunnerSettings) -> int:
    return len(settings.speculative.token_tree or ()) or settings.speculative.num_speculative_tokens


def read_draft_model(plan: Plan, source: Source) -> LlamaModel:
    """Not yet started. Unless it has its own, it takes the target's threads and context."""
    target, knobs = plan.settings.target.knobs, source.knobs
    context = settled_context(target, read_header(plan.path))
    usable = (
        plan.settings.speculative.max_model_len or context,
        longest_context(read_header(source.path)),
    )
    inherited = {
        "context_length": knobs.context_length or min(context, *usable),
        "n_threads": knobs.n_threads or target.n_threads,
    }
    rows = ROWS if source.method == UNIVERSAL else plan.settings.n_parallel
    return LlamaModel(source.path, knobs.model_copy(update=inherited), rows, repack=plan.repack, slots=0)


class Speculator:
    """The loaded draft model or head of a plan, if it has one, and the maker of its planners.

    `model` is from `read_draft_model`. Make this on the engine's thread, and close it before the target.
    """

    def __init__(self, plan: Plan, target: LlamaModel, model: LlamaModel | None, slots: int) -> None:
        settings, source = plan.settings, plan.source
        self._settings, self._timings, self._target, self._slots = settings, plan.timings, target, slots
        self.model = model
        self.vocabulary: DraftVocabulary | None = None
        self._bridge: Bridge | None = None
        self.head: Head | None = None
        self._source, self._remembered = source, list[tuple[Planner, Path]]()
        self.depth = settings.speculative.num_speculative_tokens
        try:
            self._pass_seconds = _one_row_seconds(target)
            if source and self.model:
                self.model.start(slots)
                self.model.keep_one_graph()
                kept = settings.speculative.draft_vocab
                if source.method != UNIVERSAL:
                    self.vocabulary = open_draft_vocabulary(kept, self.model, target)
                else:
                    self._bridge = Bridge(self.model, target)
                    if kept != "auto":  # that cut loses it as many guesses as the quicker step is worth
                        self.vocabulary = open_draft_vocabulary(kept, self.model, self.model)
                if self.vocabulary:
                    self.vocabulary.start_step()
                # A stall here would make the draft look too slow to try.
                self._step_seconds = min(_one_row_seconds(self.model) for _ in range(2))
            elif source:
                self._open_head(source)
        except BaseException:
            self.close()
            raise

    def _open_head(self, source: Source) -> None:
        head = self.head = open_head(source.method, source.path, self._target, source.knobs)
        speculative = self._settings.speculative
        self.vocabulary = head.trim() if speculative.draft_vocab == "auto" else None
        if head.depth and self.depth > head.depth:
            if speculative.length_given or speculative.token_tree:
                log.warning("%s predicts at most %d tokens, not %d.", source.name, head.depth, self.depth)
            self.depth = head.depth

    def drafters(self, method: str) -> Sequence[Drafter]:
        """Fresh drafters of one method, one for each slot."""
        settings, slots = self._settings, range(self._slots)
        if method in MODEL_FREE:
            module = import_module(f"localspec.drafters.{method}")
            return list(module.for_slots(settings.speculative, self._slots, self._target.vocabulary))
        if self.head:
            return [self.head.drafter(slot) for slot in slots]
        assert self.model
        shared = self._step_seconds, settings.prompt_cache, self.vocabulary
        if self._bridge:
            habits = Habits()
            return [Universal(self.model.slot(slot), self._bridge, habits, *shared) for slot in slots]
        return [DraftModel(self.model.slot(slot), self._target.n_vocab, *shared) for slot in slots]

    def planner(self, drafters: Drafters, trees: bool) -> Planner:
        """A planner for these drafters. A request's grammar and prediction draft beside any method."""
        speculative, target = self._settings.speculative, self._target
        teams = [[*team, Forced(), Prediction()] for team in zip(*drafters.values(), strict=True)]
        one_pass = target.one_shape and not speculative.length_given
        limits = Limits(
            max_draft=SHAPE_ROWS - 1 if one_pass else _max_draft(self._settings),
            adaptive=speculative.adaptive,
            max_depth=self.depth if self.head or speculative.token_tree else None,
            max_length=speculative.max_model_len,
            tree=frozenset(speculative.token_tree) if speculative.token_tree else None,
            branches=target.max_branches if trees else 0,
            rows=target.max_rows,
            context_length=target.context_length,
            busy=speculative.disable_by_batch_size,
            threads=target.knobs.n_threads,
        )
        size, used = target.header.expert_bytes
        experts = size * used / max(target.header.bytes_per_token, 1), used
        vetted = speculative.draft is None  # it is recommended, tuned or the target's own
        return Planner(
            teams, self._pass_seconds, limits, timings=self._timings, vetted=vetted, experts=experts
        )

    def recall(self, planner: Planner) -> None:
        """Start a planner from what earlier processes learned. `close` stores what it adds."""
        target, source = self._target, self._source
        facts = [
            [storage.file_identity(each.path) for each in (target, source) if each],
            [each.knobs.model_dump(mode="json", include=learned.KNOBS) for each in (target, source) if each],
            target.kernel_paths(),
            [drafter.name for drafter in planner.teams[0]],
            self._timings,
        ]
        learned.recall(planner, file := learned.memory_file(facts))
        self._remembered.append((planner, file))

    def interrupt(self, on: bool) -> None:
        if loaded := self.model or self.head:
            loaded.interrupt(on)

    def close(self) -> None:
        while self._remembered:
            learned.remember(*self._remembered.pop())
        if loaded := self.model or self.head:
            loaded.close()


def _one_row_seconds(model: LlamaModel) -> float:
    started = time.perf_counter()
    model.score([0], 1)
    seconds = time.perf_counter() - started
    model.rollback(0)
    return seconds
