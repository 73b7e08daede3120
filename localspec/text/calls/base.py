"""What a format of tool calls provides, and the reading of JSON that the formats share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from localspec.config.tools import Function
from localspec.grammar.lark import Lark, Marker, marker
from localspec.text.messages import Message
from localspec.text.scanner import Reading, Scanner, Sink

ArgumentReader = Callable[[Scanner, Sink], Reading[None]]  # passes on the arguments as JSON text

_PLAIN_RUN = re.compile(r'[^"\\]+')


class CallFormat(ABC):
    """How a family of models writes tool calls: a grammar, and readers for what it allows.

    The grammar fixes all text after the opening marker, so a reader may skip what it does not need.
    """

    opener: Marker
    around_name: tuple[str, str]

    @abstractmethod
    def call(self, lark: Lark, function: Function) -> tuple[str, ArgumentReader]:
        """The expression for one call of this function, and the reader of its arguments."""

    @abstractmethod
    def calls(self, lark: Lark, call: str, several: bool) -> str:
        """The expression for the rest of the reply after the opening marker."""

    def bare_beginnings(self, functions: Sequence[Function]) -> list[str]:
        """If calls can only be the whole reply: how that may begin when the marker is left out."""
        return []

    def arranged(self, messages: list[Message]) -> list[Message]:
        """The conversation as this format's templates need it."""
        return messages

    def missing_end(self, prompt_end: str) -> str:
        """What the template should have written after this end of a prompt."""
        return ""


def tagged_calls(call: str, several: bool, opener: Marker, closer: Marker) -> str:
    """Calls that each stand on lines of their own between two tags."""
    one = f'"\\n" {call} "\\n" {marker(closer)}'
    return f'{one} ("\\n"? {marker(opener)} {one})* "\\n"?' if several else one


def escaped(sink: Sink) -> Sink:
    """A sink for the inside of a JSON string."""
    return lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])


def read_object(
    scanner: Scanner, sink: Sink, quote: str | None = None, opened: bool = False
) -> Reading[None]:
    """Read the next object as JSON. With `quote`, strings may stand between two of it, and keys bare."""
    if not opened:
        yield from scanner.until(["{"])
    sink("{")
    open_brackets, at_key = ["{"], True
    while open_brackets:
        character = yield from scanner.peek()
        if quote and (yield from scanner.take(quote)):
            sink('"')
            yield from scanner.until([quote], escaped(sink))
            sink('"')
        elif character == '"':
            yield from _read_string(scanner, sink)
        elif at_key and character not in " }":
            sink(json.dumps((yield from scanner.before(":")), ensure_ascii=False) + ":")
        else:
            scanner.skip(1)
            sink(character)
            if character in "{[":
                open_brackets.append(character)
            elif character in "}]":
                open_brackets.pop()
            if character != " ":
                at_key = character in "{," and open_brackets[-1] == "{"
            continue
        at_key = False


def _read_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    scanner.skip(1)
    sink('"')
    after_backslash = False
    while True:
        character = yield from scanner.peek()
        run = None if after_backslash else _PLAIN_RUN.match(scanner.text)
        piece = run[0] if run else character
        scanner.skip(len(piece))
        sink(piece)
        if piece == '"' and not after_backslash:
            return
        after_backslash = piece == "\\" and not after_backslash
