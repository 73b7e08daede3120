"""The shape of a chat reply: one description gives both its grammar and its parser, so the two agree."""

import codecs
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from localspec.config.tools import Function
from localspec.grammar.lark import SOME, Lark, literal
from localspec.text.calls.syntax import CallFormat, Calls, Entry
from localspec.text.markup import SPACE
from localspec.text.reasoning import Stage, Thinking
from localspec.text.scanner import Reading, Scanner, Sink

_SYMBOLS = re.compile("[\ud800-\udfff]")
_MOST_NOISE = 4  # tags before an answer or a call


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

    `thinking` is None if the reply cannot reason, and `stage` says where the prompt has left the block.
    `answer` is the Lark expression of a response format. `symbols` stand for control tokens that are markers.
    """

    def __init__(
        self,
        symbols: Mapping[int, str],
        thinking: Thinking | None,
        stage: Stage,
        calling: Calling | None,
        answer: str | None,
    ) -> None:
        self._symbols, self._thinking, self._stage, self._answer = symbols, thinking, stage, answer
        self._noise = thinking.noise if thinking else []
        self._required = bool(calling and calling.required)
        lark = Lark()
        self._calls = Calls(lark, calling.format, calling.functions, calling.several) if calling else None
        self._entries: list[Entry] = []  # into calls, from the text
        self._text_first = False  # whether text may come before a call
        if self._calls:
            self._text_first = not (self._required or answer or self._calls.bare)
            # A bare call could not be told from a JSON answer, so with a response format it needs its marker.
            self._entries = self._calls.entries + (self._calls.bare if self._required or not answer else [])
        # Where the first characters decide what a reply is, the grammar and the parser must skip the same.
        self._at_once = bool(answer or calling) and not (self._text_first or self._required)
        self.grammar = lark.text(self._start(lark)) if calling or answer else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._before_calls = _Trimmed(self._sink("text"), start=False)
        self.is_thinking = bool(thinking) and stage in (Stage.OPENED, Stage.INSIDE)
        self._reading = self._read()

    def push(self, token: int, piece: bytes, final: bool) -> list[Part]:
        """Add a token and return what is now certain. `final` says that no more will come."""
        symbol = self._symbols.get(token, "")
        self._scanner.text += self._decoder.decode(piece, final or bool(symbol)) + symbol
        self._scanner.ended = final
        next(self._reading)
        if final:
            self._sink("text")(self._before_calls.held)
        parts, self._parts = self._parts, []
        return parts

    def is_marker(self, token: int) -> bool:
        return token in self._symbols

    @property
    def inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def closing(self) -> str:
        """While it `is_thinking`: the text that ends the thought from here, and leads to the answer."""
        assert self._thinking
        block, closer, held = self._thinking.block, self._thinking.closer, self._scanner.text
        if held and closer.symbol.startswith(held):
            texts = {part.symbol: part.text for part in closer.parts}
            rest = "".join(texts.get(each, each) for each in closer.symbol[len(held) :])
        else:
            rest = "\n" * bool(block.gap) + block.closer
        return rest + block.gap + block.turn + ("" if self._calls else block.lead)

    def _start(self, lark: Lark) -> str:
        body, thinking, calls = self._body(lark), self._thinking, self._calls
        if not thinking or self._stage is Stage.OVER:
            return body
        gap = literal(thinking.block.gap) if self._at_once else ""
        if self._stage is Stage.BARRED:
            ways = [f"{literal(thinking.block.label)} {SPACE} {thinking.closer.expression} {gap} {body}"]
        else:
            ways = [f"{thinking.closer.through(lark)} {gap} {body}"]
            late = f"({SPACE} {thinking.closer.expression} {SPACE})?" if calls and calls.several else ""
            ways += [f"{way.tag.through(lark)} {way.rest} {late}" for way in (calls.early if calls else ())]
        if self._stage in (Stage.OPENED, Stage.INSIDE):
            return lark.rule(*ways)
        opener = lark.rule(*(tag.at_once(lark) for tag in thinking.openers))
        return f"{opener} {lark.rule(*ways)} | {body}"

    def _body(self, lark: Lark) -> str:
        """What follows the reasoning."""
        if self._text_first:
            noise = [tag.through(lark) for tag in self._noise if not tag.is_text]  # text needs no leave
            choices = [f"{way.tag.through(lark)} {way.rest}" for way in self._entries]
        else:
            noise = [tag.at_once(lark) for tag in self._noise]
            space = SPACE if self._required else ""
            choices = [f"{space} {way.tag.at_once(lark)} {way.rest}" for way in self._entries]
        if not self._required:
            choices.append(lark.rule(self._answer) if self._answer else f"{SOME}?")
        return (
            f"{lark.rule(*noise)}{{0,{_MOST_NOISE}}} {lark.rule(*choices)}" if noise else lark.rule(*choices)
        )

    def _read(self) -> Reading[None]:
        """Never returns: at the end of the reply it is left waiting."""
        entry = (yield from self._read_reasoning()) or (yield from self._read_text())
        assert self._calls
        yield from self._calls.read(
            entry, self._scanner, lambda name: self._parts.append(Part("call", name)), self._sink("arguments")
        )

    def _read_reasoning(self) -> Reading[Entry | None]:
        """Returns the entry of a call that cuts the reasoning short."""
        scanner, thinking, stage = self._scanner, self._thinking, self._stage
        if not thinking or stage is Stage.OVER:
            return None
        if stage in (Stage.BEFORE, Stage.BARRED):
            if not (opener := (yield from scanner.starts([tag.symbol for tag in thinking.openers]))):
                return None
            scanner.skip(len(opener))
            if thinking.block.label:
                yield from scanner.take(thinking.block.label)
        early = {way.tag.symbol: way for way in self._calls.early} if self._calls else {}
        reasoning = _Trimmed(self._sink("reasoning"), start=stage is not Stage.INSIDE)
        self.is_thinking = True
        end = yield from scanner.until([thinking.closer.symbol, *early], reasoning, flush=True)
        self.is_thinking = False
        if end in early:
            return early[end]
        for line_break in thinking.block.gap if self._at_once else "\n\n":
            yield from scanner.take(line_break)
        return None

    def _read_text(self) -> Reading[Entry]:
        scanner, text = self._scanner, self._sink("text")
        entries = {way.tag.symbol: way for way in self._entries}
        noise = [tag.symbol for tag in self._noise]
        if self._required:
            return entries[(yield from scanner.until(list(entries)))]
        if self._at_once:  # a call can only be the whole reply
            left = _MOST_NOISE
            while found := (yield from scanner.starts([*entries, *(noise if left else ())])):
                scanner.skip(len(found))
                left -= 1
                if found in entries:
                    return entries[found]
            yield from scanner.until([], text)
        sink = self._before_calls if entries else text
        while True:
            if (found := (yield from scanner.until([*entries, *noise], sink, flush=True))) in entries:
                self._before_calls.held = ""
                return entries[found]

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
