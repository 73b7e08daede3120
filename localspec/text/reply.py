"""The shape of a chat reply: one description gives both its grammar and its parser, so the two agree."""

import codecs
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from localspec.config.tools import Function
from localspec.grammar.lark import SOME, Lark, literal
from localspec.text.calls.base import ArgumentReader, CallFormat
from localspec.text.dialect import Thinking
from localspec.text.scanner import Reading, Scanner, Sink

_SYMBOLS = re.compile("[\ud800-\udfff]")


class Part(NamedTuple):
    kind: str  # "text", "reasoning", "call" (with the function's name) or "arguments"
    text: str


class Calling(NamedTuple):
    """The calls that a reply may make."""

    format: CallFormat
    functions: Sequence[Function]
    required: bool
    several: bool


class ReplyParser:
    """A reader of one reply: reasoning, if there is any, then text, then calls.

    `thinking` is None if the reply cannot reason, and `opened` if the prompt has begun the block.
    `answer` is the Lark expression of a response format. `symbols` stand for control tokens that are markers.
    """

    def __init__(
        self,
        symbols: Mapping[int, str],
        thinking: Thinking | None,
        opened: bool,
        calling: Calling | None,
        answer: str | None,
    ) -> None:
        self._symbols, self._thinking, self._opened, self._calling = symbols, thinking, opened, calling
        self._readers: dict[str, ArgumentReader] = {}
        self._bare: list[str] = []
        self._text_first = False  # whether text may come before a call
        self.grammar = self._grammar(answer) if calling or answer else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._reading = self._read()

    def push(self, token: int, piece: bytes, final: bool) -> list[Part]:
        """Add a token and return what is now certain. `final` says that no more will come."""
        symbol = self._symbols.get(token, "")
        self._scanner.text += self._decoder.decode(piece, final or bool(symbol)) + symbol
        self._scanner.ended = final
        next(self._reading)
        parts, self._parts = self._parts, []
        return parts

    def _grammar(self, answer: str | None) -> str:
        lark = Lark()
        body = self._with_calls(lark, self._calling, answer) if self._calling else lark.rule(str(answer))
        if not (thinking := self._thinking):
            return lark.text(body)
        thought = f"{lark.through(thinking.closer)} {literal(thinking.gap)}"
        return lark.text(
            f"{thought} {body}" if self._opened else f"({lark.at_once(thinking.opener)} {thought})? {body}"
        )

    def _with_calls(self, lark: Lark, calling: Calling, answer: str | None) -> str:
        form, each = calling.format, []
        for function in calling.functions:
            expression, self._readers[function["name"]] = form.call(lark, function)
            each.append(expression)
        calls = lark.rule(form.calls(lark, lark.rule(*each), calling.several))
        bare = form.bare_beginnings(calling.functions)
        # A bare call could not be told from a JSON answer, so with a response format it needs its marker.
        self._bare = bare if calling.required or not answer else []
        self._text_first = not (calling.required or answer or bare)
        opener = lark.through(form.opener) if self._text_first else lark.at_once(form.opener)
        choices = [f"{opener}{'?' if self._bare else ''} {calls}"]
        if not calling.required:
            choices.append(lark.rule(answer) if answer else f"{SOME}?")
        return lark.rule(*choices)

    def _read(self) -> Reading[None]:
        """Never returns: at the end of the reply it is left waiting."""
        scanner, thinking, calling = self._scanner, self._thinking, self._calling
        if thinking and (self._opened or (yield from scanner.take(thinking.opener.symbol))):
            if thinking.label and not self._opened:
                yield from scanner.take(thinking.label)
            reasoning = _Trimmed(self._sink("reasoning"), start=True)
            yield from scanner.until([thinking.closer.symbol], reasoning, flush=True)
            for line_break in thinking.gap:
                yield from scanner.take(line_break)
        text = self._sink("text")
        if calling and self._text_first:
            trimmed = _Trimmed(text, start=False)
            for _ in scanner.until([calling.format.opener.symbol], trimmed, flush=True):
                if scanner.ended:
                    text(trimmed.held)
                yield
        elif not calling or not (yield from scanner.starts([calling.format.opener.symbol, *self._bare])):
            yield from scanner.until([], text)
        assert calling
        before, after = calling.format.around_name
        while True:
            yield from scanner.until([before])
            name = yield from scanner.before(after)
            self._parts.append(Part("call", name))
            yield from self._readers[name](scanner, self._sink("arguments"))

    def _sink(self, kind: str) -> Sink:
        def add(text: str) -> None:
            if text := _SYMBOLS.sub("", text):  # a control token out of place adds nothing, as elsewhere
                self._parts.append(Part(kind, text))

        return add


class _Trimmed:
    """A sink that holds back white space until more text follows, and drops it at the `start`."""

    def __init__(self, sink: Sink, start: bool) -> None:
        self._sink, self._start = sink, start
        self.held = ""

    def __call__(self, text: str) -> None:
        text = _SYMBOLS.sub("", text)
        if self._start:
            text = text.lstrip()
            self._start = not text
        if kept := text.rstrip():
            self._sink(self.held + kept)
            self.held = ""
        self.held += text[len(kept) :]
