"""One response, built from the chunks of its choices: whole, or as the events of a stream."""

import secrets
import time
from dataclasses import fields

import xxhash

from localspec.decode.result import Chunk, Result, Stats
from localspec.server.call import Call
from localspec.server.shapes import ChatChoice, Json, TextChoice

_SHARED_TIMES = ("load_seconds", "e2e_latency")  # the longest counts, where other statistics add up


class Reply:
    """The response to one call."""

    def __init__(self, call: Call, model: str) -> None:
        self._call = call
        self._choices = [
            TextChoice(prompt, call.echo) if isinstance(prompt, str) else ChatChoice()
            for prompt, _ in call.choices()
        ]
        first = self._choices[0]
        self._head = {
            "id": f"{first.id_prefix}-{secrets.token_hex(12)}",
            "object": first.chunk_object if call.stream else first.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._results: dict[int, Result] = {}
        self._predicted = 0

    @property
    def unfinished(self) -> int:
        return len(self._choices) - len(self._results)

    def opening(self) -> list[Json]:
        parts = enumerate(choice.opening() for choice in self._choices)
        return [self._event(index, part) for index, part in parts if part]

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        """The events for this chunk, if the response is a stream."""
        self._predicted += len(chunk.token_ids) * (chunk.drafter == "prediction")
        if chunk.result:
            self._results[index] = chunk.result
        if not self._call.stream:
            return []
        choice = self._choices[index]
        events = [self._event(index, part)] if (part := choice.part(chunk)) else []
        if chunk.result:
            events.append(self._event(index, choice.closing() | _ending(chunk.result)))
        if not self.unfinished:
            events[-1] |= self._statistics()
            if self._call.include_usage:
                events.append({**self._head, "choices": [], "usage": self._usage(), **self._statistics()})
        return events

    def whole(self) -> Json:
        choices = [
            {"index": index, **choice.whole(result), **_ending(result)}
            for index, (choice, result) in enumerate(zip(self._choices, self._in_order(), strict=True))
        ]
        return {**self._head, "choices": choices, "usage": self._usage(), **self._statistics()}

    def _event(self, index: int, part: Json) -> Json:
        usage = {"usage": None} if self._call.include_usage else {}
        return {**self._head, "choices": [{"index": index, "finish_reason": None, **part}], **usage}

    def _in_order(self) -> list[Result]:
        return [result for _, result in sorted(self._results.items())]

    def _usage(self) -> Json:
        """The token counts. A prompt counts once, however many choices it has."""
        each, n = [result.stats for result in self._in_order()], self._call.n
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

    def _statistics(self) -> Json:
        results = self._in_order()
        total = Stats()
        for name in (field.name for field in fields(Stats)):
            values = [getattr(result.stats, name) for result in results]
            setattr(total, name, max(values) if name in _SHARED_TIMES else sum(values))
        stats = total.to_dict()
        if total.spec_verify_ct:  # each choice has a first token, which no such pass gave
            stats["spec_accept_length"] = (total.completion_tokens - len(results)) / total.spec_verify_ct
        digests = "".join(result.logits_digest for result in results)
        return {
            "exact": all(result.exact for result in results),
            "logits_digest": digests if len(results) == 1 else xxhash.xxh3_128_hexdigest(digests.encode()),
            "stats": stats,
        }


def _ending(result: Result) -> Json:
    return {name: getattr(result, name) for name in ("finish_reason", "token_ids", "logits_digest")}
