"""Sorts a reply's tokens into its text, reasoning and tool calls."""

import secrets
from collections.abc import Mapping, Sequence

from localspec.decode.result import ToolCall, ToolCallDelta
from localspec.text.reply import ReplyParser
from localspec.text.stream import TextStream


class Transcript:
    """A reply's text, reasoning and tool calls. Without a parser all is text. Only text has stop strings."""

    def __init__(
        self, stops: Sequence[str], parser: ReplyParser | None, control_ids: Mapping[str, int]
    ) -> None:
        self._stopping = {  # the control tokens that a stop string spells, or begins to
            token: text
            for text, token in control_ids.items()
            if any(text in stop or (len(stop) > 1 and text.startswith(stop)) for stop in stops)
        }
        self._stream, self._parser = TextStream(stops), parser
        self.text = self.reasoning = ""
        self._calls: list[tuple[str, str, list[str]]] = []

    @property
    def stopped(self) -> bool:
        return self._stream.stopped

    @property
    def stop_text(self) -> str | None:
        return self._stream.stop_text

    def push(self, token: int, piece: bytes, final: bool) -> tuple[str, str, list[ToolCallDelta]]:
        """What this token adds to the text, the reasoning and the calls."""
        text = reasoning = ""
        deltas: dict[int, ToolCallDelta] = {}
        parser = self._parser
        ends_thought = parser and parser.is_thinking and parser.is_marker(token)
        if parser is None:
            text = self._stream.push(piece)
        for kind, part in parser.push(token, piece, final) if parser else ():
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
        if token in self._stopping and not ends_thought:
            text += self._stream.push_control(self._stopping[token])
        if final:
            text += self._stream.flush()
        self.text += text
        self.reasoning += reasoning
        return text, reasoning, list(deltas.values())

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(identity, name, "".join(parts)) for identity, name, parts in self._calls]
