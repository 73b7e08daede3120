"""OpenAI's chat completions and text completions."""

import secrets
import time

from localspec.decode.result import Chunk, Result
from localspec.server.apis.choices import ChatChoice, TextChoice
from localspec.server.apis.job import Generation, Job, Reply, statistics
from localspec.server.body import Json
from localspec.server.call import Call, read_call
from localspec.server.pool import Served


def read_chat(given: Json, model: Served) -> Job:
    return Generation(read_call(given, True, model.defaults), CompletionReply)


def read_text(given: Json, model: Served) -> Job:
    return Generation(read_call(given, False, model.defaults), CompletionReply)


class CompletionReply(Reply):
    """A completion, with any number of choices."""

    end_of_stream = "data: [DONE]\n\n"

    def __init__(self, call: Call, model: str) -> None:
        super().__init__(call, model)
        self._choices = [
            TextChoice(prompt, call.echo) if isinstance(prompt, str) else ChatChoice(call.shown)
            for prompt, _ in call.choices()
        ]
        first = self._choices[0]
        self._head = {
            "id": f"{first.id_prefix}-{secrets.token_hex(12)}",
            "object": first.chunk_object if call.stream else first.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._predicted = 0

    def opening(self, prompt_tokens: int) -> list[Json]:
        parts = enumerate(choice.opening() for choice in self._choices)
        return [self._event(index, part) for index, part in parts if part]

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        self._predicted += len(chunk.token_ids) * (chunk.drafter == "prediction")
        if not self.call.stream:
            return []
        choice = self._choices[index]
        events = [self._event(index, part)] if (part := choice.part(chunk)) else []
        if chunk.result:
            events.append(self._event(index, choice.closing() | _ending(chunk.result)))
        if not self.unfinished:
            events[-1] |= statistics(self._in_order())
            if self.call.include_usage:
                events.append(
                    {**self._head, "choices": [], "usage": self._usage(), **statistics(self._in_order())}
                )
        return events

    def whole(self) -> Json:
        choices = [
            {"index": index, **choice.whole(result), **_ending(result)}
            for index, (choice, result) in enumerate(zip(self._choices, self._in_order(), strict=True))
        ]
        return {**self._head, "choices": choices, "usage": self._usage(), **statistics(self._in_order())}

    def _event(self, index: int, part: Json) -> Json:
        usage = {"usage": None} if self.call.include_usage else {}
        return {**self._head, "choices": [{"index": index, "finish_reason": None, **part}], **usage}

    def _in_order(self) -> list[Result]:
        return [result for _, result in sorted(self.results.items())]

    def _usage(self) -> Json:
        """The token counts. A prompt counts once, however many choices it has."""
        each, n = [result.stats for result in self._in_order()], self.call.n
        prompt = sum(stats.prompt_tokens for stats in each[::n])
        cached = sum(min(stats.cached_tokens for stats in each[at : at + n]) for at in range(0, len(each), n))
        completion = sum(stats.completion_tokens for stats in each)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"accepted_prediction_tokens": self._predicted},
        }


def _ending(result: Result) -> Json:
    return {name: getattr(result, name) for name in ("finish_reason", "token_ids", "logits_digest")}
