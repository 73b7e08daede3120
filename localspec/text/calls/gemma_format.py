"""Gemma 4: `call:name{key:value}`, like JSON with bare keys and with strings between two `<|"|>`."""

import json
import re
from functools import partial
from typing import Any

from localspec.config.tools import Function
from localspec.grammar.lark import Lark, Marker, characters, literal, marker
from localspec.text.calls.base import ArgumentReader, CallFormat, read_object
from localspec.text.calls.schema import Parameters, Schema, bounds, members, scalars
from localspec.text.scanner import Markers

_KEY = r"[\w.$@-]+"
_MOST_RULES = 400  # llguidance follows one rule into the next on the native stack
_ANYTHING: list[dict[str, Any]] = [
    {"enum": [None, True, False]},
    *({"type": t} for t in ("string", "number", "array", "object")),
]


class Gemma(CallFormat):
    around_name = ("call:", "{")

    def __init__(self, markers: Markers) -> None:
        self.opener, self._closer = markers("<|tool_call>"), markers("<tool_call|>")
        self._quote = markers('<|"|>')

    def calls(self, lark: Lark, call: str, several: bool) -> str:
        one = f"{call} {marker(self._closer)}"
        return f"{one} ({marker(self.opener)} {one})*" if several else one

    def call(self, lark: Lark, function: Function) -> tuple[str, ArgumentReader]:
        arguments = _Values(lark, Parameters(function), self._quote).arguments()
        reader = partial(read_object, quote=self._quote.symbol, opened=True)
        return f"{literal('call:' + function['name'])} {arguments}", reader

    def missing_end(self, prompt_end: str) -> str:
        # After a turn with both text and calls, the template closes the turn and opens no other.
        return "<|turn>model\n" if prompt_end.endswith("<turn|>\n") else ""


class _Values:
    """Rules for the values of one function. Each schema gets its name first, since it may contain itself."""

    def __init__(self, lark: Lark, parameters: Parameters, quote: Marker) -> None:
        self._lark, self._parameters, self._quote = lark, parameters, quote
        self._names: dict[int, str] = {}
        self._todo: list[Schema] = []
        self._members = 0

    def arguments(self) -> str:
        name = self._name(self._parameters.root)
        for schema in self._todo:  # which grows meanwhile
            branches = self._parameters.branches(schema)
            written = [
                (branch, self._branch(branch)) for branch in (_ANYTHING if {} in branches else branches)
            ]
            choices = [expression for _, expression in written if expression]
            if (others := [branch for branch, expression in written if not expression]) or not choices:
                choices.append(self._lark.rule(self._parameters.json({"anyOf": others})))
            self._lark.define(self._names[id(schema)], " | ".join(choices))
        return name

    def _name(self, schema: Schema) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._lark.new_name()
            self._todo.append(schema)
        return self._names[id(schema)]

    def _branch(self, branch: dict[str, Any]) -> str | None:
        """None if it has to be written as JSON."""
        if (fixed := scalars(branch)) and not any(self._quote.text in str(item) for item in fixed):
            return " | ".join(map(self._scalar, fixed))
        if lengths := bounds(branch, "string"):
            return self._string(*lengths)
        if len(self._todo) + self._members > _MOST_RULES:
            return None
        if (counts := bounds(branch, "array")) and branch.get("items") is not False:
            return _sequence("[]", self._name(branch.get("items", True)), *counts)
        if (listed := members(branch)) is not None:
            return self._object(listed)
        if branch.get("type") == "object" and branch.keys() <= {"type", "additionalProperties"}:
            values = branch.get("additionalProperties", True)
            return None if values is False else _sequence("{}", f"/{_KEY}:/ {self._name(values)}", 0, None)
        return None

    def _scalar(self, value: object) -> str:
        if not isinstance(value, str):
            return literal(json.dumps(value))
        if self._quote.token is None:
            return literal(self._quote.text + value + self._quote.text)
        return f"{marker(self._quote)} {literal(value) if value else ''} {marker(self._quote)}"

    def _string(self, shortest: int, longest: int | None) -> str:
        quote = marker(self._quote)
        if self._quote.token is None:
            return self._lark.enclosed(self._quote.text, shortest, longest, quote)
        inside = self._lark.terminal(characters(max(shortest, 1), longest)) if longest != 0 else '""'
        return f"{quote} {inside}{'' if shortest else '?'} {quote}"

    def _object(self, listed: list[tuple[str, Schema, bool]]) -> str:
        """The template sorts the keys, so the model expects to write them in that order."""
        self._members += len(listed)
        first = rest = '""'  # the properties from here on, when none was written yet and when one was
        for name, schema, required in sorted(listed, key=lambda member: member[0].lower(), reverse=True):
            key = name if re.fullmatch(_KEY, name) else json.dumps(name, ensure_ascii=False)
            member = f"{literal(key + ':')} {self._name(schema)}"
            first = self._lark.rule(f"{member} {rest}", *([] if required else [first]))
            rest = self._lark.rule(f'("," {member}){"" if required else "?"} {rest}')
        return f'"{{" {first} "}}"'


def _sequence(brackets: str, item: str, least: int, most: int | None) -> str:
    more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
    inside = "" if most == 0 else f"({item} {more}){'' if least else '?'}"
    return f'"{brackets[0]}" {inside} "{brackets[1]}"'
