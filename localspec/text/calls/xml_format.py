"""Qwen3.5, Qwen3.6 and Nemotron 3: `<function=name>`, then each argument between `<parameter=key>` tags.

A string is written as it is, so only the schema tells whether `5` is a number or a string.
"""

import json
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from localspec.config.tools import Function
from localspec.grammar.lark import Lark, literal
from localspec.text.calls.base import ArgumentReader, CallFormat, escaped, read_object, tagged_calls
from localspec.text.calls.schema import Parameters, Schema, bounds, members, scalars
from localspec.text.scanner import Markers, Reading, Scanner, Sink

_TAG = "</parameter>"
_END = "\n" + _TAG
_NUMBERS: dict[str, tuple[type, ...]] = {"integer": (int,), "number": (int, float)}
_NOT_STRINGS = (type(None), bool, int, float, list, dict)


@dataclass
class _Value:
    """How to read one parameter."""

    fixed: dict[str, Any] = field(default_factory=dict)  # by its spelling, with the end tag
    raw: bool = False  # whether any other value is a string as it is; otherwise it is JSON
    rather: tuple[type, ...] = ()  # a raw value that is JSON of these types is read as that


class Xml(CallFormat):
    around_name = ("<function=", ">\n")

    def __init__(self, markers: Markers) -> None:
        self.opener, self._closer = markers("<tool_call>"), markers("</tool_call>")

    def calls(self, lark: Lark, call: str, several: bool) -> str:
        return tagged_calls(call, several, self.opener, self._closer)

    def call(self, lark: Lark, function: Function) -> tuple[str, ArgumentReader]:
        head, parameters = literal(function["name"].join(self.around_name)), Parameters(function)
        branches = parameters.branches(parameters.root)
        listed = members(branches[0]) if len(branches) == 1 else None
        if listed is None or any(">" in name for name, _, _ in listed):
            return f'{head} {lark.rule(parameters.json())} "\\n</function>"', read_object
        parts, values = [], {}
        for name, schema, required in listed:
            expression, values[name] = _value(lark, parameters, schema)
            tag = literal(f"<parameter={name}>\n")
            parts.append(lark.rule(f'{tag} {expression} "\\n"') + ("" if required else "?"))
        return " ".join([head, *parts, '"</function>"']), partial(_read, values)


def _value(lark: Lark, parameters: Parameters, schema: Schema) -> tuple[str, _Value]:
    """The expression for a value and its end tag."""
    value, others = _Value(), []
    for branch in parameters.branches(schema):
        fixed = scalars(branch)
        if fixed is None or any("\n" in str(item) or _TAG in str(item) for item in fixed):
            others.append(branch)
            continue
        for item in fixed:  # templates print True and None as Python does, and models copy them
            for spelling in [item] if isinstance(item, str) else [json.dumps(item), str(item)]:
                value.fixed[spelling + _END] = item
    choices = [lark.terminal(" | ".join(map(literal, value.fixed)))] if value.fixed else []

    lengths = [found for branch in others if (found := bounds(branch, "string"))]
    numbers = [kind for kind in _NUMBERS if {"type": kind} in others]
    if {} in others:
        value.raw, value.rather, lengths = True, _NOT_STRINGS, [(0, None)]
    elif lengths and len(lengths) + len(numbers) == len(others):
        value.raw, value.rather = True, tuple(cls for kind in numbers for cls in _NUMBERS[kind])
    if value.raw:
        choices += [lark.enclosed("", *limits, f'"\\n"? {literal(_TAG)}') for limits in lengths]
    elif others or not choices:
        choices.append(f"{lark.rule(parameters.json({'anyOf': others}))} {literal(_END)}")
    return lark.rule(*choices), value


def _read(values: dict[str, _Value], scanner: Scanner, sink: Sink) -> Reading[None]:
    sink("{")
    separator = ""
    while (yield from scanner.until(["<parameter=", "</function>"])) != "</function>":
        name = yield from scanner.before(">\n")
        sink(f"{separator}{json.dumps(name, ensure_ascii=False)}: ")
        yield from _read_value(values[name], scanner, sink)
        separator = ", "
    sink("}")


def _read_value(value: _Value, scanner: Scanner, sink: Sink) -> Reading[None]:
    if spelling := (yield from scanner.starts(list(value.fixed))):
        scanner.skip(len(spelling))
        sink(json.dumps(value.fixed[spelling], ensure_ascii=False))
    elif not value.raw:
        yield from scanner.until([_END], sink)
    elif value.rather:
        parts: list[str] = []
        yield from scanner.until([_END, _TAG], parts.append)
        text = "".join(parts)
        sink(text.strip() if _is_json(text, value.rather) else json.dumps(text, ensure_ascii=False))
    else:
        sink('"')
        yield from scanner.until([_END, _TAG], escaped(sink))
        sink('"')


def _is_json(text: str, types: tuple[type, ...]) -> bool:
    try:
        return type(json.loads(text, parse_constant=int)) in types  # int refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
