"""The budget of a draft model or head: whether its next guess, or reading a prompt, repays its time."""

import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence

from localspec.drafters.base import CostlyDrafter, Guess, Question
from localspec.planner.calibration import log_odds, sigmoid
from localspec.planner.costs import Costs, Timing
from localspec.planner.draft import Decoding

# A drafter that is never asked is never found to be good, so it gets trials whatever the estimates say.
TRIAL_ROUNDS = 3
TRIAL_SHARE = 0.005  # of decoding time goes to later trials, which bounds what a useless drafter costs
_LONG_SHOT = (
    0.25  # of the allowance: the most for a first trial that even the optimistic prior expects to lose
)
_REST_ROUNDS = 8  # for which a drafter that does not pay is left out of the search
# A guess adds less where the free drafters are already sure, so outcomes are bucketed by their best chance.
_BUCKET_BOUNDS = (0.3, 0.55, 0.8)
BUCKETS = len(_BUCKET_BOUNDS) + 1
BUCKET_SIZE = 24  # outcomes: few, to follow a change of subject
_PRIOR_OUTCOMES = (0.2, 0.45, 0.65, 0.8, 0.9, 0.96, 0.98, 0.99)  # optimistic, so that a new drafter is asked
# The prior's weight fades with each outcome in a bucket, and returns with each round so that none dies out.
_PRIOR_KEPT, _PRIOR_REGAINED = 0.85, 0.002
_QUANTILES = 6  # stand for a bucket's outcomes in each decision
_PROFIT_MEMORY = 128  # tokens: about a reply, since a catch-up must be repaid over one
_FREE_MEMORY = 64  # positions, for how often the free drafters' best chance is in each bucket
_PRIOR_REPLY, _REPLY_MEMORY = 200.0, 8  # tokens; replies. Their usual length says how long a catch-up pays.
_READ_ROWS = 8  # reading is batched, so a token costs an extra row past those that overlap with memory waits
# Reading half as much of a text loses this share of the profit, down to what the last few tokens give.
_HALVING_LOSS, _TAIL_PROFIT, LEAST_WINDOW = 0.25, 0.4, 32


class Budget:
    """What has been learned of the costly drafter, for every slot. Values are in tokens."""

    def __init__(self, step_seconds: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self.costs = Costs(step_seconds)
        self.trial = self.rest = 0  # rounds left
        self.asked_seconds = self.read_seconds = 0.0  # in this round, without stalls
        self.tried, self.idle_seconds = False, 0.0
        self.profit: float | None = None  # what having the drafter up to date gains for each token
        self.usual_reply = _PRIOR_REPLY
        # For each bucket, the log-odds of the best guess after each recent answer, less the trust then.
        # So when the drafter turns out better or worse than was thought, every outcome follows at once.
        self.trust = 0.0
        self.outcomes: list[deque[float]] = [deque(maxlen=BUCKET_SIZE) for _ in range(BUCKETS)]
        self.prior_weights = [1.0] * BUCKETS
        self._clock = clock
        self._round_profit, self._tokens_seen = 0.0, 0
        self._weighed = self._wanted = False  # in this round
        self._shares = [1 / BUCKETS] * BUCKETS
        self._free = [
            (low + high) / 2 for low, high in zip((0, *_BUCKET_BOUNDS), (*_BUCKET_BOUNDS, 1), strict=True)
        ]
        self._timings: list[Timing] = []  # not yet learned from
        self._quantiles: list[list[float]] = []  # of each bucket
        self._nexts: list[tuple[float, float, float]] = []  # each bucket's share, free chance and paid one

    def reflect(self) -> None:
        """Take in the timings and answers since the last call."""
        if self._quantiles and not (self._timings or self._weighed):
            return
        for timing in self._timings:
            self.costs.observe(*timing)
        self._timings.clear()
        self._quantiles = [self._summarise(bucket) for bucket in range(BUCKETS)]
        paid = (sum(each) / _QUANTILES for each in self._quantiles)
        self._nexts = list(zip(self._shares, self._free, paid, strict=True))

    def value(
        self,
        chance: float,
        reach: float,
        prices: tuple[float, float],
        speed: float,
        cached: int,
        sharing: int = 1,
    ) -> float:
        """The expected gain from asking, less its price.

        chance: of the best free guess. reach: that the draft so far is accepted.
        prices: of the next row of the target's pass, and of the one after it. sharing: requests in a step.
        """
        if not self._quantiles:
            self.reflect()
        step = speed * self.costs.seconds(sharing, cached) / sharing
        # A token that the drafter skips must still be read later, so asking costs the difference.
        catch_up, nexts, (first, second) = speed * self._per_token(cached), self._nexts, prices

        def worth(reach: float) -> float:
            """Of drafting a token. It opens the next position: to a free guess, a paid one, or neither."""
            if reach <= first:
                return 0.0
            fee, total = max(step - reach * catch_up, 0.0), reach - first - second
            for share, free, paid in nexts:
                total += share * max(reach * free, reach * paid - fee, second)
            return total

        after = sum([worth(reach * outcome) for outcome in self._quantiles[_bucket(chance)]]) / _QUANTILES
        return after - worth(reach * chance) - max(step - reach * catch_up, 0.0)

    def _summarise(self, bucket: int) -> list[float]:
        """The mean chance in each equal share of a bucket's outcomes and its prior."""
        weighted = [(sigmoid(odds + self.trust), 1.0) for odds in self.outcomes[bucket]]
        weighted += [(sigmoid(log_odds(p) + self.trust), self.prior_weights[bucket]) for p in _PRIOR_OUTCOMES]
        size = sum(weight for _, weight in weighted) / _QUANTILES
        means, at, room = [0.0] * _QUANTILES, 0, size
        for chance, weight in sorted(weighted):
            while weight > room and at < _QUANTILES - 1:
                means[at] += chance * room / size
                weight, at, room = weight - room, at + 1, size
            means[at] += chance * weight / size
            room -= weight
        return means

    def window(
        self, request: Decoding, unread: int, can_skip: bool, speed: float, value: float, allowance: float
    ) -> int:
        """How many of `unread` tokens to read for the rest of the reply, or 0. Starts a trial if one is due.

        value: of asking now. allowance: the seconds that may be lost.
        """
        done, usual, cached = request.generated, self.usual_reply, len(request.tokens)
        to_come = min(request.remaining, max(usual - done, done, usual / 2))  # a long reply tends to go on
        least = min(unread, LEAST_WINDOW) if can_skip else unread
        # What is left out is not attended to either.
        each, step = (
            self._per_token(cached - unread + least // 2),
            self.costs.seconds(1, cached - unread + least),
        )
        profit = value / (1 + abs(value)) if self.profit is None else self.profit  # for each token
        gain = (profit - speed * each) * to_come
        affordable = (allowance - step) / each + 1
        best = _HALVING_LOSS / math.log(2) * gain / (speed * each)  # where one more token just repays itself
        keep = int(min(max(min(best, affordable), least), unread))
        if (quality := 1 - _HALVING_LOSS * math.log2(unread / keep)) < _TAIL_PROFIT:
            keep, quality = least, _TAIL_PROFIT
        pays = gain * quality > speed * each * (keep - 1)
        trial_seconds = (least - 1) * each + TRIAL_ROUNDS * step
        first = not self.tried and (pays or trial_seconds < _LONG_SHOT * allowance)
        due = first or self.idle_seconds * TRIAL_SHARE > trial_seconds
        if due and not self.trial and least <= affordable:
            self.trial, self.tried, self.idle_seconds = TRIAL_ROUNDS, True, 0.0
        wanted = keep if pays and keep <= max(affordable, _READ_ROWS) else least if self.trial else 0
        self._weighed, self._wanted = True, self._wanted or pays or wanted > 0
        return wanted

    def ask(self, questions: Sequence[Question], unread: int) -> list[Guess | None]:
        """`unread` counts for all of them."""
        (drafter, tokens, pending, sampler), started = questions[0], self._clock()
        guesses = drafter.together(questions) if questions[1:] else [drafter.guess(tokens, pending, sampler)]
        seconds = self._timed(started, unread, len(tokens) + len(pending))
        step = min(seconds, 2 * self.costs.seconds(len(questions), len(tokens)))
        self.asked_seconds, self.read_seconds = self.asked_seconds + step, self.read_seconds + seconds - step
        self.idle_seconds, self.tried = 0.0, True
        return guesses

    def read(self, drafter: CostlyDrafter, tokens: list[int], unread: int) -> None:
        started = self._clock()
        drafter.read(tokens)
        self.read_seconds += self._timed(started, unread, len(tokens))

    def _timed(self, started: float, rows: int, length: int) -> float:
        seconds, cached = self._clock() - started, max(length - rows, 0)
        self._timings.append((rows, cached, seconds))
        if seconds > 2 * self.costs.seconds(rows, cached):  # a stall, or a wrong estimate: learn which
            self.reflect()
        return min(seconds, 2 * self.costs.seconds(rows, cached))

    def note_position(self, chance: float, value: float) -> None:
        """The best free chance at one position of this round, and what asking was expected to gain there."""
        self._round_profit += max(value, 0.0)
        bucket = _bucket(chance)
        self._shares = [
            share + ((b == bucket) - share) / _FREE_MEMORY for b, share in enumerate(self._shares)
        ]
        self._free[bucket] += (chance - self._free[bucket]) / _FREE_MEMORY

    def note_answer(self, chance_before: float, chance_after: float) -> None:
        self.outcomes[bucket := _bucket(chance_before)].append(log_odds(chance_after) - self.trust)
        self.prior_weights[bucket] *= _PRIOR_KEPT

    def note_reply(self, tokens: int) -> None:
        self.usual_reply += (tokens - self.usual_reply) / _REPLY_MEMORY

    def end_round(self, tokens: int, seconds: float, trust: Callable[[], float]) -> None:
        """`trust` gives the log-odds by which the drafter has proved better than assumed."""
        self.idle_seconds += seconds
        self.rest = max(self.rest - 1, 0)
        if not self._weighed:
            return
        if self.profit is not None and not self._tokens_seen:  # an earlier process learned it
            self._tokens_seen = _PROFIT_MEMORY // 2
        self._tokens_seen += tokens
        share = min(tokens / min(self._tokens_seen, _PROFIT_MEMORY), 1.0)
        self.profit = (1 - share) * (self.profit or 0.0) + share * self._round_profit / tokens
        self.rest = 0 if self._wanted else _REST_ROUNDS
        regained = _PRIOR_REGAINED * (1 + self.rest)
        self.prior_weights = [min(weight + regained, 1.0) for weight in self.prior_weights]
        self._round_profit, self.trust = 0.0, trust()
        self._weighed = self._wanted = False
        self.trial = max(self.trial - 1, 0)

    def _per_token(self, cached: int) -> float:
        return self.costs.extra_row(_READ_ROWS, cached)


def _bucket(chance: float) -> int:
    return bisect_left(_BUCKET_BOUNDS, chance)
