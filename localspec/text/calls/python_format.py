"""LFM2's arguments: `(key="value", other=[True, None])`, as in a call in Python."""

import json
import re
from collections.abc import Mapping
from typing import Any

from localspec.grammar.lark import Lark, literal
from localspec.text.calls.arguments import ArgumentReader, escaped, read_object
from localspec.text.calls.parameters import Parameters, listed_arguments
from localspec.text.calls.values import Values
from localspec.text.markup import Markers
from localspec.text.scanner import Reading, Scanner, Sink

_WORD = re.compile(r"[\w.+-]*", re.ASCII)
_PLAIN_RUN = re.compile(r"""[^"'\\]*""")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = r"""\\[\\'"nrtbf]|\\u[0-9a-ce-fA-CE-F][0-9a-fA-F]{3}"""  # none of half a character


class Python:
    def __init__(self, markers: Markers) -> None:
        pass

    def grammar(self, lark: Lark, parameters: Parameters) -> tuple[str, ArgumentReader]:
        listed = listed_arguments(parameters)
        if listed is None or not all(name and _WORD.fullmatch(name) for name, _, _ in listed):
            return f'"(**" {lark.rule(parameters.json())} ")"', read_object
        values = _Values(lark, parameters)
        each = [
            (f"{literal(name + '=')} {values.rule(schema)}", required) for name, schema, required in listed
        ]
        return f'"(" {lark.any_order(each, values.comma)} ")"', _read

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "(" + ", ".join(f"{key}={_spelt(value)}" for key, value in arguments.items()) + ")"


def _spelt(value: object) -> str:
    return repr(value) if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False)


def _quoted(text: str) -> list[str]:
    double = json.dumps(text, ensure_ascii=False)
    return [double, *([f"'{text}'"] if double[1:-1] == text and "'" not in text else [])]


class _Values(Values):
    comma = '"," " "?'
    any_key = r"""/("[^"\\\n]*"|'[^'\\\n]*'):/ " "?"""

    def scalar(self, value: object) -> str:
        spellings = _quoted(value) if isinstance(value, str) else {_spelt(value): 0, json.dumps(value): 0}
        return " | ".join(map(literal, spellings))

    def string(self, shortest: int, longest: int | None) -> str:
        count = f"{{{shortest},{'' if longest is None else longest}}}"
        return self._lark.terminal(" | ".join(rf"/{q}([^{q}\\]|{_ESCAPE}){count}{q}/" for q in "\"'"))

    def key(self, name: str) -> str:
        return f'({" | ".join(literal(each + ":") for each in _quoted(name))}) " "?'


def _read(scanner: Scanner, sink: Sink) -> Reading[None]:
    yield from scanner.until(["("])
    sink("{")
    while True:
        word = yield from scanner.run(_WORD)
        character = scanner.text[0]
        scanner.skip(1)
        if character == "=":
            sink(f'"{word}": ')
            continue
        sink(_CONSTANTS.get(word, word))
        if character == ")":
            sink("}")
            return
        if character in "\"'":
            yield from _read_string(scanner, sink, character)
        else:
            sink(character)


def _read_string(scanner: Scanner, sink: Sink, quote: str) -> Reading[None]:
    sink('"')
    while True:
        character = yield from scanner.peek()
        run = _PLAIN_RUN.match(scanner.text)
        piece = (run and run[0]) or character
        scanner.skip(len(piece))
        if piece == quote:
            sink('"')
            return
        if piece == "\\":
            following = yield from scanner.peek()
            scanner.skip(1)
            sink("'" if following == "'" else piece + following)
        else:
            escaped(sink)(piece)
