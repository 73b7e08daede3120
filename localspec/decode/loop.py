"""Decoding, a round at a time: draft, verify, accept, roll back, emit. Plain decoding has an empty draft."""

import time
from collections.abc import Callable

from localspec.decode.planner import Draft, Planner
from localspec.decode.request import Request
from localspec.engine.protocol import Model, common_prefix


class Decoder:
    """Serves one request at a time. Between rounds the target has cached every token but the newest."""

    def __init__(
        self,
        target: Model,
        planner: Planner | None,
        *,
        reuse_prompts: bool = True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.target, self.planner, self.reuse_prompts = target, planner, reuse_prompts
        self._clock = clock

    def advance(self, request: Request) -> None:
        """Emit at least one more token."""
        planner = self.planner
        first = not request.stats.completion_tokens
        started = self._clock()
        if first:
            self._read_prompt(request, planner)
        else:
            self._round(request, planner)
        if planner and request.finish_reason:
            planner.finish(request)
        request.add_time(self._clock() - started, prefill=first)

    def _read_prompt(self, request: Request, planner: Planner | None) -> None:
        self.target.rollback(
            common_prefix(self.target.tokens, request.tokens[:-1]) if self.reuse_prompts else 0
        )
        cached = request.stats.cached_tokens = len(self.target.tokens)
        started = self._clock()
        logits = self.target.score(request.tokens[cached:], 1)
        if planner:
            planner.begin(request, cached, self._clock() - started)
        request.emit(logits[0])

    def _round(self, request: Request, planner: Planner | None) -> None:
        draft = planner.draft(request) if planner else Draft()
        scored = [request.tokens[-1], *draft.tokens]

        started = self._clock()
        logits = self.target.score(scored, len(scored))
        seconds = self._clock() - started

        emitted: list[int] = []
        accepted = 0
        for row, guess, drafter in zip(logits, [*draft.tokens, None], [*draft.drafters, None], strict=True):
            emitted.append(request.emit(row, guess, drafter))
            accepted += emitted[-1] == guess
            if emitted[-1] != guess or request.finish_reason:
                break
        self.target.rollback(len(request.tokens) - 1)

        if planner:
            planner.learn(request, draft, emitted, scored, logits, seconds)
            request.stats.spec_verify_ct += 1
            request.stats.spec_draft_token_num += len(draft.tokens)
            request.stats.spec_accept_token_num += accepted
