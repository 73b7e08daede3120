"""Decides when a costly drafter is worth asking. Values are in tokens: seconds times the current speed."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from localspec.drafters.base import CostlyDrafter, Guess
from localspec.planner.calibration import log_odds, sigmoid
from localspec.planner.costs import Costs
from localspec.sampling.sampler import Sampler

TRIAL_ROUNDS = 3  # of a trial, in which the drafter is asked whatever the estimates say
FIRST_TRIAL_TOKENS = 128  # a drafter that was never tried may read this much just to find out
TRIAL_SHARE = 0.005  # of decoding time, spent on trying an idle drafter again
_BANDS = (0.3, 0.55, 0.8)  # of the chance that the free drafters reached alone
_MEMORY = 24  # outcomes kept for each band
_HOPES = (0.2, 0.45, 0.65, 0.8, 0.9, 0.96, 0.98, 0.99)  # the outcomes assumed before any are known
# Their weight fades with each answer in a band, and grows back with each round, so that no band dies out.
_HOPE_KEPT, _HOPE_REGAINED = 0.85, 0.002
_PROFIT_MEMORY = 128  # tokens
_DEAR = 0.4  # tokens, for a step
_NEXT_CHANCE = 0.8  # assumed for the position after the one in question


class Budget:
    def __init__(self, step_seconds: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self.costs = Costs(step_seconds)
        self.trial = 0  # rounds left
        self.asked_seconds = 0.0  # in this round, without long catch-ups and stalls
        self._clock = clock
        self._tried = False
        self._idle_seconds = 0.0
        self._profit: float | None = None  # what having the drafter up to date gains for each token
        self._round_profit, self._tokens_seen = 0.0, 0
        # For each band, the log-odds of the best guess after each recent answer, less the trust at that time.
        # So when the drafter turns out better or worse than was thought, every outcome follows at once.
        self._trust = 0.0
        self._outcomes: list[deque[float]] = [deque(maxlen=_MEMORY) for _ in range(len(_BANDS) + 1)]
        self._hopes = [log_odds(hope) for hope in _HOPES]
        self._hope_weights = [1.0] * len(self._outcomes)

    def value(
        self, chance: float, reach: float, row_prices: tuple[float, float], speed: float, cached: int
    ) -> float:
        """The expected gain from asking, less its price.

        chance: of the best free guess. reach: that the draft so far is accepted.
        row_prices: of the next row of the target's pass, and of the one after it.
        """
        # A token that the drafter skips must still be read later, so asking costs only the difference.
        price = speed * max(self.costs.seconds(1, cached) - reach * self._per_token(cached), 0)

        # A free drafter may supply the next token, but a dear step must not count on that.
        next_price = price / 2 if price < _DEAR else price

        def worth(chance: float) -> float:
            now = reach * chance - row_prices[0]
            return (
                now + max(0.0, reach * chance * _NEXT_CHANCE - row_prices[1] - next_price) if now > 0 else 0
            )

        def total(outcomes: Iterable[float]) -> float:
            return sum(worth(sigmoid(odds + self._trust)) for odds in outcomes)

        outcomes, weight = self._outcomes[band := _band(chance)], self._hope_weights[band]
        after = (total(outcomes) + weight * total(self._hopes)) / (len(outcomes) + weight * len(_HOPES))
        return after - worth(chance) - price

    def should_catch_up(self, unread: int, cached: int, to_come: float, speed: float, value: float) -> bool:
        """Whether reading `unread` tokens will be repaid over the `to_come` that the reply may still have."""
        seconds = (unread - 1) * self._per_token(cached)
        trial_seconds = seconds + TRIAL_ROUNDS * self.costs.seconds(1, cached)
        untried = not self._tried and unread <= FIRST_TRIAL_TOKENS
        if not self.trial and (untried or self._idle_seconds * TRIAL_SHARE > trial_seconds):
            self.trial, self._tried, self._idle_seconds = TRIAL_ROUNDS, True, 0.0
        profit = (value if self._profit is None else self._profit) - speed * self._per_token(cached)
        return self.trial > 0 or profit * to_come > speed * seconds

    def ask(
        self, drafter: CostlyDrafter, tokens: list[int], pending: list[int], sampler: Sampler, unread: int
    ) -> Guess | None:
        started = self._clock()
        guess = drafter.guess(tokens, pending, sampler)
        self.costs.observe(unread, len(tokens) + len(pending) - unread, self._clock() - started)
        self.asked_seconds += min(self._clock() - started, 2 * self.costs.seconds(1, len(tokens)))
        self._idle_seconds, self._tried = 0.0, True
        return guess

    def read(self, drafter: CostlyDrafter, tokens: list[int], unread: int) -> None:
        started = self._clock()
        drafter.read(tokens)
        self.costs.observe(unread, len(tokens) - unread, self._clock() - started)

    def note_answer(self, chance_before: float, chance_after: float) -> None:
        self._outcomes[band := _band(chance_before)].append(log_odds(chance_after) - self._trust)
        self._hope_weights[band] *= _HOPE_KEPT

    def note_value(self, value: float) -> None:
        """What asking was expected to gain at one position of this round, whether or not it was asked."""
        self._round_profit += max(value, 0.0)

    def end_round(self, tokens: int, seconds: float, trust: float) -> None:
        """`trust`: the log-odds by which the drafter has proved better than assumed."""
        self._tokens_seen += tokens
        share = min(tokens / min(self._tokens_seen, _PROFIT_MEMORY), 1.0)
        self._profit = (1 - share) * (self._profit or 0.0) + share * self._round_profit / tokens
        self._round_profit, self.asked_seconds, self._trust = 0.0, 0.0, trust
        self._idle_seconds += seconds
        self._hope_weights = [min(weight + _HOPE_REGAINED, 1.0) for weight in self._hope_weights]
        self.trial = max(self.trial - 1, 0)

    def _per_token(self, cached: int) -> float:
        return self.costs.extra_row(8, cached)


def _band(chance: float) -> int:
    return sum(chance > edge for edge in _BANDS)
