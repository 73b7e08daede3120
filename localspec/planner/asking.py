"""Asking the drafters: the candidates after a node, from the free ones and, where it pays, the costly one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from localspec.drafters.base import CostlyDrafter, Drafter, Guess, Question
from localspec.engine import Alongside
from localspec.engine.protocol import Logits
from localspec.planner.budget import Budget
from localspec.planner.calibration import Calibration, Candidate
from localspec.planner.draft import Decoding, Node
from localspec.planner.round import Limits, Round

_MEMORY = 32  # positions, in a running mean


class _Heard(NamedTuple):
    """What the free drafters say at a node."""

    guesses: dict[str, Guess]
    candidates: list[Candidate]
    chance: float  # of the best


class Asking:
    """The drafters of every slot, and how far they are trusted."""

    def __init__(
        self, teams: Sequence[Sequence[Drafter]], limits: Limits, clock: Callable[[], float]
    ) -> None:
        self.free = [[d for d in team if not isinstance(d, CostlyDrafter)] for team in teams]
        self.costly = [d for team in teams for d in team if isinstance(d, CostlyDrafter)]
        self.budget = Budget(self.costly[0].step_seconds, clock) if self.costly else None
        self.calibration = Calibration()
        self.node_seconds = 0.0  # that the free drafters usually take at a node
        self._limits, self._clock = limits, clock
        self._unobserved: list[tuple[int, Sequence[tuple[int, ...]], Logits]] = []
        self._last_chance = 0.0
        self._regret = 0.0  # tokens, for each time that the last position's chance misleads about this one's

    def observe(self, slot: int, contexts: Sequence[tuple[int, ...]], logits: Logits) -> None:
        """Show the drafters a pass's rows. If a costly step may come next, the free ones look during it."""
        if self.budget and not self.budget.rest:
            self.costly[slot].observe(contexts, logits)
            self._unobserved.append((slot, contexts, logits.copy()))
        else:
            self._unobserved.append((slot, contexts, logits))
            self.catch_up()

    def catch_up(self) -> None:
        while self._unobserved:
            slot, contexts, logits = self._unobserved.pop(0)
            for drafter in self.free[slot]:
                drafter.observe(contexts, logits)

    def candidates(self, now: Round, slot: int, node: Node) -> list[Candidate]:
        """The legal ones after `node`, likeliest first."""
        request, budget, key = now.requests[slot], self.budget, (slot, *node.path)
        if not budget or budget.rest or not (unread := self.costly[slot].unread(request.tokens, node.path)):
            return self._hear(request, slot, node).candidates

        def hear(unread: int, expected: bool) -> tuple[_Heard, int]:
            heard = self._hear(request, slot, node)
            return heard, self._weigh(budget, now, slot, node, heard.chance, unread, expected)

        # The free drafters seldom change whether a step pays. They can then be heard during it.
        expected = key not in now.answers and self._seems_to_pay(budget, now, node, unread)
        if expected and self._regret < now.speed * self.node_seconds * (1 - 1 / self._limits.threads):
            with Alongside(lambda: hear(1, True)) as meanwhile:
                self._ask(budget, now, slot, node, unread)
            heard, _ = meanwhile.result
        else:
            heard, unread = hear(1 if key in now.answers else unread, expected)
            if key not in now.answers:
                if not unread:
                    return heard.candidates
                self._ask(budget, now, slot, node, unread)
        candidates, name = heard.candidates, self.costly[slot].name
        if guess := _legal(now.answers[key], request, node.path):
            candidates = self.calibration.candidates({**heard.guesses, name: guess}, costly=name)
        budget.note_answer(heard.chance, candidates[0].chance if candidates else 0.0)
        return candidates

    def _hear(self, request: Decoding, slot: int, node: Node) -> _Heard:
        started = self._clock()
        self.catch_up()
        free = ((d.name, d.guess(request.tokens, node.path, request.sampler)) for d in self.free[slot])
        guesses = {name: legal for name, guess in free if (legal := _legal(guess, request, node.path))}
        candidates = self.calibration.candidates(guesses)
        seconds = min(self._clock() - started, 3 * self.node_seconds or 1e-4)  # a stall says little
        self.node_seconds += (seconds - self.node_seconds) / (_MEMORY if self.node_seconds else 1)
        return _Heard(guesses, candidates, candidates[0].chance if candidates else 0.0)

    def _value(self, budget: Budget, now: Round, node: Node, chance: float) -> float:
        sharing = len(now.requests) if self.costly[0].shares_steps else 1
        return budget.value(chance, node.reach, now.prices, now.speed, now.cached, sharing)

    def _seems_to_pay(self, budget: Budget, now: Round, node: Node, unread: int) -> bool:
        """If the drafter is nearly up to date, and the free ones are as sure here as at the last position."""
        may = self._limits.adaptive and self._limits.threads > 1 and unread <= 2 and self.allowance(now) > 0
        return may and self._value(budget, now, node, self._last_chance) > 0

    def _weigh(
        self, budget: Budget, now: Round, slot: int, node: Node, chance: float, unread: int, expected: bool
    ) -> int:
        """The tokens that the costly drafter should read to guess here. 0: that does not pay."""
        if not self._limits.adaptive:
            return unread
        value, self._last_chance = self._value(budget, now, node, chance), chance
        budget.note_position(chance, value)
        unread = self.to_read(now, slot, now.requests[slot], node.path, unread, value)
        if expected:
            self._regret += ((max(-value, 0.0) if unread else abs(value)) - self._regret) / _MEMORY
        return unread if value > 0 or (budget.trial and not node.path) else 0

    def to_read(
        self, now: Round, slot: int, request: Decoding, pending: list[int], unread: int, value: float
    ) -> int:
        """The tokens that the costly drafter must read once it skips what does not pay. 0: it rests."""
        if not (self.budget and self._limits.adaptive):
            return unread
        costly = self.costly[slot]
        can_skip = costly.can_skip and not pending
        keep = self.budget.window(request, unread, can_skip, now.speed, value, self.allowance(now))
        if not 0 < keep < unread:
            return keep
        costly.skip(request.tokens, keep)
        return costly.unread(request.tokens, pending) or 0

    def allowance(self, now: Round) -> float:
        """The seconds that the round may still risk."""
        budget = self.budget
        return now.allowance - (budget.asked_seconds + budget.read_seconds if budget else 0.0)

    def _ask(self, budget: Budget, now: Round, slot: int, node: Node, unread: int) -> None:
        """One step. In it the other requests' drafters go one token further along their own guesses."""
        asked = {slot: (node.path, node.reach)}
        for other, request in now.requests.items() if self.costly[slot].shares_steps else ():
            path, belief = now.chains.get(other, ([], 1.0))
            if other != slot and belief > now.prices[0] and len(path) < self._limits.depth(request):
                rows = self.costly[other].unread(request.tokens, path)
                if rows and rows <= self._limits.max_draft:
                    asked[other], unread = (path, belief), unread + rows
        questions = [
            Question(self.costly[each], now.requests[each].tokens, path, now.requests[each].sampler)
            for each, (path, _) in asked.items()
        ]
        started = self._clock()
        for (each, (path, belief)), guess in zip(asked.items(), budget.ask(questions, unread), strict=True):
            now.answers[(each, *path)] = guess
            now.chains[each] = ([*path, guess.token], belief * guess.confidence) if guess else (path, 0.0)
        now.planning -= self._clock() - started


def _legal(guess: Guess | None, request: Decoding, pending: list[int]) -> Guess | None:
    """The guess without the tokens that the request's grammar forbids."""
    if not guess or not request.sampler.constrained:
        return guess
    pairs = (guess.token, guess.confidence), *guess.others
    legal = [pair for pair in pairs if request.sampler.allows(pending, pair[0])]
    return Guess(*legal[0], tuple(legal[1:])) if legal else None
