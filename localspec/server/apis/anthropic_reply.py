"""Anthropic's Messages API: its responses and stream events."""

import json
import secrets
from collections.abc import Iterator

import xxhash

from localspec.decode.result import Result
from localspec.server.api_errors import ApiError
from localspec.server.apis.job import Block, BlockReply, statistics
from localspec.server.body import Json, encode
from localspec.server.call import Call

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageReply(BlockReply):
    """One message of the assistant."""

    def __init__(self, call: Call, model: str) -> None:
        super().__init__(call, model)
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._head["model"] = model

    def opening(self, prompt_tokens: int) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(prompt_tokens, 0, 0)  # how much is cached is known only later
        return [{"type": "message_start", "message": {**self._head, **empty, "usage": usage}}]

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, key: text})

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _signature(block)})
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, result: Result) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _stop(result), **_totals(result)}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        result = self.results[0]
        return {**self._head, "content": list(map(_content, self.blocks)), **_stop(result), **_totals(result)}

    def failure(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def keep_alive(self) -> str:
        return self.frame({"type": "ping"})


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
    try:
        encode(arguments := json.loads(block.text))  # 1e999 is read as infinity, which cannot be written
    except (ValueError, RecursionError):  # also a call that has just begun, or that max_tokens cut
        arguments = {}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}


def _signature(block: Block) -> str:
    """Clients drop reasoning that has no signature. Ours is never checked."""
    return xxhash.xxh3_128_hexdigest(block.text.encode()) if block.parts else ""


def _stop(result: Result) -> Json:
    matched = result.stop_text if result.finish_reason == "stop" else None
    reason = "stop_sequence" if matched else _REASONS[result.finish_reason]
    return {"stop_reason": reason, "stop_sequence": matched}


def _totals(result: Result) -> Json:
    usage = _usage(result.stats.prompt_tokens, result.stats.cached_tokens, result.stats.completion_tokens)
    return {"usage": usage, "token_ids": result.token_ids, **statistics([result])}


def _usage(prompt: int, cached: int, completion: int) -> Json:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": completion,
    }
