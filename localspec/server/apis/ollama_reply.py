"""Replies in Ollama's shapes. A stream has an object on each line, and a tool call comes whole."""

import json
from abc import abstractmethod
from contextlib import suppress

from localspec.decode.result import Chunk, Logprob, Result, ToolCall
from localspec.server.api_errors import ApiError, bad
from localspec.server.apis.choices import token_logprobs
from localspec.server.apis.job import Reply, statistics
from localspec.server.body import Json, encode, parse
from localspec.server.call import Call
from localspec.server.cards import timestamp


class _OllamaReply(Reply):
    """`name` is the model's, as the client spelt it."""

    stream_type = "application/x-ndjson"

    def __init__(self, name: str, call: Call, _: str) -> None:
        super().__init__(call, name)

    @abstractmethod
    def _said(self, text: str, thinking: str, calls: list[ToolCall]) -> Json: ...

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        if not self.call.stream:
            return []
        calls = list(chunk.result.tool_calls) if chunk.result else []
        said = chunk.text or chunk.reasoning or calls or chunk.logprobs
        events = [self._event(chunk.text, chunk.reasoning, calls, chunk.logprobs)] if said else []
        return [*events, self._event() | self._ending(chunk.result)] if chunk.result else events

    def whole(self) -> Json:
        result = self.results[0]
        return self._event(
            result.text, result.reasoning, list(result.tool_calls), result.logprobs
        ) | self._ending(result)

    def failure(self, error: ApiError) -> list[Json]:
        return [error.ollama_body()]

    def frame(self, event: Json) -> str:
        return f"{encode(event)}\n"

    def keep_alive(self) -> str:
        return self.frame(self._event())

    def _event(
        self,
        text: str = "",
        thinking: str = "",
        calls: list[ToolCall] | None = None,
        logprobs: list[Logprob] | None = None,
    ) -> Json:
        said = self._said(text, thinking * (self.call.shown != "hidden"), calls or [])
        chances = {"logprobs": token_logprobs(logprobs)} if logprobs else {}
        return {"model": self.model, "created_at": timestamp(), **said, "done": False, **chances}

    def _ending(self, result: Result) -> Json:
        stats = result.stats
        seconds = {
            "total": stats.e2e_latency,
            "load": 0,
            "prompt_eval": stats.prefill_seconds,
            "eval": stats.decode_seconds,
        }
        return {
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            **{f"{name}_duration": int(value * 1e9) for name, value in seconds.items()},
            "prompt_eval_count": stats.prompt_tokens,
            "eval_count": stats.completion_tokens,
            "token_ids": result.token_ids,
            **statistics([result]),
        }


class ChatReply(_OllamaReply):
    def _said(self, text: str, thinking: str, calls: list[ToolCall]) -> Json:
        made = []
        for index, call in enumerate(calls):
            with suppress(ValueError):  # a call that the length limit has cut is no object
                function = {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}
                made.append({"id": call.id, "function": function})
        more = {name: value for name, value in (("thinking", thinking), ("tool_calls", made)) if value}
        return {"message": {"role": "assistant", "content": text, **more}}


class GenerateReply(_OllamaReply):
    """`messages` are the conversation so far, unless the prompt was raw."""

    def __init__(self, messages: list[Json] | None, name: str, call: Call, model: str) -> None:
        super().__init__(name, call, model)
        self._messages = messages

    def _said(self, text: str, thinking: str, calls: list[ToolCall]) -> Json:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def _ending(self, result: Result) -> Json:
        said = {"role": "assistant", "content": result.text}
        return super()._ending(result) | (
            {"context": _packed([*self._messages, said])} if self._messages else {}
        )


def _packed(messages: list[Json]) -> list[int]:
    """Clients send `context` back unread. Ours holds the messages, so the next turn equals a chat's."""
    data = json.dumps({"messages": messages}, ensure_ascii=False, separators=(",", ":")).encode()
    data += b" " * (-len(data) % 3)
    return [int.from_bytes(data[at : at + 3], "big") for at in range(0, len(data), 3)]


def unpacked(context: list[int]) -> list[Json]:
    with suppress(ApiError, AttributeError, OverflowError, KeyError, TypeError):
        data = b"".join(number.to_bytes(3, "big") for number in context)
        return [*parse(data)["messages"]] if context else []
    raise bad("context", "is not from this server. Leave it out, or use /api/chat.")
