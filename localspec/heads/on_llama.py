"""The base of the heads that run on llama.cpp's own graphs, which take a token and a state."""

import time
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from localspec.drafters.base import Guess
from localspec.drafters.trimmed import DraftVocabulary, open_head_vocabulary
from localspec.engine import GraphKind, HeadContext, Knobs, LlamaModel
from localspec.engine.protocol import Logits, Part, States, Tap, common_prefix
from localspec.errors import EngineError, ModelFileError
from localspec.gguf_header import Array, Header
from localspec.heads import gguf_checks as checks
from localspec.heads.method import Head, LearnedDrafter
from localspec.models.tokenizer_match import first_difference
from localspec.sampling.sampler import Sampler

_TIMINGS = 3
KEPT_BYTES = 128 << 20  # of the target's states, for each slot

Branch = tuple[int, ...]  # drafted tokens, from the first


class FeedbackDrafter(LearnedDrafter):
    """A drafter that feeds the head's own state back to it. Subclasses say what one step attends to.

    It keeps the target's newest states, so rounds that skip it cost a list append.
    """

    def __init__(
        self, name: str, context: HeadContext, target: LlamaModel, slot: int, step_seconds: float
    ) -> None:
        self.name, self.step_seconds = name, step_seconds
        self._context, self._target, self._slot = context, target, slot
        self.vocabulary: DraftVocabulary | None = None
        self._offered = 0  # the request's tokens that it has been given
        self._tokens: list[int] = []  # those that the states belong to
        self._positions: list[int] = []  # of the states, rising; there may be gaps
        self._states: list[States] = []
        self._after: dict[Branch, States] = {}  # the head's own states in this round

    @abstractmethod
    def _cost(self, tokens: list[int], path: Branch) -> int | None:
        """The rows that `_step` would run, or None if it cannot."""

    @abstractmethod
    def _step(self, tokens: list[int], path: Branch) -> tuple[Logits, States] | None:
        """Run the last token of `path`. `_after` has the state after each of its proper prefixes."""

    @abstractmethod
    def _most_states(self) -> int:
        """How many of the target's states it can use."""

    def begin(self, prompt: Sequence[int]) -> None:
        self._failed, self._offered = False, 0
        self._forget(common_prefix(self._tokens, prompt))
        self._tokens = list(prompt)

    def absorb(self, start: int, states: States) -> None:
        if not len(states):
            return
        self._forget(start)
        most = max(1, min(self._most_states(), KEPT_BYTES // states[0].nbytes))
        kept = states[-most:].copy() if len(states) > most else states  # a view would hold on to them all
        self._positions += range(start + len(states) - len(kept), start + len(states))
        self._states.extend(kept)
        del self._positions[:-most], self._states[:-most]

    def finish(self, tokens: list[int]) -> None:
        self._follow(tokens)

    def unread(self, tokens: list[int], pending: list[int]) -> int | None:
        too_deep = 1 < self._context.heads <= len(pending)
        if self._failed or too_deep or len(tokens) - 2 not in self._positions[-2:]:
            return None
        return self._cost(tokens, tuple(pending))

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        if self.unread(tokens, pending) is None:
            return None
        self._follow(tokens)
        vocabulary = self.vocabulary
        if vocabulary:
            vocabulary.add(tokens[self._offered :])
            self._offered = len(tokens)
        with self._surviving(), vocabulary.step() if vocabulary else nullcontext() as trimmed:
            for depth in range(len(pending) + 1):  # other drafters' tokens have no state yet
                path = tuple(pending[:depth])
                if depth == len(pending) or path not in self._after:
                    if not (result := self._step(tokens, path)):
                        return None
                    logits, self._after[path] = result
            guess = Guess(*sampler.guess(logits, pending))
            if not (vocabulary and trimmed):
                return guess
            return vocabulary.discount(guess) if guess.token in vocabulary else None
        return None

    def observe(self, contexts: Sequence[tuple[int, ...]], logits: Logits) -> None:
        if self.vocabulary:
            self.vocabulary.observe(logits)

    def _follow(self, tokens: list[int]) -> None:
        self._tokens += tokens[len(self._tokens) :]

    def _forget(self, position: int) -> None:
        """Drop the states from `position` on, and the round's drafts."""
        at = bisect_left(self._positions, position)
        del self._positions[at:], self._states[at:]
        self._after.clear()


@dataclass
class _Lane:
    """One head's sequence in the cache. The cache may hold more after it, which the next run replaces."""

    sequence: int
    rows: list[int] = field(default_factory=list)  # the target's position of each verified row
    branch: Branch = ()  # the drafted rows after them

    def cut(self, position: int) -> None:
        del self.rows[bisect_left(self.rows, position) :]
        self.branch = ()


class _Plan(NamedTuple):
    kept: int  # of the lane's verified rows
    fresh: range  # the states to read after them, by index
    shared: int  # of the lane's drafted rows


class CachedDrafter(FeedbackDrafter):
    """A drafter for a head with a cache of its own.

    A row pairs the target's state at one position with the token at the next. Rows are numbered without gaps,
    so positions whose states never arrived are passed over, and the head attends to the rest.
    With several heads, each drafts one depth, and reads the verified rows and the branch for itself.
    """

    @cached_property
    def _lanes(self) -> list[_Lane]:
        heads = self._context.heads
        return [_Lane(self._slot * heads + head) for head in range(heads)]

    def begin(self, prompt: Sequence[int]) -> None:
        for lane in self._lanes:
            lane.cut(common_prefix(self._tokens, prompt) - 1)
        super().begin(prompt)

    def absorb(self, start: int, states: States) -> None:
        for lane in self._lanes:
            lane.cut(start)
        super().absorb(start, states)

    def read(self, tokens: list[int]) -> None:
        if self.unread(tokens, []) is not None:
            self._follow(tokens)
            with self._surviving():
                for lane in self._lanes:
                    self._run(lane, tokens, (), wanted=False)

    def _most_states(self) -> int:
        return self._context.knobs.context_length

    def _cost(self, tokens: list[int], path: Branch) -> int | None:
        plan = self._plan(self._lane(path), tokens, path)
        return len(plan.fresh) + len(path) - plan.shared if plan else None

    def _step(self, tokens: list[int], path: Branch) -> tuple[Logits, States] | None:
        return self._run(self._lane(path), tokens, path, wanted=True)

    def _lane(self, path: Branch) -> _Lane:
        return self._lanes[min(len(path), len(self._lanes) - 1)]

    def _plan(self, lane: _Lane, tokens: list[int], path: Branch) -> _Plan | None:
        """The last row is always run again, because its logits are needed."""
        kept = bisect_left(lane.rows, len(tokens) - (1 if path else 2))
        end = bisect_left(self._positions, len(tokens) - 1)
        fresh = range(bisect_left(self._positions, lane.rows[kept - 1] + 1) if kept else 0, end)
        room = self._context.knobs.context_length
        if kept + len(fresh) + len(path) > room:  # start again from the newest rows
            kept, fresh = 0, range(max(0, end - (room + 1) // 2), end)
        if kept + len(fresh) + len(path) > room:
            return None
        return _Plan(kept, fresh, 0 if fresh else common_prefix(lane.branch, path[:-1]))

    def _run(
        self, lane: _Lane, tokens: list[int], path: Branch, wanted: bool
    ) -> tuple[Logits, States] | None:
        if not (plan := self._plan(lane, tokens, path)):
            return None
        fresh = slice(plan.fresh.start, plan.fresh.stop)
        positions = self._positions[fresh]
        states = [self._after[path[:depth]] for depth in range(plan.shared, len(path))]
        if positions:
            states[:0] = self._context.inputs(np.stack(self._states[fresh]))
        read = [*(tokens[position + 1] for position in positions), *path[plan.shared :]]
        del lane.rows[plan.kept :]
        lane.branch = path[: plan.shared]  # true even if the run is cancelled
        result = self._context.run(
            lane.sequence, plan.kept + plan.shared, read, np.stack(states), wanted=wanted
        )
        lane.rows += positions
        lane.branch = path
        return result


class LlamaHead(Head):
    """A `Head` on a graph of llama.cpp's.

    Making one empties the target's first slot. A target takes one head in its life.
    """

    _drafters: Sequence[FeedbackDrafter]

    def __init__(
        self,
        name: str,
        header: Header,
        target: LlamaModel,
        knobs: Knobs,
        tap: Callable[[], Tap],
        kind: GraphKind,
        drafter: type[FeedbackDrafter] = CachedDrafter,
    ) -> None:
        _check_tokens(header, target.header)
        self._target, self._first_position = target, int(kind.shares_cache)
        self._context = HeadContext(header, target, knobs, kind)
        super().__init__(self._context, header.architecture)
        self.depth = self._context.heads if kind.heads > 1 else None
        try:
            target.tap = tap()
            seconds = self._time_step()
        except BaseException:
            self.close()
            raise
        self._drafters = [
            drafter(name, self._context, target, slot, seconds) for slot in range(len(target.cached))
        ]

    def trim(self) -> DraftVocabulary | None:
        if vocabulary := open_head_vocabulary(self._context, self._target):
            with vocabulary.step():
                seconds = self._time_step()
            for drafter in self._drafters:
                drafter.vocabulary, drafter.step_seconds = vocabulary, seconds
        return vocabulary

    def _time_step(self) -> float:
        """The seconds of one step. The first run of each head repacks its weights."""
        target, context = self._target, self._context
        target.rollback(0)
        states = target.score_parts([Part(0, [0], 1)])[0].states
        assert states is not None
        seconds = []
        try:
            states = context.inputs(states)
            for sequence in [*range(context.heads), *[0] * _TIMINGS]:
                started = time.perf_counter()
                context.run(sequence, self._first_position, [0], states)
                seconds.append(time.perf_counter() - started)
        except EngineError as error:
            raise ModelFileError(f"Cannot use the head: {error}") from error
        finally:
            target.rollback(0)
        return min(seconds)

    def close(self) -> None:
        self._target.tap = None
        super().close()


def _check_tokens(head: Header, target: Header) -> None:
    """A head never splits text, so it needs no tokenizer. One that has tokens must have the target's."""
    ours, theirs = (header.metadata.get("tokenizer.ggml.tokens") for header in (head, target))
    if ours == theirs or not isinstance(ours, Array) or not isinstance(theirs, Array):
        return
    if ours.raw() != theirs.raw() and (difference := first_difference(target, head)):
        checks.mismatched(head, target, f"has another tokenizer ({difference})")
