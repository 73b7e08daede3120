"""The formats in which a call is a JSON object with the function's name and its arguments."""

from collections.abc import Sequence

from localspec.config.tools import Function
from localspec.grammar.lark import Lark, literal, marker
from localspec.text.calls.base import ArgumentReader, CallFormat, read_object
from localspec.text.calls.schema import Parameters
from localspec.text.scanner import Marker, Markers


class _JsonFormat(CallFormat):
    around_name = ('"name": "', '"')
    key = "arguments"

    def call(self, lark: Lark, function: Function) -> tuple[str, ArgumentReader]:
        name = literal(f'{{"name": "{function["name"]}"')
        return f"{name} {self._after_name(lark, function)}", read_object

    def _after_name(self, lark: Lark, function: Function) -> str:
        key = literal(f', "{self.key}": ')
        return f'{key} {lark.rule(Parameters(function).json())} "}}"'


def tagged_calls(call: str, several: bool, opener: Marker, closer: Marker) -> str:
    """Calls that each stand on lines of their own between two tags."""
    one = f'"\\n" {call} "\\n" {marker(closer)}'
    return f'{one} ("\\n"? {marker(opener)} {one})* "\\n"?' if several else one


class Hermes(_JsonFormat):
    """Qwen2.5 and Qwen3: each object between `<tool_call>` tags."""

    def __init__(self, markers: Markers) -> None:
        self.opener, self._closer = markers("<tool_call>"), markers("</tool_call>")

    def calls(self, lark: Lark, call: str, several: bool) -> str:
        return tagged_calls(call, several, self.opener, self._closer)


class Listed(_JsonFormat):
    """One list between `<tool_call>` tags. SmolLM2 was trained on it, and other models are taught it."""

    opener = Marker("<tool_call>")

    def calls(self, lark: Lark, call: str, several: bool) -> str:
        more = f"(/,[ \\n]/ {call})*" if several else ""
        return f'/\\[\\n?/ {call} {more} "\\n"? "]</tool_call>"'


class Llama(_JsonFormat):
    """Llama 3.x: the object is the whole reply, with or without `<|python_tag|>` before it."""

    key = "parameters"

    def __init__(self, markers: Markers) -> None:
        self.opener = markers("<|python_tag|>")

    def call(self, lark: Lark, function: Function) -> tuple[str, ArgumentReader]:
        names = lark.rule(*(lark.at_once(Marker(text)) for text in _beginnings(function)))
        return f"{names} {self._after_name(lark, function)}", read_object

    def calls(self, lark: Lark, call: str, several: bool) -> str:
        return f'{call} ("; " {call})*' if several else call

    def bare_beginnings(self, functions: Sequence[Function]) -> list[str]:
        return [text for function in functions for text in _beginnings(function)]


def _beginnings(function: Function) -> list[str]:
    return [f'{{{kind}"name": "{function["name"]}"' for kind in ("", '"type": "function", ')]
