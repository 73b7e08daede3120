"""Drafts by feeding a head's own state back to it. Subclasses say what one step attends to."""

import logging
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from localspec.drafters.base import CostlyDrafter, Guess
from localspec.engine.model import LlamaModel
from localspec.engine.nextn.context import HeadContext
from localspec.engine.protocol import Logits, States, common_prefix
from localspec.errors import EngineError
from localspec.sampling.sampler import Sampler

log = logging.getLogger("localspec")

KEPT_BYTES = 128 << 20  # of the target's states, for each slot

Path = tuple[int, ...]  # drafted tokens, from the first


class FeedbackDrafter(CostlyDrafter):
    """Keeps the target's newest states, so rounds that skip it cost a list append."""

    def __init__(
        self, name: str, context: HeadContext, target: LlamaModel, slot: int, step_seconds: float
    ) -> None:
        self.name, self.step_seconds = name, step_seconds
        self._context, self._target, self._slot = context, target, slot
        self._tokens: list[int] = []  # those that the states belong to
        self._positions: list[int] = []  # of the states, rising; there may be gaps
        self._states: list[States] = []
        self._after: dict[Path, States] = {}  # the head's own states in this round
        self._failed = False

    @abstractmethod
    def _cost(self, tokens: list[int], path: Path) -> int | None:
        """The rows that `_step` would run, or None if it cannot."""

    @abstractmethod
    def _step(self, tokens: list[int], path: Path) -> tuple[Logits, States] | None:
        """Run the last token of `path`. `_after` has the state after each of its proper prefixes."""

    @abstractmethod
    def _most_states(self) -> int:
        """How many of the target's states it can use."""

    def begin(self, prompt: Sequence[int]) -> None:
        self._failed = False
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
        with self._costing_only_speed():
            for depth in range(len(pending) + 1):  # other drafters' tokens have no state yet
                path = tuple(pending[:depth])
                if depth == len(pending) or path not in self._after:
                    if not (result := self._step(tokens, path)):
                        return None
                    logits, self._after[path] = result
            return Guess(*sampler.guess(logits, pending))
        return None

    def _follow(self, tokens: list[int]) -> None:
        self._tokens += tokens[len(self._tokens) :]

    def _forget(self, position: int) -> None:
        """Drop the states from `position` on, and the round's drafts."""
        at = bisect_left(self._positions, position)
        del self._positions[at:], self._states[at:]
        self._after.clear()

    @contextmanager
    def _costing_only_speed(self) -> Iterator[None]:
        try:
            yield
        except (EngineError, MemoryError) as error:
            log.warning("The %s head failed, so this reply goes on without it. %s", self.name, error)
            self._failed = True
