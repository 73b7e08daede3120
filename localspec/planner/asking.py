"""Asks one slot's drafters about a position, and the costly one only when that is expected to pay."""

from collections.abc import Sequence

from localspec.decode.request import Request
from localspec.drafters.base import CostlyDrafter, Drafter, Guess
from localspec.planner.budget import Budget
from localspec.planner.calibration import Calibration, Candidate
from localspec.planner.draft import Node

_USUAL_REPLY = 200.0  # tokens, until replies have been seen


class Asker:
    """What it learns serves every slot. `teams` has each slot's drafters; at most one of a team is costly."""

    def __init__(self, teams: Sequence[Sequence[Drafter]], budget: Budget | None, adaptive: bool) -> None:
        self.calibration, self.budget = Calibration(), budget
        self._free = [[d for d in team if not isinstance(d, CostlyDrafter)] for team in teams]
        self.costly = [d for team in teams for d in team if isinstance(d, CostlyDrafter)]
        self._adaptive = adaptive
        self._usual_reply = _USUAL_REPLY

    def candidates(
        self, slot: int, request: Request, node: Node, prices: tuple[float, float], speed: float
    ) -> list[Candidate]:
        """For the token after `node`, likeliest first. None of them breaks the request's grammar."""
        tokens, pending, sampler, budget = request.tokens, node.path, request.sampler, self.budget
        asked = ((drafter.name, drafter.guess(tokens, pending, sampler)) for drafter in self._free[slot])
        guesses = {name: legal for name, guess in asked if (legal := _legal(guess, request, pending))}
        candidates = self.calibration.candidates(guesses)
        if not budget or (unread := (costly := self.costly[slot]).unread(tokens, pending)) is None:
            return candidates
        chance = candidates[0].chance if candidates else 0.0
        value = budget.value(chance, node.reach, prices, speed, len(tokens))
        budget.note_value(value)
        if not self._keeps_up(budget, request, unread, speed, value):
            return candidates
        if self._adaptive and value <= 0 and not (budget.trial and not pending):
            return candidates
        if guess := _legal(budget.ask(costly, tokens, pending, sampler, unread), request, pending):
            candidates = self.calibration.candidates({**guesses, costly.name: guess}, costly=costly.name)
            budget.note_answer(chance, candidates[0].chance)
        return candidates

    def offer_prompt(self, slot: int, request: Request, prices: tuple[float, float], speed: float) -> None:
        """Have the costly drafter read the prompt, if that will pay."""
        tokens, budget = request.tokens, self.budget
        if budget and (unread := self.costly[slot].unread(tokens, [])):
            value = budget.value(0.0, 1.0, prices, speed, len(tokens))
            if self._keeps_up(budget, request, unread, speed, value):
                budget.read(self.costly[slot], tokens, unread)

    def note_reply(self, tokens: int) -> None:
        self._usual_reply += (tokens - self._usual_reply) / 8

    def _keeps_up(self, budget: Budget, request: Request, unread: int, speed: float, value: float) -> bool:
        done = request.stats.completion_tokens
        to_come = min(request.remaining, max(self._usual_reply - done, done, self._usual_reply / 2))
        return not self._adaptive or budget.should_catch_up(
            unread, len(request.tokens), to_come, speed, value
        )


def _legal(guess: Guess | None, request: Request, pending: list[int]) -> Guess | None:
    sampler = request.sampler
    if not guess or not sampler.constrained:
        return guess
    legal = [
        pair for pair in ((guess.token, guess.confidence), *guess.others) if sampler.allows(pending, pair[0])
    ]
    return Guess(*legal[0], tuple(legal[1:])) if legal else None
