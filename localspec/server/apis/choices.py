"""Chunks and results as the choices of OpenAI's completions."""

from localspec.decode.result import Chunk, Logprob, Result, ToolCallDelta
from localspec.server.body import Json
from localspec.server.reasoning_fields import Shown

_IMPOSSIBLE = -9999.0  # JSON has no minus infinity


class ChatChoice:
    """One choice of a chat completion."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, shown: Shown) -> None:
        self._apart, self._inline = shown in ("apart", "both"), shown in ("inline", "both")
        self._in_thought = False

    def opening(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def part(self, chunk: Chunk) -> Json | None:
        """The delta for a chunk, or None if it has nothing to send."""
        calls = [_call_delta(call) for call in chunk.tool_calls]
        text = self._tagged(chunk.reasoning, bool(chunk.text or calls or chunk.result)) + chunk.text
        parts = {"content": text, "reasoning_content": chunk.reasoning * self._apart, "tool_calls": calls}
        delta = {name: value for name, value in parts.items() if value}
        return (
            {"delta": delta, "logprobs": _chat_logprobs(chunk.logprobs)} if delta or chunk.logprobs else None
        )

    def _tagged(self, reasoning: str, ends: bool) -> str:
        """The reasoning as part of the content, if that was asked for."""
        if not self._inline or not (reasoning or self._in_thought):
            return ""
        text, self._in_thought = "<think>" * (not self._in_thought) + reasoning + "</think>" * ends, not ends
        return text

    def closing(self) -> Json:
        return {"delta": {}, "logprobs": None}

    def whole(self, result: Result) -> Json:
        text = self._tagged(result.reasoning, True) + result.text
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if result.reasoning and self._apart:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message["content"] = text or None
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in result.tool_calls
            ]
        return {"message": message, "logprobs": _chat_logprobs(result.logprobs)}


class TextChoice:
    """One choice of a text completion."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, prompt: str, echo: bool) -> None:
        self._echoed = prompt if echo else ""
        self._offset = len(prompt)

    def opening(self) -> Json | None:
        return {"text": self._echoed, "logprobs": None} if self._echoed else None

    def part(self, chunk: Chunk) -> Json | None:
        if not chunk.text and not chunk.logprobs:
            return None
        return {"text": chunk.text, "logprobs": self._logprobs(chunk.logprobs)}

    def closing(self) -> Json:
        return {"text": "", "logprobs": None}

    def whole(self, result: Result) -> Json:
        return {"text": self._echoed + result.text, "logprobs": self._logprobs(result.logprobs)}

    def _logprobs(self, entries: list[Logprob] | None) -> Json | None:
        if entries is None:
            return None
        offsets, tops = [], []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry.piece)  # the characters that it starts
            top: dict[str, float] = {}
            for candidate in (*entry.top, entry):  # of tokens with one spelling, the likeliest stays
                top.setdefault(_legacy_token(candidate), _finite(candidate))
            tops.append(top)
        return {
            "tokens": [_legacy_token(entry) for entry in entries],
            "token_logprobs": [_finite(entry) for entry in entries],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


def _call_delta(call: ToolCallDelta) -> Json:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def token_logprobs(entries: list[Logprob]) -> list[Json]:
    def described(entry: Logprob) -> Json:
        return {"token": entry.text, "logprob": _finite(entry), "bytes": list(entry.piece)}

    return [described(entry) | {"top_logprobs": list(map(described, entry.top))} for entry in entries]


def _chat_logprobs(entries: list[Logprob] | None) -> Json | None:
    return None if entries is None else {"content": token_logprobs(entries), "refusal": None}


def _legacy_token(entry: Logprob) -> str:
    try:
        return entry.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.piece)


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _IMPOSSIBLE else _IMPOSSIBLE
