"""Builds each round's draft for the most tokens per second.

At the current speed every second is worth some tokens. A row joins the pass if the chance of its token being
reached and accepted is worth more than the row's time, and a costly drafter is asked if its answer is
expected to gain more than its own time. When nothing pays, the draft is empty, which is plain decoding.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from localspec.decode.budget import Budget
from localspec.decode.calibration import Calibration, Candidate
from localspec.decode.costs import Costs, Timing
from localspec.decode.request import Request
from localspec.drafters.base import CostlyDrafter, Drafter
from localspec.engine.protocol import Logits

_SPEED_MEMORY = 0.99  # for each round
_PLAIN_EVERY = 8  # rounds, while drafting gains less than _CLEAR_GAIN: the cost of one row must stay known
_CLEAR_GAIN = 1.25
_USUAL_REPLY = 200.0  # tokens, until replies have been seen


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    drafters: list[str] = field(default_factory=list)  # who guessed each token
    # For each position, perhaps one past the last token: a guess that was left out is still a lesson.
    candidates: list[list[Candidate]] = field(default_factory=list)


class Planner:
    """pass_seconds: a first estimate of a one-row pass. Unless `adaptive`, drafts are `max_draft` long."""

    def __init__(
        self,
        drafters: Sequence[Drafter],
        pass_seconds: float,
        max_draft: int,
        *,
        adaptive: bool = True,
        max_length: int | None = None,
        timings: Sequence[Timing] = (),
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.drafters, self.max_draft, self.adaptive = list(drafters), max_draft, adaptive
        self.costs = Costs(pass_seconds, timings)
        self._max_length, self._clock = max_length, clock
        self._free = [drafter for drafter in drafters if not isinstance(drafter, CostlyDrafter)]
        self._budget = next((Budget(d, clock) for d in drafters if isinstance(d, CostlyDrafter)), None)
        self._calibration = Calibration()
        self._recent_tokens, self._recent_seconds = 1.0, pass_seconds
        self._usual_reply = _USUAL_REPLY
        self._round_started = 0.0
        self._rounds_since_plain = 0
        self._has_drafted = False  # the very first guess is always scored, to time a second row

    def begin(self, request: Request, cached: int, prefill_seconds: float) -> None:
        """The target has read the prompt. A costly drafter reads it too, if that will pay."""
        tokens = request.tokens
        self.costs.observe(len(tokens) - cached, cached, prefill_seconds)
        for drafter in self.drafters:
            drafter.begin(tokens)
        if self._budget and self._room(request) > 1 and (unread := self._budget.drafter.unread(tokens, [])):
            value = self._budget.value(0.0, 1.0, self._row_prices(0, len(tokens)), self._speed(), len(tokens))
            if self._keeps_up(self._budget, request, unread, value):
                self._budget.read(tokens, unread)

    def draft(self, request: Request) -> Draft:
        self._round_started = self._clock()
        draft, reach = Draft(), 1.0
        if self.adaptive and self._rounds_since_plain >= _PLAIN_EVERY and not self._gains_clearly(request):
            return draft
        for depth in range(self._room(request)):
            prices = self._row_prices(depth, len(request.tokens) - 1)
            if self.adaptive and depth and reach <= prices[0]:
                break
            candidates = self._candidates(request, draft.tokens, reach, prices)
            draft.candidates.append(candidates)
            if not candidates or request.vocabulary.is_end(candidates[0].token):
                break  # the row before an end token already yields it
            reach *= candidates[0].chance
            if self.adaptive and reach <= prices[0] and self._has_drafted:
                break
            self._has_drafted = True
            draft.tokens.append(candidates[0].token)
            draft.drafters.append(candidates[0].drafter)
        return draft

    def learn(
        self,
        request: Request,
        draft: Draft,
        emitted: list[int],
        scored: list[int],
        logits: Logits,
        seconds: float,
    ) -> None:
        """The target took `seconds` over `scored`, and the round emitted these tokens."""
        self.costs.observe(len(scored), len(request.tokens) - len(emitted) - 1, seconds)
        self._rounds_since_plain = self._rounds_since_plain + 1 if draft.tokens else 0
        for candidates, token in zip(draft.candidates, emitted, strict=False):
            self._calibration.learn(candidates, token)
        for drafter in self.drafters:
            drafter.observe(scored, logits)
        elapsed = self._clock() - self._round_started
        self._recent_tokens = _SPEED_MEMORY * self._recent_tokens + len(emitted)
        self._recent_seconds = _SPEED_MEMORY * self._recent_seconds + elapsed
        if self._budget:
            self._budget.end_round(len(emitted), elapsed, self._calibration.trust(self._budget.drafter.name))

    def finish(self, request: Request) -> None:
        if request.finish_reason == "stop":
            self._usual_reply += (request.stats.completion_tokens - self._usual_reply) / 8
        for drafter in self.drafters:
            drafter.finish(request.tokens)

    def _candidates(
        self, request: Request, pending: list[int], reach: float, prices: tuple[float, float]
    ) -> list[Candidate]:
        tokens, budget = request.tokens, self._budget
        asked = ((drafter.name, drafter.guess(tokens, pending, request.sampler)) for drafter in self._free)
        guesses = {name: guess for name, guess in asked if guess}
        candidates = self._calibration.candidates(guesses)
        if not budget or (unread := budget.drafter.unread(tokens, pending)) is None:
            return candidates
        chance = candidates[0].chance if candidates else 0.0
        value = budget.value(chance, reach, prices, self._speed(), len(tokens))
        budget.note_value(value)
        if not self._keeps_up(budget, request, unread, value):
            return candidates
        if self.adaptive and value <= 0 and not (budget.trial and not pending):
            return candidates
        if guess := budget.ask(tokens, pending, request.sampler, unread):
            name = budget.drafter.name
            candidates = self._calibration.candidates({**guesses, name: guess}, costly=name)
            budget.note_answer(chance, candidates[0].chance)
        return candidates

    def _keeps_up(self, budget: Budget, request: Request, unread: int, value: float) -> bool:
        done = request.stats.completion_tokens
        to_come = min(request.remaining, max(self._usual_reply - done, done, self._usual_reply / 2))
        return not self.adaptive or budget.should_catch_up(
            unread, len(request.tokens), to_come, self._speed(), value
        )

    def _room(self, request: Request) -> int:
        """A pass also yields the token after its draft, so the draft stops one short of every limit."""
        room = min(self.max_draft, request.remaining - 1)
        return room if self._max_length is None else min(room, self._max_length - len(request.tokens) - 1)

    def _gains_clearly(self, request: Request) -> bool:
        return self._speed() * self.costs.seconds(1, len(request.tokens)) > _CLEAR_GAIN

    def _speed(self) -> float:
        return self._recent_tokens / self._recent_seconds

    def _row_prices(self, drafted: int, cached: int) -> tuple[float, float]:
        speed = max(self._speed(), 1 / self.costs.seconds(1, cached))
        return speed * self.costs.extra_row(drafted + 1, cached), speed * self.costs.extra_row(
            drafted + 2, cached
        )
