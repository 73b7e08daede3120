"""Collects a reply's text, reasoning and tool calls, a token at a time."""

import secrets
from collections.abc import Iterable

from localspec.decode.result import ToolCall, ToolCallDelta
from localspec.text.reply import ReplyParser
from localspec.text.stream import TextStream


class Transcript:
    """Without a parser, everything is text. Stop strings are looked for only in the text."""

    def __init__(self, stops: Iterable[str], parser: ReplyParser | None) -> None:
        self._stream, self._parser = TextStream(stops), parser
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[str, str, list[str]]] = []

    @property
    def stopped(self) -> bool:
        return self._stream.stopped

    def push(self, token: int, piece: bytes, final: bool) -> tuple[str, str, list[ToolCallDelta]]:
        """What this token adds to the text, the reasoning and the calls."""
        text = reasoning = ""
        deltas: dict[int, ToolCallDelta] = {}
        if self._parser is None:
            text = self._stream.push(piece)
        for kind, part in self._parser.push(token, piece, final) if self._parser else ():
            index = len(self._calls) - 1
            if self.stopped:
                break
            if kind == "text":
                text += self._stream.push(part.encode())
            elif kind == "reasoning":
                reasoning += part
            elif kind == "call":
                text += self._stream.flush()  # no text follows a call
                self._calls.append((f"call_{secrets.token_hex(12)}", part, []))
                deltas[index + 1] = ToolCallDelta(index + 1, self._calls[-1][0], part, "")
            else:
                self._calls[-1][2].append(part)
                so_far = deltas.get(index) or ToolCallDelta(index, None, None, "")
                deltas[index] = ToolCallDelta(index, so_far.id, so_far.name, so_far.arguments + part)
        if final:
            text += self._stream.flush()
        self._text.append(text)
        self._reasoning.append(reasoning)
        return text, reasoning, list(deltas.values())

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(identity, name, "".join(parts)) for identity, name, parts in self._calls]
