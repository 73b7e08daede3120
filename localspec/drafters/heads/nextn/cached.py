"""Heads with a cache of their own: EAGLE-3 and MTP layers.

A row pairs the target's state at one position with the token at the next. Rows are numbered without gaps,
so positions whose states never arrived are passed over, and the head attends to the rest.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from localspec.drafters.heads.nextn.drafter import FeedbackDrafter, Path
from localspec.engine.protocol import Logits, States, common_prefix


@dataclass
class _Lane:
    """One head's sequence in the cache. The cache may hold more after it, which the next run replaces."""

    sequence: int
    rows: list[int] = field(default_factory=list)  # the target's position of each verified row
    branch: Path = ()  # the drafted rows after them

    def cut(self, position: int) -> None:
        del self.rows[bisect_left(self.rows, position) :]
        self.branch = ()


class _Plan(NamedTuple):
    kept: int  # of the lane's verified rows
    fresh: range  # the states to read after them, by index
    shared: int  # of the lane's drafted rows


class CachedDrafter(FeedbackDrafter):
    """With several heads, each drafts one depth, and reads the verified rows and the branch for itself."""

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
            with self._costing_only_speed():
                for lane in self._lanes:
                    self._run(lane, tokens, (), wanted=False)

    def _most_states(self) -> int:
        return self._context.knobs.context_length

    def _cost(self, tokens: list[int], path: Path) -> int | None:
        plan = self._plan(self._lane(path), tokens, path)
        return len(plan.fresh) + len(path) - plan.shared if plan else None

    def _step(self, tokens: list[int], path: Path) -> tuple[Logits, States] | None:
        return self._run(self._lane(path), tokens, path, wanted=True)

    def _lane(self, path: Path) -> _Lane:
        return self._lanes[min(len(path), len(self._lanes) - 1)]

    def _plan(self, lane: _Lane, tokens: list[int], path: Path) -> _Plan | None:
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

    def _run(self, lane: _Lane, tokens: list[int], path: Path, wanted: bool) -> tuple[Logits, States] | None:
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
