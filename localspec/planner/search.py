"""Builds each round's drafts for the most tokens per second.

At the current speed every second is worth some tokens. The likeliest guess of any request, on any branch,
joins the pass for as long as the chance of its being reached and accepted is worth more than a row's time.
When nothing pays, the drafts are empty, which is plain decoding.
"""

import heapq
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from localspec.decode.request import Request
from localspec.drafters.base import CostlyDrafter, Drafter
from localspec.engine.protocol import Part, Scored, States
from localspec.planner.asking import Asker
from localspec.planner.budget import Budget
from localspec.planner.costs import Costs, Timing
from localspec.planner.draft import Draft, Node

_GAIN_MEMORY = 0.96  # for each round
_PLAIN_EVERY = 8  # rounds, while drafting gains less than _CLEAR_GAIN: the cost of one row must stay known
_CLEAR_GAIN = 1.25
_RUNNERS_UP = 2
# The estimates can be too hopeful. Each token's worth of time that drafting really loses raises all prices.
_CAUTION_PER_TOKEN, _CAUTION_FADE, _MOST_CAUTION = 0.1, 0.0005, 2.5
_TIMED_EVERY = 4  # of a run of plain rounds: learning from each would slow a small model
_ASK = -1  # in place of a candidate's rank: the node's drafters have yet to be asked


@dataclass
class Limits:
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
    """teams: each slot's drafters. pass_seconds: a first estimate of a one-row pass."""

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
        budget = next((Budget(d.step_seconds, clock) for d in teams[0] if isinstance(d, CostlyDrafter)), None)
        self._asker = Asker(teams, budget, limits.adaptive)
        self._plain_seconds = self._spent_seconds = pass_seconds  # for recent tokens: plainly, and as it went
        self._rounds_since_plain = self._plain_rounds = 0
        self._caution = 1.0
        self._has_drafted = False  # the very first guess is always scored, to time a second row
        self._round = _Round()

    def begin(self, slot: int, request: Request) -> None:
        limits = self.limits
        if limits.tree:
            request.sampler.runners_up = max(ranks[-1] for ranks in limits.tree)
        elif limits.branches and limits.adaptive:
            request.sampler.runners_up = _RUNNERS_UP
        for drafter in self.teams[slot]:
            drafter.begin(request.tokens)

    def read(self, slot: int, request: Request, done: int, states: States | None) -> None:
        """The target has read the prompt up to `done`. At its end a costly drafter may read it too."""
        if not self._round.requests:
            self._round.cached = max(done - self._round.reading, 0)
        if states is not None and len(states):
            for drafter in self.teams[slot]:
                drafter.absorb(done - len(states), states)
        if done == len(request.tokens) and self._depth(request) > 1 and not self._round.resting:
            speed = self._speed(max(self._round.requests, 1), done)
            self._asker.offer_prompt(slot, request, self._prices(1, done, speed), speed)

    def draft(
        self, requests: Mapping[int, Request], drafts: Mapping[int, Draft], reading: Sequence[Part], load: int
    ) -> None:
        """Fill in each slot's draft. `reading` shares the pass; `load` counts all running requests."""
        limits = self.limits
        now = self._round = _Round(
            self._clock(), len(requests), resting=bool(limits.busy and load >= limits.busy)
        )
        now.reading = sum(len(part.tokens) for part in reading)
        now.cached = sum(len(request.tokens) - 1 for request in requests.values()) // max(len(requests), 1)
        overdue = limits.adaptive and self._rounds_since_plain >= _PLAIN_EVERY and self._gain() < _CLEAR_GAIN
        if requests and not now.resting and not overdue:
            self._grow(requests, drafts, limits.rows - len(requests) - sum(part.rows for part in reading))

    def _grow(self, requests: Mapping[int, Request], drafts: Mapping[int, Draft], spare_rows: int) -> None:
        """Best first. A node is as promising as its own chance until its drafters have been asked."""
        limits, now, order = self.limits, self._round, count()
        speed, branches = self._speed(now.requests, now.cached), limits.branches
        prices = self._prices(now.rows, now.cached, speed)
        heap = [(-1.0, next(order), slot, draft.nodes[0], _ASK) for slot, draft in drafts.items()]
        while heap and now.drafted < spare_rows:
            priority, _, slot, node, rank = heapq.heappop(heap)
            request, draft, at_root = requests[slot], drafts[slot], rank == _ASK and not node.index
            if limits.adaptive and -priority <= prices[0] and self._has_drafted and not at_root:
                break
            if not self._has_room(request, draft, node):
                continue
            if rank == _ASK:
                node.candidates = self._asker.candidates(slot, request, node, prices, speed)
                for rank, candidate in enumerate(node.candidates):
                    if self._may_draft(request, node, rank):
                        heapq.heappush(heap, (-node.reach * candidate.chance, next(order), slot, node, rank))
            elif branches or not node.children:
                branches -= bool(node.children)
                child = draft.add(node, rank)
                heapq.heappush(heap, (-child.reach, next(order), slot, child, _ASK))
                now.drafted += 1
                self._has_drafted = True
                prices = self._prices(now.rows, now.cached, speed)

    def _has_room(self, request: Request, draft: Draft, node: Node) -> bool:
        """For a child of this node. Side branches take cells of the cache too."""
        limits = self.limits
        most = min(limits.max_draft, limits.context_length - len(request.tokens))
        in_tree = not limits.tree or any(ranks[:-1] == node.ranks for ranks in limits.tree)
        return len(draft.nodes) <= most and len(node.path) < self._depth(request) and in_tree

    def _may_draft(self, request: Request, node: Node, rank: int) -> bool:
        limits, token = self.limits, node.candidates[rank].token
        if (*node.ranks, rank) not in limits.tree if limits.tree else rank and not limits.adaptive:
            return False
        # The row before a reply's last token already yields it.
        return not request.vocabulary.is_end(token) and not request.sampler.ends([*node.path, token])

    def _depth(self, request: Request) -> int:
        """A pass also yields the token after its draft, so the draft stops one short of every limit."""
        limits = self.limits
        depth = min(limits.max_depth or limits.max_draft, request.remaining - 1)
        return depth if limits.max_length is None else min(depth, limits.max_length - len(request.tokens) - 1)

    def learn(
        self, slot: int, request: Request, known: int, draft: Draft, visited: list[Node], scored: Scored
    ) -> None:
        """The request had `known` tokens before this round, and each visited node has added one."""
        self._round.emitted += len(visited)
        for node, token in zip(visited, request.tokens[known:], strict=True):
            self._asker.calibration.learn(node.candidates, token)
        contexts = draft.contexts(request.tokens[known - 2])
        for drafter in self.teams[slot]:
            drafter.observe(contexts, scored.logits)
            if scored.states is not None:
                drafter.absorb(known - 1, scored.states[[node.index for node in visited]])

    def end_round(self, pass_seconds: float) -> None:
        now, asker = self._round, self._asker
        self._plain_rounds = self._plain_rounds + 1 if now.rows == 1 else 0
        if self._plain_rounds < 4 * _TIMED_EVERY or not self._plain_rounds % _TIMED_EVERY:
            self.costs.observe(now.rows, now.cached, pass_seconds)
        if now.reading or now.resting or not now.emitted:
            return
        self._rounds_since_plain = self._rounds_since_plain + 1 if now.drafted else 0
        elapsed = self._clock() - now.started
        plain_pass = self.costs.seconds(now.requests, now.cached)
        plain = now.emitted * plain_pass / now.requests
        spent = self.costs.seconds(now.rows, now.cached) + (asker.budget.asked_seconds if asker.budget else 0)
        caution = self._caution + _CAUTION_PER_TOKEN * (spent - plain) / plain_pass - _CAUTION_FADE
        self._caution = min(max(caution, 1.0), _MOST_CAUTION)
        self._plain_seconds = _GAIN_MEMORY * self._plain_seconds + plain
        self._spent_seconds = _GAIN_MEMORY * self._spent_seconds + elapsed
        if asker.budget:
            asker.budget.end_round(now.emitted, elapsed, asker.calibration.trust(asker.costly[0].name))

    def finish(self, slot: int, request: Request) -> None:
        if request.finish_reason != "length":
            self._asker.note_reply(request.stats.completion_tokens)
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


@dataclass
class _Round:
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
