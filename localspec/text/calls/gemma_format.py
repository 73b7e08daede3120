"""Gemma 4's arguments: `{key:value}`, like JSON with bare keys and with strings between two `<|"|>`."""

import json
import re
from functools import partial

from localspec.grammar.lark import Lark, characters, literal
from localspec.text.calls.arguments import ArgumentReader, read_object
from localspec.text.calls.parameters import Parameters
from localspec.text.calls.values import Values
from localspec.text.markup import Markers, Tag

_KEY = r"[\w.$@-]+"


class Gemma:
    def __init__(self, markers: Markers) -> None:
        self._quote = markers('<|"|>')

    def grammar(self, lark: Lark, parameters: Parameters) -> tuple[str, ArgumentReader]:
        rule = _Values(lark, parameters, self._quote).rule(parameters.root)
        return rule, partial(read_object, quote=self._quote.symbol)


class _Values(Values):
    comma, any_key = '","', f"/{_KEY}:/"

    def __init__(self, lark: Lark, parameters: Parameters, quote: Tag) -> None:
        super().__init__(lark, parameters)
        self._quote = quote

    def scalar(self, value: object) -> str | None:
        quote = self._quote
        if not isinstance(value, str):
            return literal(json.dumps(value))
        if quote.text in value:
            return None
        if quote.is_text:
            return literal(quote.text + value + quote.text)
        return f"{quote.expression} {literal(value) if value else ''} {quote.expression}"

    def string(self, shortest: int, longest: int | None) -> str:
        quote = self._quote.expression
        if self._quote.is_text:
            return self._lark.enclosed(self._quote.text, shortest, longest, quote)
        inside = self._lark.terminal(characters(max(shortest, 1), longest)) if longest != 0 else '""'
        return f"{quote} {inside}{'' if shortest else '?'} {quote}"

    def key(self, name: str) -> str:
        return literal((name if re.fullmatch(_KEY, name) else json.dumps(name, ensure_ascii=False)) + ":")
