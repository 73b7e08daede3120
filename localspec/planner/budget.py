"""The budget of a draft model or head: whether its next guess, or reading a prompt, repays its time."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from localspec.drafters.base import CostlyDrafter, Guess
from localspec.planner.calibration import log_odds, sigmoid
from localspec.planner.costs import Costs
from localspec.planner.draft import Decoding

# A drafter that is never asked is never found to be good, so it gets trials whatever the estimates say.
TRIAL_ROUNDS = 3
FIRST_TRIAL_TOKENS = 128  # the most that an untried drafter reads just to find out: more would delay a reply
TRIAL_SHARE = 0.005  # of decoding time goes to later trials, which bounds what a useless drafter costs
# A guess adds less where the free drafters are already sure, so outcomes are bucketed by their best chance.
_BUCKET_EDGES = (0.3, 0.55, 0.8)
_BUCKET_SIZE = 24  # outcomes: few, to follow a change of subject and because each decision sums them
_PRIOR_OUTCOMES = (0.2, 0.45, 0.65, 0.8, 0.9, 0.96, 0.98, 0.99)  # optimistic, so that a new drafter is asked
# The prior's weight fades with each outcome in a bucket, and returns with each round so that none dies out.
_PRIOR_KEPT, _PRIOR_REGAINED = 0.85, 0.002
_PROFIT_MEMORY = 128  # tokens: about a reply, since a catch-up must be repaid over one
# A guess also opens the position after it. A free drafter may fill that, which halves the price of a cheap
# step. A step that costs _COSTLY_STEP tokens or more must pay without such luck.
_NEXT_CHANCE, _COSTLY_STEP = 0.8, 0.4
_PRIOR_REPLY, _REPLY_MEMORY = 200.0, 8  # tokens; replies. Their usual length says how long a catch-up pays.
_READ_ROWS = 8  # reading is batched, so a token costs an extra row past those that overlap with memory waits


class Budget:
    """What has been learned of the costly drafter, for every slot. Values are in tokens."""

    def __init__(self, step_seconds: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self.costs = Costs(step_seconds)
        self.trial = 0  # rounds left
        self.asked_seconds = 0.0  # in this round, without long catch-ups and stalls
        self._clock = clock
        self._tried = False
        self._idle_seconds = 0.0
        self._profit: float | None = None  # what having the drafter up to date gains for each token
        self._round_profit, self._tokens_seen = 0.0, 0
        # For each bucket, the log-odds of the best guess after each recent answer, less the trust then.
        # So when the drafter turns out better or worse than was thought, every outcome follows at once.
        self._trust = 0.0
        self._outcomes: list[deque[float]] = [deque(maxlen=_BUCKET_SIZE) for _ in (0, *_BUCKET_EDGES)]
        self._prior = [log_odds(chance) for chance in _PRIOR_OUTCOMES]
        self._prior_weights = [1.0] * len(self._outcomes)
        self._usual_reply = _PRIOR_REPLY

    def value(
        self, chance: float, reach: float, row_prices: tuple[float, float], speed: float, cached: int
    ) -> float:
        """The expected gain from asking, less its price.

        chance: of the best free guess. reach: that the draft so far is accepted.
        row_prices: of the next row of the target's pass, and of the one after it.
        """
        # A token that the drafter skips must still be read later, so asking costs only the difference.
        price = speed * max(self.costs.seconds(1, cached) - reach * self._per_token(cached), 0)
        next_price = price / 2 if price < _COSTLY_STEP else price

        def worth(chance: float) -> float:
            now = reach * chance - row_prices[0]
            later = max(0.0, reach * chance * _NEXT_CHANCE - row_prices[1] - next_price)
            return now + later if now > 0 else 0

        def total(outcomes: Iterable[float]) -> float:
            return sum(worth(sigmoid(odds + self._trust)) for odds in outcomes)

        outcomes, weight = self._outcomes[bucket := _bucket(chance)], self._prior_weights[bucket]
        after = (total(outcomes) + weight * total(self._prior)) / (len(outcomes) + weight * len(self._prior))
        return after - worth(chance) - price

    def should_catch_up(self, request: Decoding, unread: int, speed: float, value: float) -> bool:
        """Whether the rest of the reply will repay reading `unread` tokens. Starts a trial if one is due."""
        cached, done, usual = len(request.tokens), request.generated, self._usual_reply
        to_come = min(request.remaining, max(usual - done, done, usual / 2))  # a long reply tends to go on
        seconds = (unread - 1) * self._per_token(cached)
        trial_seconds = seconds + TRIAL_ROUNDS * self.costs.seconds(1, cached)
        untried = not self._tried and unread <= FIRST_TRIAL_TOKENS
        if not self.trial and (untried or self._idle_seconds * TRIAL_SHARE > trial_seconds):
            self.trial, self._tried, self._idle_seconds = TRIAL_ROUNDS, True, 0.0
        profit = (value if self._profit is None else self._profit) - speed * self._per_token(cached)
        return self.trial > 0 or profit * to_come > speed * seconds

    def ask(self, drafter: CostlyDrafter, request: Decoding, pending: list[int], unread: int) -> Guess | None:
        tokens, started = request.tokens, self._clock()
        guess = drafter.guess(tokens, pending, request.sampler)
        self.costs.observe(unread, len(tokens) + len(pending) - unread, self._clock() - started)
        self.asked_seconds += min(self._clock() - started, 2 * self.costs.seconds(1, len(tokens)))
        self._idle_seconds, self._tried = 0.0, True
        return guess

    def read(self, drafter: CostlyDrafter, tokens: list[int], unread: int) -> None:
        started = self._clock()
        drafter.read(tokens)
        self.costs.observe(unread, len(tokens) - unread, self._clock() - started)

    def note_answer(self, chance_before: float, chance_after: float) -> None:
        self._outcomes[bucket := _bucket(chance_before)].append(log_odds(chance_after) - self._trust)
        self._prior_weights[bucket] *= _PRIOR_KEPT

    def note_value(self, value: float) -> None:
        """What asking was expected to gain at one position of this round, whether or not it was asked."""
        self._round_profit += max(value, 0.0)

    def note_reply(self, tokens: int) -> None:
        self._usual_reply += (tokens - self._usual_reply) / _REPLY_MEMORY

    def end_round(self, tokens: int, seconds: float, trust: float) -> None:
        """`trust`: the log-odds by which the drafter has proved better than assumed."""
        self._tokens_seen += tokens
        share = min(tokens / min(self._tokens_seen, _PROFIT_MEMORY), 1.0)
        self._profit = (1 - share) * (self._profit or 0.0) + share * self._round_profit / tokens
        self._round_profit, self.asked_seconds, self._trust = 0.0, 0.0, trust
        self._idle_seconds += seconds
        self._prior_weights = [min(weight + _PRIOR_REGAINED, 1.0) for weight in self._prior_weights]
        self.trial = max(self.trial - 1, 0)

    def _per_token(self, cached: int) -> float:
        return self.costs.extra_row(_READ_ROWS, cached)


def _bucket(chance: float) -> int:
    return sum(chance > edge for edge in _BUCKET_EDGES)
