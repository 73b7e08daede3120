"""The best-first search that grows each round's drafts, by the objective in the package's docstring."""

import heapq
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count

from localspec.drafters.base import Drafter
from localspec.engine.protocol import Part, Scored
from localspec.planner.asking import Asking
from localspec.planner.costs import Costs, Experts, Timing
from localspec.planner.draft import CONTEXT, Decoding, Draft, Node
from localspec.planner.ledger import RISK, Ledger
from localspec.planner.round import Limits, Round

# While drafting gains less than _CLEAR_GAIN, a plain round follows each _PLAIN_EVERY that drafted. Whether
# to draft at all then hangs on the cost of one row, which only a plain round measures. It comes sooner
# at first, and after a surprise.
_PLAIN_EVERY, _PLAIN_SOON, _CLEAR_GAIN = 24, 6, 1.15
_PROBE_EVERY = 96  # plain rounds, after which a guess is scored whatever its chance, to time a second row
_PROBE_ON_TRACK = 2  # the same while the reply follows a prediction, whose row is hardly ever wasted
_RUNNERS_UP = 3  # from each drafter: a later guess is seldom likely enough to pay for a row
_TIMED_FIRST, _TIMED_EVERY = 8, 8  # of a run of plain rounds: learning from each would slow a small model
_VETTED_SAVING = 0.2  # of plain time: what a draft that was chosen for its target is taken to save at first
_UNEXPANDED = -1  # in place of a candidate's rank: the node has no candidates yet


class Planner:
    """The drafting policy of one target. What it learns serves every slot.

    teams: each slot's drafters, of which at most one is costly. pass_seconds: the prior of a one-row pass.
    vetted: the costly drafter is known to suit the target, so it need not prove itself before it reads.
    """

    def __init__(
        self,
        teams: Sequence[Sequence[Drafter]],
        pass_seconds: float,
        limits: Limits,
        *,
        timings: Sequence[Timing] = (),
        vetted: bool = False,
        experts: Experts = (0, 1),
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.teams, self.limits, self._clock = teams, limits, clock
        self.costs = Costs(pass_seconds, timings, experts)
        self._asking = asking = Asking(teams, limits, clock)
        self.budget, self.calibration = asking.budget, asking.calibration
        self.ledger = Ledger(pass_seconds, _VETTED_SAVING if vetted and asking.costly else 0.0)
        self._lessons: list[Callable[[], None]] = []  # of the last round, for `reflect`
        self._rounds_since_plain = self._plain_rounds = 0
        self._rounds_since_draft = _PROBE_EVERY  # so the very first guess is scored
        self._round = Round()

    def begin(self, slot: int, request: Decoding) -> None:
        limits = self.limits
        self.ledger.begin()
        if limits.tree:
            request.sampler.runners_up = max(ranks[-1] for ranks in limits.tree)
        elif limits.branches and limits.adaptive:
            request.sampler.runners_up = _RUNNERS_UP
        for drafter in self.teams[slot]:
            drafter.introduce(request.conversation)
            drafter.begin(request.tokens)

    def read(self, slot: int, request: Decoding, done: int, scored: Scored) -> None:
        """The target has read the prompt up to `done`. At its end a costly drafter may read it too."""
        now, states, tokens = self._round, scored.states, request.tokens
        if not now.requests:
            now.cached = max(done - now.reading, 0)
        if states is not None and len(states):
            for drafter in self.teams[slot]:
                drafter.absorb(done - len(states), states)
        if done < len(tokens):
            return
        asking = self._asking
        for drafter in asking.free[slot]:
            drafter.observe([tuple(tokens[-CONTEXT:])], scored.logits)
        if not (budget := self.budget) or self.limits.depth(request) <= 1 or now.resting:
            return
        budget.rest = 0
        if unread := asking.costly[slot].unread(tokens, []):
            now.speed = self._speed(max(len(now.requests), 1), done)
            value = budget.value(0.0, 1.0, self._prices(1, done, now.speed), now.speed, done)
            now.allowance = self.ledger.allowance(request.remaining, self.costs.seconds(1, done))
            now.allowance += RISK * self.costs.seconds(now.rows, now.cached)  # this pass is not entered yet
            if unread := asking.to_read(now, slot, request, [], unread, value):
                budget.read(asking.costly[slot], tokens, unread)

    def draft(
        self,
        requests: Mapping[int, Decoding],
        drafts: Mapping[int, Draft],
        reading: Sequence[Part],
        load: int,
    ) -> None:
        """Fill in each slot's draft. `reading` shares the pass; `load` counts all running requests."""
        limits, ledger = self.limits, self.ledger
        now = self._round = Round(requests, bool(limits.busy and load >= limits.busy))
        now.reading = sum(len(part.tokens) for part in reading)
        if not requests:
            return
        now.cached = sum(len(request.tokens) - 1 for request in requests.values()) // len(requests)
        now.plain = self.costs.seconds(len(now.requests), now.cached)
        now.allowance = ledger.allowance(max(request.remaining for request in requests.values()), now.plain)
        now.on_track = any(
            drafter.is_on_track(request.tokens, request.sampler)
            for slot, request in requests.items()
            if request.sampler.prediction
            for drafter in self._asking.free[slot]
        )
        idle = limits.adaptive and (ledger.paused or now.allowance <= 0) and not now.on_track
        now.planned = not now.resting and not idle
        every = _PLAIN_EVERY if ledger.rounds > _PLAIN_EVERY and not self.costs.surprised else _PLAIN_SOON
        overdue = self._rounds_since_plain >= every and ledger.gain < _CLEAR_GAIN
        if now.planned and not (limits.adaptive and overdue):
            started = self._clock()
            self._grow(requests, drafts, limits.rows - len(requests) - sum(part.rows for part in reading))
            now.planning += self._clock() - started

    def _grow(self, requests: Mapping[int, Decoding], drafts: Mapping[int, Draft], spare_rows: int) -> None:
        """Best first. A node is as promising as its own chance until its drafters have been asked."""
        limits, now, order = self.limits, self._round, count()
        speed = now.speed = self._speed(len(requests), now.cached)
        prices = now.prices = self._prices(now.rows, now.cached, speed)
        asking, branches = self._asking, limits.branches
        probing = self._rounds_since_draft >= (_PROBE_ON_TRACK if now.on_track else _PROBE_EVERY)
        heap = [(-1.0, next(order), slot, draft.nodes[0], _UNEXPANDED) for slot, draft in drafts.items()]
        while heap and now.drafted < spare_rows:
            priority, _, slot, node, rank = heapq.heappop(heap)
            request, draft, at_root = requests[slot], drafts[slot], rank == _UNEXPANDED and not node.index
            pays = -priority > prices[0] and (not now.drafted or asking.allowance(now) >= prices[0] / speed)
            if limits.adaptive and not (pays or at_root or (probing and not now.drafted)):
                break
            if not self._has_room(request, draft, node):
                continue
            if rank == _UNEXPANDED:
                node.candidates = asking.candidates(now, slot, node)
                for rank, candidate in enumerate(node.candidates):
                    reach = node.reach * candidate.chance
                    heapq.heappush(heap, (-reach, next(order), slot, node, rank))
            elif (branches or not node.children) and self._may_draft(request, node, rank):
                branches -= bool(node.children)
                child = draft.add(node, rank)
                heapq.heappush(heap, (-child.reach, next(order), slot, child, _UNEXPANDED))
                now.drafted += 1
                now.allowance -= prices[0] / speed
                prices = now.prices = self._prices(now.rows, now.cached, speed)

    def _has_room(self, request: Decoding, draft: Draft, node: Node) -> bool:
        """For a child of this node. Side branches take cells of the cache too."""
        limits = self.limits
        most = min(limits.max_draft, limits.context_length - len(request.tokens))
        in_tree = not limits.tree or any(ranks[:-1] == node.ranks for ranks in limits.tree)
        return len(draft.nodes) <= most and len(node.path) < limits.depth(request) and in_tree

    def _may_draft(self, request: Decoding, node: Node, rank: int) -> bool:
        limits, token = self.limits, node.candidates[rank].token
        if (*node.ranks, rank) not in limits.tree if limits.tree else rank and not limits.adaptive:
            return False
        # The row before a reply's last token already yields it.
        return not request.would_end([*node.path, token])

    def learn(
        self, slot: int, request: Decoding, known: int, draft: Draft, visited: list[Node], scored: Scored
    ) -> None:
        """The request had `known` tokens before this round, and each visited node has added one."""
        now = self._round
        now.emitted += len(visited)
        if scored.states is not None:
            for drafter in self.teams[slot]:
                drafter.absorb(known - 1, scored.states[[node.index for node in visited]])
        if not now.planned:
            return
        started = self._clock()
        for node, token in zip(visited, request.tokens[known:], strict=True):
            self._lessons.append(partial(self.calibration.learn, node.candidates, token))
        contexts = draft.contexts(request.tokens[max(known - CONTEXT, 0) : known])
        self._asking.observe(slot, contexts, scored.logits)
        now.planning += self._clock() - started

    def reflect(self) -> None:
        """Learn from what has happened since the last call. A pass may be running meanwhile."""
        for lesson in self._lessons:
            lesson()
        self._lessons.clear()
        self._asking.catch_up()
        if self.budget:
            self.budget.reflect()

    def end_round(self, pass_seconds: float) -> None:
        """Note the cost of the pass, and enter what the round really gained."""
        now, budget, ledger = self._round, self.budget, self.ledger
        self._plain_rounds = self._plain_rounds + 1 if now.rows == 1 else 0
        if self._plain_rounds < _TIMED_FIRST or not self._plain_rounds % _TIMED_EVERY:
            self._lessons.append(partial(self.costs.observe, now.rows, now.cached, pass_seconds))
        if ledger.rounds <= _PLAIN_EVERY or now.reading:  # there is still much to learn
            self.reflect()
        asked = 0.0
        if budget:
            ledger.enter(0.0, budget.read_seconds)
            asked, budget.asked_seconds, budget.read_seconds = budget.asked_seconds, 0.0, 0.0
        if now.reading or not now.emitted:
            ledger.enter(pass_seconds, pass_seconds + asked)
            return
        if now.resting:
            return
        self._rounds_since_plain = self._rounds_since_plain + 1 if now.drafted else 0
        self._rounds_since_draft = 0 if now.drafted else self._rounds_since_draft + 1
        one = self.costs.seconds(len(now.requests), now.cached) if now.drafted else now.plain
        spent = self.costs.seconds(now.rows, now.cached) if now.drafted else one
        if now.drafted and ledger.rounds <= _PLAIN_EVERY:  # until the costs are known, believe the clock too
            spent = min(max(pass_seconds, spent), 2 * spent)
        spent += asked + (ledger.planning if now.planned else 0.0)
        ledger.end_round(now.emitted, now.emitted * one / len(now.requests), spent)
        if now.planned:
            ledger.note_planning(now.planning, one, bool(now.drafted))
        if budget:
            budget.end_round(now.emitted, spent, lambda: self.calibration.trust(self._asking.costly[0].name))

    def finish(self, slot: int, request: Decoding, cut_short: bool) -> None:
        """The reply has ended. One that a limit `cut_short` says nothing of how long replies are."""
        self.reflect()
        if self.budget and not cut_short:
            self.budget.note_reply(request.generated)
        for drafter in self.teams[slot]:
            drafter.finish(request.tokens)

    def _speed(self, requests: int, cached: int) -> float:
        return self.ledger.gain * requests / self.costs.seconds(requests, cached)

    def _prices(self, rows: int, cached: int, speed: float) -> tuple[float, float]:
        """In tokens: of the next row and of the one after it, with the planning that each brings."""
        extra_row, planning = self.costs.extra_row, self._asking.node_seconds
        return speed * (extra_row(rows, cached) + planning), speed * (extra_row(rows + 1, cached) + planning)
