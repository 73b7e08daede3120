"""What a syntax of arguments provides, and the commonest: a JSON object."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from localspec.grammar.lark import Lark
from localspec.text.calls.parameters import Parameters
from localspec.text.markup import Markers
from localspec.text.scanner import Reading, Scanner, Sink

ArgumentReader = Callable[[Scanner, Sink], Reading[None]]  # passes on the arguments as JSON text

_PLAIN_RUN = re.compile(r'[^"\\]+')


class Arguments(Protocol):
    """How a family of models writes the arguments of a call.

    It may also have `write(arguments) -> str`, which is needed if a template does not write past calls.
    """

    def grammar(self, lark: Lark, parameters: Parameters) -> tuple[str, ArgumentReader]:
        """The expression for one function's arguments, and the reader of what it allows."""


class Json:
    def __init__(self, markers: Markers) -> None:
        pass

    def grammar(self, lark: Lark, parameters: Parameters) -> tuple[str, ArgumentReader]:
        return lark.rule(parameters.json()), read_object

    def write(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)


def escaped(sink: Sink) -> Sink:
    """A sink for the inside of a JSON string."""
    return lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1])


def read_object(scanner: Scanner, sink: Sink, quote: str | None = None) -> Reading[None]:
    """Read the next object as JSON. With `quote`, strings may stand between two of it, and keys bare."""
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


def read_until(scanner: Scanner, sink: Sink, end: str) -> Reading[None]:
    """Pass on JSON text up to `end`, which may also occur in its strings."""
    while (yield from scanner.until([end, '"'], sink)) != end:
        scanner.text = '"' + scanner.text
        yield from _read_string(scanner, sink)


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
