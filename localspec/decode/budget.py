"""Decides when a costly drafter is worth asking. Values are in tokens: seconds times the current speed."""

import time
from collections import deque
from collections.abc import Callable

from localspec.decode.costs import Costs
from localspec.drafters.base import CostlyDrafter, Guess
from localspec.sampling.sampler import Sampler

TRIAL_ROUNDS = 6  # of a trial, in which the drafter is asked whatever the estimates say
FIRST_TRIAL_TOKENS = 128  # a drafter that was never tried may read this much just to find out
TRIAL_SHARE = 0.005  # of decoding time, spent on trying an idle drafter again
_BANDS = (0.3, 0.55, 0.8)  # of the chance that the free drafters reached alone
_MEMORY = 32  # outcomes kept for each band
_HOPES = (0.3, 0.5, 0.7, 0.85, 0.95, 0.98)  # the outcomes assumed before any is seen


class Budget:
    def __init__(self, drafter: CostlyDrafter, clock: Callable[[], float] = time.perf_counter) -> None:
        self.drafter = drafter
        self.costs = Costs(drafter.step_seconds)
        self.trial = 0  # rounds left
        self._clock = clock
        self._tried = False
        self._idle_seconds = 0.0
        self._profit: float | None = None  # what having the drafter up to date gains for each token
        self._round_profit = 0.0
        # For each band, the best chance that there was after each recent answer.
        self._outcomes = [deque(_HOPES, _MEMORY) for _ in range(len(_BANDS) + 1)]

    def value(
        self, chance: float, reach: float, row_prices: tuple[float, float], speed: float, cached: int
    ) -> float:
        """The expected gain from asking, less its price.

        chance: of the best free guess. reach: that the draft so far is accepted.
        row_prices: of the next row of the target's pass, and of the one after it.
        """
        outcomes = self._band(chance)
        # A token that the drafter skips must still be read later, so asking costs only the difference.
        price = speed * max(self.costs.seconds(1, cached) - reach * self._per_token(cached), 0)
        typical = sum(outcomes) / len(outcomes)

        def worth(chance: float) -> float:
            now = reach * chance - row_prices[0]
            return (
                now + max(0.0, reach * chance * max(typical, 0.7) - row_prices[1] - price / 2)
                if now > 0
                else 0.0
            )

        return sum(map(worth, outcomes)) / len(outcomes) - worth(chance) - price

    def should_catch_up(self, unread: int, cached: int, to_come: float, speed: float, value: float) -> bool:
        """Whether reading `unread` tokens will be repaid over the `to_come` that the reply may still have."""
        seconds = (unread - 1) * self._per_token(cached)
        trial_seconds = seconds + TRIAL_ROUNDS * self.costs.seconds(1, cached)
        untried = not self._tried and unread <= FIRST_TRIAL_TOKENS
        if not self.trial and (untried or self._idle_seconds * TRIAL_SHARE > trial_seconds):
            self.trial, self._tried, self._idle_seconds = TRIAL_ROUNDS, True, 0.0
        profit = (value if self._profit is None else self._profit) - speed * self._per_token(cached)
        return self.trial > 0 or profit * to_come > speed * seconds

    def ask(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        unread = self.drafter.unread(tokens, pending)
        if unread is None:
            return None
        started = self._clock()
        guess = self.drafter.guess(tokens, pending, sampler)
        self.costs.observe(unread, len(tokens) + len(pending) - unread, self._clock() - started)
        self._idle_seconds = 0.0
        return guess

    def read(self, tokens: list[int], unread: int) -> None:
        started = self._clock()
        self.drafter.read(tokens)
        self.costs.observe(unread, len(tokens) - unread, self._clock() - started)

    def note_answer(self, chance_before: float, chance_after: float) -> None:
        self._band(chance_before).append(chance_after)

    def note_value(self, value: float) -> None:
        """What asking was expected to gain at one position of this round, whether or not it was asked."""
        self._round_profit += max(value, 0.0)

    def end_round(self, tokens: int, seconds: float) -> None:
        profit = self._round_profit / tokens
        share = 1.0 if self._profit is None else min(tokens / 64, 1.0)
        self._profit = (1 - share) * (self._profit or 0.0) + share * profit
        self._round_profit = 0.0
        self._idle_seconds += seconds
        self.trial = max(self.trial - 1, 0)

    def _per_token(self, cached: int) -> float:
        return self.costs.extra_row(8, cached)

    def _band(self, chance: float) -> deque[float]:
        return self._outcomes[sum(chance > edge for edge in _BANDS)]
