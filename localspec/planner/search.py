"""The best-first search that grows each round's drafts, by the objective in the package's docstring."""

import heapq
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from localspec.drafters.base import CostlyDrafter, Drafter, Guess
from localspec.engine.protocol import Part, Scored, States
from localspec.planner.budget import Budget
from localspec.planner.calibration import Calibration, Candidate
from localspec.planner.costs import Costs, Timing
from localspec.planner.draft import Decoding, Draft, Node

_GAIN_MEMORY = 0.96  # kept each round: the speed is that of the last 25 or so, which follows the text
# While drafting gains less than _CLEAR_GAIN, a plain round follows each _PLAIN_EVERY that drafted. Whether
# to draft at all then hangs on the cost of one row, which only a plain round measures.
_PLAIN_EVERY, _CLEAR_GAIN = 8, 1.25
_RUNNERS_UP = 2  # from each drafter: a later guess is seldom likely enough to pay for a row
# The estimates can be optimistic, so each token's worth of time that drafting really loses raises all prices.
# That fades each round and has a cap, so that drafting can resume.
_CAUTION_PER_TOKEN, _CAUTION_FADE, _MOST_CAUTION = 0.1, 0.0005, 2.5
_TIMED_FIRST, _TIMED_EVERY = 16, 4  # of a run of plain rounds: learning from each would slow a small model
_UNEXPANDED = -1  # in place of a candidate's rank: the node has no candidates yet


@dataclass
class Limits:
    """The bounds of the search, from the settings and the target."""

    max_draft: int = 16  # tokens for one request in one round
    adaptive: bool = True  # False: draft all that the limits allow
    max_depth: int | None = None
    max_length: int | None = None  # no drafting past this many tokens
    tree: frozenset[tuple[int, ...]] | None = None  # the only paths of ranks that may be drafted
    branches: int = 0  # side branches in one pass
    rows: int = 2**31  # of logits, in one pass
    context_length: int = 2**31
    busy: int | None = None  # no drafting with this many requests running


class Planner:
    """The drafting policy of one target. What it learns serves every slot.

    teams: each slot's drafters, of which at most one is costly. pass_seconds: the prior of a one-row pass.
    """

    def __init__(
        self,
        teams: Sequence[Sequence[Drafter]],
        pass_seconds: float,
        limits: Limits,
        *,
        timings: Sequence[Timing] = (),
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.teams, self.limits, self._clock = teams, limits, clock
        self.costs = Costs(pass_seconds, timings)
        self._free = [[d for d in team if not isinstance(d, CostlyDrafter)] for team in teams]
        self._costly = [d for team in teams for d in team if isinstance(d, CostlyDrafter)]
        self._budget = Budget(self._costly[0].step_seconds, clock) if self._costly else None
        self._calibration = Calibration()
        self._plain_seconds = self._spent_seconds = pass_seconds  # for recent tokens: plainly, and as it went
        self._rounds_since_plain = self._plain_rounds = 0
        self._caution = 1.0
        self._has_drafted = False  # the very first guess is always scored, to time a second row
        self._round = _Round()

    def begin(self, slot: int, request: Decoding) -> None:
        limits = self.limits
        if limits.tree:
            request.sampler.runners_up = max(ranks[-1] for ranks in limits.tree)
        elif limits.branches and limits.adaptive:
            request.sampler.runners_up = _RUNNERS_UP
        for drafter in self.teams[slot]:
            drafter.introduce(request.conversation)
            drafter.begin(request.tokens)

    def read(self, slot: int, request: Decoding, done: int, states: States | None) -> None:
        """The target has read the prompt up to `done`. At its end a costly drafter may read it too."""
        if not self._round.requests:
            self._round.cached = max(done - self._round.reading, 0)
        if states is not None and len(states):
            for drafter in self.teams[slot]:
                drafter.absorb(done - len(states), states)
        if done < len(request.tokens) or self._depth(request) <= 1 or self._round.resting:
            return
        if (budget := self._budget) and (unread := self._costly[slot].unread(request.tokens, [])):
            speed = self._speed(max(self._round.requests, 1), done)
            value = budget.value(0.0, 1.0, self._prices(1, done, speed), speed, done)
            if not self.limits.adaptive or budget.should_catch_up(request, unread, speed, value):
                budget.read(self._costly[slot], request.tokens, unread)

    def draft(
        self,
        requests: Mapping[int, Decoding],
        drafts: Mapping[int, Draft],
        reading: Sequence[Part],
        load: int,
    ) -> None:
        """Fill in each slot's draft. `reading` shares the pass; `load` counts all running requests."""
        limits = self.limits
        now = self._round = _Round(self._clock(), len(requests), bool(limits.busy and load >= limits.busy))
        now.reading = sum(len(part.tokens) for part in reading)
        now.cached = sum(len(request.tokens) - 1 for request in requests.values()) // max(len(requests), 1)
        overdue = limits.adaptive and self._rounds_since_plain >= _PLAIN_EVERY and self._gain() < _CLEAR_GAIN
        if requests and not now.resting and not overdue:
            self._grow(requests, drafts, limits.rows - len(requests) - sum(part.rows for part in reading))

    def _grow(self, requests: Mapping[int, Decoding], drafts: Mapping[int, Draft], spare_rows: int) -> None:
        """Best first. A node is as promising as its own chance until its drafters have been asked."""
        limits, now, order = self.limits, self._round, count()
        speed, branches = self._speed(now.requests, now.cached), limits.branches
        prices = self._prices(now.rows, now.cached, speed)
        heap = [(-1.0, next(order), slot, draft.nodes[0], _UNEXPANDED) for slot, draft in drafts.items()]
        while heap and now.drafted < spare_rows:
            priority, _, slot, node, rank = heapq.heappop(heap)
            request, draft, at_root = requests[slot], drafts[slot], rank == _UNEXPANDED and not node.index
            if limits.adaptive and -priority <= prices[0] and self._has_drafted and not at_root:
                break
            if not self._has_room(request, draft, node):
                continue
            if rank == _UNEXPANDED:
                node.candidates = self._expand(slot, request, node, prices, speed)
                for rank, candidate in enumerate(node.candidates):
                    if self._may_draft(request, node, rank):
                        heapq.heappush(heap, (-node.reach * candidate.chance, next(order), slot, node, rank))
            elif branches or not node.children:
                branches -= bool(node.children)
                child = draft.add(node, rank)
                heapq.heappush(heap, (-child.reach, next(order), slot, child, _UNEXPANDED))
                now.drafted += 1
                self._has_drafted = True
                prices = self._prices(now.rows, now.cached, speed)

    def _expand(
        self, slot: int, request: Decoding, node: Node, prices: tuple[float, float], speed: float
    ) -> list[Candidate]:
        """The legal candidates after `node`, likeliest first. The costly drafter guesses only if it pays."""
        tokens, pending, budget = request.tokens, node.path, self._budget
        free = ((d.name, d.guess(tokens, pending, request.sampler)) for d in self._free[slot])
        guesses = {name: legal for name, guess in free if (legal := _legal(guess, request, pending))}
        candidates = self._calibration.candidates(guesses)
        if not budget or (unread := (costly := self._costly[slot]).unread(tokens, pending)) is None:
            return candidates
        chance = candidates[0].chance if candidates else 0.0
        value = budget.value(chance, node.reach, prices, speed, len(tokens))
        budget.note_value(value)
        if self.limits.adaptive:
            keeps_up = budget.should_catch_up(request, unread, speed, value)
            if not keeps_up or (value <= 0 and not (budget.trial and not pending)):
                return candidates
        if guess := _legal(budget.ask(costly, request, pending, unread), request, pending):
            candidates = self._calibration.candidates({**guesses, costly.name: guess}, costly=costly.name)
            budget.note_answer(chance, candidates[0].chance)
        return candidates

    def _has_room(self, request: Decoding, draft: Draft, node: Node) -> bool:
        """For a child of this node. Side branches take cells of the cache too."""
        limits = self.limits
        most = min(limits.max_draft, limits.context_length - len(request.tokens))
        in_tree = not limits.tree or any(ranks[:-1] == node.ranks for ranks in limits.tree)
        return len(draft.nodes) <= most and len(node.path) < self._depth(request) and in_tree

    def _may_draft(self, request: Decoding, node: Node, rank: int) -> bool:
        limits, token = self.limits, node.candidates[rank].token
        if (*node.ranks, rank) not in limits.tree if limits.tree else rank and not limits.adaptive:
            return False
        # The row before a reply's last token already yields it.
        return not request.would_end([*node.path, token])

    def _depth(self, request: Decoding) -> int:
        """A pass also yields the token after its draft, so the draft stops one short of every limit."""
        limits = self.limits
        depth = min(limits.max_depth or limits.max_draft, request.remaining - 1)
        return depth if limits.max_length is None else min(depth, limits.max_length - len(request.tokens) - 1)

    def learn(
        self, slot: int, request: Decoding, known: int, draft: Draft, visited: list[Node], scored: Scored
    ) -> None:
        """The request had `known` tokens before this round, and each visited node has added one."""
        self._round.emitted += len(visited)
        for node, token in zip(visited, request.tokens[known:], strict=True):
            self._calibration.learn(node.candidates, token)
        contexts = draft.contexts(request.tokens[known - 2])
        for drafter in self.teams[slot]:
            drafter.observe(contexts, scored.logits)
            if scored.states is not None:
                drafter.absorb(known - 1, scored.states[[node.index for node in visited]])

    def end_round(self, pass_seconds: float) -> None:
        """Learn the cost of the pass, and check the estimates against what the round really gained."""
        now, budget = self._round, self._budget
        self._plain_rounds = self._plain_rounds + 1 if now.rows == 1 else 0
        if self._plain_rounds < _TIMED_FIRST or not self._plain_rounds % _TIMED_EVERY:
            self.costs.observe(now.rows, now.cached, pass_seconds)
        if now.reading or now.resting or not now.emitted:
            return
        self._rounds_since_plain = self._rounds_since_plain + 1 if now.drafted else 0
        elapsed = self._clock() - now.started
        plain_pass = self.costs.seconds(now.requests, now.cached)
        plain = now.emitted * plain_pass / now.requests
        spent = self.costs.seconds(now.rows, now.cached) + (budget.asked_seconds if budget else 0)
        caution = self._caution + _CAUTION_PER_TOKEN * (spent - plain) / plain_pass - _CAUTION_FADE
        self._caution = min(max(caution, 1.0), _MOST_CAUTION)
        self._plain_seconds = _GAIN_MEMORY * self._plain_seconds + plain
        self._spent_seconds = _GAIN_MEMORY * self._spent_seconds + elapsed
        if budget:
            budget.end_round(now.emitted, elapsed, self._calibration.trust(self._costly[0].name))

    def finish(self, slot: int, request: Decoding, cut_short: bool) -> None:
        """The reply has ended. One that a limit `cut_short` says nothing of how long replies are."""
        if self._budget and not cut_short:
            self._budget.note_reply(request.generated)
        for drafter in self.teams[slot]:
            drafter.finish(request.tokens)

    def _gain(self) -> float:
        """The recent speed over that of plain decoding."""
        return self._plain_seconds / self._spent_seconds

    def _speed(self, requests: int, cached: int) -> float:
        return max(self._gain(), self._caution) * requests / self.costs.seconds(requests, cached)

    def _prices(self, rows: int, cached: int, speed: float) -> tuple[float, float]:
        """In tokens: of the next row of the pass, and of the one after it."""
        return speed * self.costs.extra_row(rows, cached), speed * self.costs.extra_row(rows + 1, cached)


def _legal(guess: Guess | None, request: Decoding, pending: list[int]) -> Guess | None:
    """The guess without the tokens that the request's grammar forbids."""
    if not guess or not request.sampler.constrained:
        return guess
    pairs = (guess.token, guess.confidence), *guess.others
    legal = [pair for pair in pairs if request.sampler.allows(pending, pair[0])]
    return Guess(*legal[0], tuple(legal[1:])) if legal else None


@dataclass
class _Round:
    """The counts of the round under way."""

    started: float = 0.0
    requests: int = 0  # that are decoding
    resting: bool = False  # under load
    cached: int = 0  # their mean length
    reading: int = 0  # tokens of prompts
    drafted: int = 0
    emitted: int = 0

    @property
    def rows(self) -> int:
        return self.requests + self.reading + self.drafted
