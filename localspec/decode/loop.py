"""Decoding, a round at a time: draft, verify, accept, roll back, emit. Plain decoding has an empty draft."""

import time
from collections.abc import Callable
from contextlib import nullcontext

from localspec.cache.policy import PromptCache
from localspec.decode.request import Request
from localspec.decode.scheduler import SlotScheduler
from localspec.engine import Alongside
from localspec.engine.protocol import Part, Scored, Target
from localspec.errors import LocalSpecError
from localspec.planner.draft import Draft
from localspec.planner.search import Planner

PROMPT_CHUNK = 128  # tokens of prompt in one pass: the step of progress, and what a new request waits for


class Decoder:
    """The loop over a target's slots. Between rounds a slot holds all of its tokens but the newest."""

    def __init__(
        self,
        target: Target,
        planner: Planner | None,
        *,
        slots: int = 1,
        reuse_prompts: bool = True,
        prompt_chunk: int = PROMPT_CHUNK,
        cache: PromptCache | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.target, self.planner, self.slots = target, planner, slots
        self._scheduler = SlotScheduler(target, slots, reuse_prompts, prompt_chunk, cache)
        self._clock = clock

    def advance(self, *requests: Request) -> dict[Request, LocalSpecError]:
        """One pass for these requests. Any other that was under way is given up.

        Returns the requests that failed by a fault of their own, or raises if there is just one request.
        """
        started, planner, target, scheduler = self._clock(), self.planner, self.target, self._scheduler
        before_first = [not request.generated for request in requests]
        for request in scheduler.admit(requests):
            if planner:
                planner.begin(scheduler.slot[request], request)
        running = {scheduler.slot[request]: request for request in requests}
        decoding, reading = scheduler.schedule(requests)

        drafts = {slot: Draft(request.tokens[-1]) for slot, request in decoding.items()}
        if planner:
            planner.draft(decoding, drafts, reading, len(requests))
        parts = [Part(s, d.tokens, len(d.nodes), d.parents) for s, d in drafts.items()] + reading

        pass_started = self._clock()
        with Alongside(planner.reflect) if planner else nullcontext():
            results = target.score_parts(parts)
        seconds = self._clock() - pass_started

        failures = {}
        for part, scored in zip(parts, results, strict=True):
            try:
                if part.slot in drafts:
                    self._accept(part, running[part.slot], drafts[part.slot], scored)
                else:
                    self._after_reading(part, running[part.slot], scored)
            except LocalSpecError as error:
                target.rollback(len(target.cached[part.slot]), part.slot)  # drops its tree
                if len(requests) == 1:
                    raise
                failures[running[part.slot]] = error
        if planner:
            planner.end_round(seconds)
        scheduler.after_pass(running[part.slot] for part in parts)
        for request, prefill in zip(requests, before_first, strict=True):
            if planner and request.finish_reason:
                planner.finish(scheduler.slot[request], request, request.finish_reason == "length")
            request.add_time(self._clock() - started, prefill=prefill)
        return failures

    def _accept(self, part: Part, request: Request, draft: Draft, scored: Scored) -> None:
        """Follow the target's own picks down the draft, for as long as it has them."""
        known, node, visited = len(request.tokens), draft.nodes[0], []
        while True:
            visited.append(node)
            child = node.children.get(request.emit(scored.logits[node.index], node.drafters))
            if not child or request.finish_reason:
                break
            node = child
        if part.parents:
            self.target.keep_branch(part.slot, node.index)
        self.target.rollback(len(request.tokens) - 1, part.slot)

        if self.planner:
            self.planner.learn(part.slot, request, known, draft, visited, scored)
            request.stats.spec_verify_ct += 1
            request.stats.spec_draft_token_num += len(draft.nodes) - 1
            request.stats.spec_accept_token_num += len(visited) - (child is None)

    def _after_reading(self, part: Part, request: Request, scored: Scored) -> None:
        done = len(self.target.cached[part.slot])
        if self.planner:
            self.planner.read(part.slot, request, done, scored)
        if not request.generated:
            request.progress.append(done)
        if part.rows:
            request.emit(scored.logits[0])
