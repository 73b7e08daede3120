"""OpenAI's Responses API: its responses and stream events."""

import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from localspec.decode.result import Chunk, Logprob, Result
from localspec.server.api_errors import ApiError
from localspec.server.apis.choices import token_logprobs
from localspec.server.apis.job import Block, BlockReply, statistics
from localspec.server.apis.responses_store import item_id
from localspec.server.body import Json
from localspec.server.call import Call

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class Asked(NamedTuple):
    """What a response needs of its request."""

    echoed: Json
    callees: dict[str, Json]  # by the name that the model knows: the fields of an item that calls it
    summary: bool  # whether reasoning is also given as its own summary, which is all that some clients show
    keep: Callable[[Json], None] | None


class _Part(NamedTuple):
    """A text in an item, and the names that it goes by."""

    key: str  # the item's list that holds it
    kind: str
    text_event: str
    part_event: str


_OUTPUT = _Part("content", "output_text", "output_text", "content_part")
_REASONING = _Part("content", "reasoning_text", "reasoning_text", "content_part")
_SUMMARY = _Part("summary", "summary_text", "reasoning_summary_text", "reasoning_summary_part")


class ResponseReply(BlockReply):
    """One response, with an output item for each block."""

    def __init__(self, asked: Asked, call: Call, model: str) -> None:
        super().__init__(call, model)
        self._asked, self._numbers = asked, itertools.count()
        self._id, self._created = f"resp_{secrets.token_hex(16)}", int(time.time())
        self._output: list[Json] = []
        self._tokens = self._reasoning_tokens = 0
        self._logprobs: list[Json] = []  # of the text so far
        self._unplaced: list[Logprob] = []  # of tokens that have given no text yet

    def opening(self, prompt_tokens: int) -> list[Json]:
        return [
            {"type": f"response.{kind}", "response": self._response()} for kind in ("created", "in_progress")
        ]

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        self._tokens += len(chunk.token_ids)
        self._unplaced += chunk.logprobs or ()
        if chunk.reasoning:
            self._reasoning_tokens, self._unplaced = self._tokens, []
        return super().add(index, chunk)

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        for part in self._parts(block):
            yield self._event(block, f"{part.part_event}.added", part, part=self._content(block, part))

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "call" and not self._is_custom(block):
            yield self._event(block, "function_call_arguments.delta", delta=text)
        logprobs = {}
        if block.kind == "text":
            logprobs["logprobs"], self._unplaced = token_logprobs(self._unplaced), []
            self._logprobs += logprobs["logprobs"]
        for part in self._parts(block):
            yield self._event(block, f"{part.text_event}.delta", part, delta=text, **logprobs)

    def closed(self, block: Block) -> Iterator[Json]:
        cut = block is self.blocks[-1] and not self.unfinished and self.results[0].finish_reason == "length"
        self._output.append(item := self._item(block, "incomplete" if cut else "completed"))
        if self._is_custom(block):  # its text is inside a JSON string, so it comes at once
            yield self._event(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._event(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call":
            yield self._event(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        logprobs = {"logprobs": self._logprobs} if block.kind == "text" else {}
        for part in self._parts(block):
            yield self._event(block, f"{part.text_event}.done", part, text=block.text, **logprobs)
            yield self._event(block, f"{part.part_event}.done", part, part=self._content(block, part))
        self._logprobs = []
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def ended(self, result: Result) -> Iterator[Json]:
        response = self.whole()
        if self._asked.keep:
            self._asked.keep(response)
        yield {"type": f"response.{response['status']}", "response": response}

    def whole(self) -> Json:
        result, stats = self.results[0], self.results[0].stats
        cut = result.finish_reason == "length"
        return self._response() | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": stats.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": stats.prompt_tokens + stats.completion_tokens,
            },
            "token_ids": result.token_ids,
            **statistics([result]),
        }

    def failure(self, error: ApiError) -> list[Json]:
        """Some clients look for the first of these events, and some for the second."""
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return [
            {**error.body()["error"], "type": "error", **error.body()},
            {"type": "response.failed", "response": self._response() | failed},
        ]

    def frame(self, event: Json) -> str:
        return super().frame({**event, "sequence_number": next(self._numbers)})

    def keep_alive(self) -> str:
        """An event, because a client's parser may drop a comment before its timer has seen it."""
        return self.frame({"type": "response.in_progress", "response": self._response()})

    def _response(self) -> Json:
        head = {"id": self._id, "object": "response", "created_at": self._created, "model": self.model}
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {
            **head,
            "status": "in_progress",
            "output": list(self._output),
            **unknown,
            **self._asked.echoed,
        }

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._callee(block)["type"] == "custom_tool_call"

    def _callee(self, block: Block) -> Json:
        """A tier's default tools are not among the request's."""
        return self._asked.callees.get(block.name) or {"type": "function_call", "name": block.name}

    def _parts(self, block: Block) -> list[_Part]:
        reasoning = [_REASONING, _SUMMARY] if self._asked.summary else [_REASONING]
        return {"text": [_OUTPUT], "reasoning": reasoning, "call": []}[block.kind]

    def _content(self, block: Block, part: _Part) -> Json:
        extra = {"annotations": [], "logprobs": list(self._logprobs)} if part is _OUTPUT else {}
        return {"type": part.kind, "text": block.text, **extra}

    def _item(self, block: Block, status: str) -> Json:
        head = {"id": item_id(_PREFIXES[block.kind], self._id, block.index), "status": status}
        if block.kind == "call":
            given = {"input": _free_text(block.text)} if self._is_custom(block) else {"arguments": block.text}
            return {**head, **self._callee(block), "call_id": block.id, **given}
        own = (
            {"type": "message", "role": "assistant"}
            if block.kind == "text"
            else {"type": "reasoning", "summary": []}
        )
        parts = self._parts(block) if status != "in_progress" else []
        return {**head, **own, "content": [], **{part.key: [self._content(block, part)] for part in parts}}

    def _event(self, block: Block, kind: str, of: _Part | None = None, **fields: Any) -> Json:
        place = {
            "item_id": item_id(_PREFIXES[block.kind], self._id, block.index),
            "output_index": block.index,
        }
        return {"type": f"response.{kind}", **place, **({f"{of.key}_index": 0} if of else {}), **fields}


def _free_text(arguments: str) -> str:
    try:
        return str(json.loads(arguments)["input"])
    except (ValueError, KeyError):  # it has just begun, or max_output_tokens cut it
        return ""
