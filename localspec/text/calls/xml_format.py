"""Arguments that each stand between tags, such as Qwen3.5's `<parameter=key>` and GLM's `<arg_key>`.

A string is written as it is, so only the schema tells whether `5` is a number or a string.
"""

import json
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from localspec.grammar.lark import Lark, characters, literal
from localspec.text.calls.arguments import ArgumentReader, escaped, read_object, read_until
from localspec.text.calls.parameters import Parameters, Schema, bounds, listed_arguments, scalars
from localspec.text.markup import BLANKS, SPACE, Markers, Tag
from localspec.text.scanner import Reading, Scanner, Sink

_NUMBERS: dict[str, tuple[type, ...]] = {"integer": (int,), "number": (int, float)}
_CDATA = re.compile(r"<!\[CDATA\[(.+)\]\]>", re.DOTALL)
_NOT_STRINGS = (type(None), bool, int, float, list, dict)


@dataclass
class _Value:
    """How to read one parameter."""

    fixed: dict[str, Any] = field(default_factory=dict)  # by its spelling, with the end tag
    raw: bool = False  # whether any other value is a string as it is; otherwise it is JSON
    rather: tuple[type, ...] = ()  # a raw value that is JSON of these types is read as that


class Xml:
    """`pattern` is one argument, with `$key` and `$value`. `pad` stands on both sides of the value.

    With `cdata`, a string may be wrapped in a CDATA section.
    """

    def __init__(self, pattern: str, markers: Markers, pad: str = "", cdata: bool = False) -> None:
        self._cdata = cdata
        before, _, rest = pattern.partition("$key")
        between, _, end = rest.partition("$value")
        self._before, self._between = markers.frame(before), markers.frame(between)
        self._pad, self._end = pad, markers(end)
        # The end tag's text, up to its first control token, shares a lexeme with the value.
        is_text = self._end.parts[0].token is None
        self._lead = pad + (self._end.parts[0].text if is_text else "")
        self._rest = Tag(*self._end.parts[is_text:]).expression

    def grammar(self, lark: Lark, parameters: Parameters) -> tuple[str, ArgumentReader]:
        listed = listed_arguments(parameters)
        if listed is None or any(self._between.text[0] in name for name, _, _ in listed):
            return lark.rule(parameters.json()), read_object
        each, values = [], {}
        for name, schema, required in listed:
            expression, values[name] = self._value(lark, parameters, schema)
            key = f"{self._before.expression} {literal(name)} {self._between.expression}"
            each.append((lark.rule(f"{key} {literal(self._pad)} {expression}"), required))
        return lark.any_order(each, SPACE), partial(self._read, values)

    def _value(self, lark: Lark, parameters: Parameters, schema: Schema) -> tuple[str, _Value]:
        """The expression for a value and its end tag."""
        value, others, spellings = _Value(), [], []
        for branch in parameters.branches(schema):
            fixed = scalars(branch)
            if fixed is None or any("\n" in str(item) or self._end.text in str(item) for item in fixed):
                others.append(branch)
                continue
            for item in fixed:  # templates print True and None as Python does, and models copy them
                for spelling in [item] if isinstance(item, str) else [json.dumps(item), str(item)]:
                    value.fixed[spelling + self._pad + self._end.symbol] = item
                    spellings.append(literal(spelling + self._lead))
        choices = [f"({' | '.join(dict.fromkeys(spellings))}) {self._rest}"] if spellings else []

        lengths = [found for branch in others if (found := bounds(branch, "string"))]
        numbers = [kind for kind in _NUMBERS if {"type": kind} in others]
        if {} in others:
            value.raw, value.rather, lengths = True, _NOT_STRINGS, [(0, None)]
        elif lengths and len(lengths) + len(numbers) == len(others):
            value.raw, value.rather = True, tuple(cls for kind in numbers for cls in _NUMBERS[kind])
        if value.raw:
            choices += [self._raw(lark, *limits) for limits in lengths]
        elif others or not choices:
            as_json = lark.rule(parameters.json({"anyOf": others}))
            choices.append(f"{as_json} {literal(self._lead)} {self._rest}")
        return lark.rule(*choices), value

    def _raw(self, lark: Lark, shortest: int, longest: int | None) -> str:
        if self._end.is_text:
            pad = f"{literal(self._pad)}? " if self._pad else ""
            return lark.enclosed("", shortest, longest, pad + self._end.expression)
        lead = literal(self._lead)
        texts = [lark.terminal(f"{characters(1, longest)} {lead}")] if longest != 0 else []
        return f"({' | '.join(texts + [lead] * (not shortest))}) {self._rest}"

    def _read(self, values: dict[str, _Value], scanner: Scanner, sink: Sink) -> Reading[None]:
        sink("{")
        separator, after_key = "", self._between.tags[0]
        while True:
            yield from scanner.run(BLANKS)
            if not (yield from scanner.sees(self._before.tags[0].symbol)):
                break
            yield from self._before.read(scanner)
            name = yield from scanner.before(after_key.symbol)
            sink(f"{separator}{json.dumps(name, ensure_ascii=False)}: ")
            yield from self._between.after(after_key).read(scanner)
            yield from scanner.take(self._pad)
            yield from self._read_value(values[name], scanner, sink)
            separator = ", "
        sink("}")

    def _read_value(self, value: _Value, scanner: Scanner, sink: Sink) -> Reading[None]:
        ends = [self._pad + self._end.symbol, self._end.symbol]
        if spelling := (yield from scanner.starts(list(value.fixed))):
            scanner.skip(len(spelling))
            sink(json.dumps(value.fixed[spelling], ensure_ascii=False))
        elif not value.raw:
            yield from read_until(scanner, sink, ends[0])
        elif value.rather or (self._cdata and (yield from scanner.sees("<![CDATA["))):
            parts: list[str] = []
            yield from scanner.until(ends, parts.append)
            text = "".join(parts)
            if self._cdata and (wrapped := _CDATA.fullmatch(text)):
                text = wrapped[1]
            sink(text.strip() if _is_json(text, value.rather) else json.dumps(text, ensure_ascii=False))
        else:
            sink('"')
            yield from scanner.until(ends, escaped(sink))
            sink('"')


def _is_json(text: str, types: tuple[type, ...]) -> bool:
    try:
        return type(json.loads(text, parse_constant=int)) in types  # int refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
