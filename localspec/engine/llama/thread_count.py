"""Chooses how many threads run each pass, by measured cost. No choice changes a bit.

Fewer are faster when another program takes a core, and more may be when there are hyperthreads. So a
neighbouring count is tried now and then, on passes of a size whose usual cost is known, and kept if it wins.
"""

from dataclasses import dataclass

_SHARE = 0.005  # of the time in passes may be lost on trials,
_UNEASY_SHARE = 0.025  # or this much while passes are slow or threads are held back
_SLOW = 1.25  # times the best recent cost, which is more than a quiet machine's noise
_TRIAL_SECONDS = 0.12  # many of the system's time slices, so that a busy neighbour shows
_MOST_ROWS = 16  # in a trial: a chunk of a prompt could lose seconds
_MOST_DEBT = 0.25  # seconds: one stall must not put off every later trial
_MARGIN = 0.95  # of the usual cost, which a trial must beat
_FRESH = 16  # passes, after which a size's cost is too old to compare with

Size = tuple[int, int]  # of a pass: its rows, and a number that tells graphs apart where there are several


@dataclass
class _Cost:
    usual: float
    best: float
    seen: int = 0  # in this pass


@dataclass
class _Trial:
    count: int
    expected: float = 0.0
    spent: float = 0.0
    passes: int = 0


class Threads:
    """Starts with `first` and stays between 1 and `most`. With `most` None, it never changes."""

    def __init__(self, first: int, most: int | None = None) -> None:
        self.count = self._first = first
        self._most = most and max(most, first)
        self._costs: dict[Size, _Cost] = {}
        self._trial: _Trial | None = None
        self._passes, self._credit, self._upwards = 0, -_SHARE, False

    def choose(self, size: Size) -> int:
        """The count for the next pass. Follow with `observe`, unless the pass fails."""
        return self._trial.count if self._trial and self._can_try(size) else self.count

    def observe(self, size: Size, seconds: float) -> None:
        if not self._most or self._most == 1 or size[0] > _MOST_ROWS:
            return
        if self._trial and self._can_try(size):
            self._judge(self._trial, self._costs[size].usual, seconds)
            return
        cost = self._costs.setdefault(size, _Cost(seconds, seconds))
        weight = min(seconds / _TRIAL_SECONDS, 0.5) if self._can_try(size) else 1.0
        cost.usual += (seconds - cost.usual) * weight
        cost.best = min(cost.best * (1 + seconds / 60), cost.usual)  # a growing context is no disturbance
        self._passes = cost.seen = self._passes + 1
        slow = cost.usual > _SLOW * cost.best
        self._credit += seconds * (_UNEASY_SHARE if slow or self.count < self._first else _SHARE)
        if self._credit > 0 and not self._trial:
            self._upwards = self.count == 1 or (self._upwards and self.count < self._most and not slow)
            step = max(self.count // 4, 1)
            self._trial = _Trial(min(self.count + step, self._most) if self._upwards else self.count - step)

    def _can_try(self, size: Size) -> bool:
        return size in self._costs and self._passes - self._costs[size].seen < _FRESH

    def _judge(self, trial: _Trial, expected: float, seconds: float) -> None:
        trial.expected, trial.spent, trial.passes = (
            trial.expected + expected,
            trial.spent + seconds,
            trial.passes + 1,
        )
        ratio, lost = trial.spent / trial.expected, trial.spent - trial.expected
        hopeless = ratio > _SLOW and lost > _TRIAL_SECONDS / 10
        if not hopeless and (trial.spent < _TRIAL_SECONDS or trial.passes < 3):
            return
        self._trial = None
        if ratio < _MARGIN:  # and the next trial goes on in the same direction
            self.count, self._credit = trial.count, -_SHARE
            self._costs.clear()
        else:
            self._credit = -min(max(lost, _TRIAL_SECONDS / 10), _MOST_DEBT)
            self._upwards = not self._upwards
