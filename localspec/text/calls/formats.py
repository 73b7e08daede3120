"""The table of tool-call formats, and those in which a call is a JSON object with a name and arguments."""

from collections.abc import Callable, Sequence
from functools import partial

from localspec.config.tools import Function
from localspec.grammar.lark import Lark, Marker, literal
from localspec.text.calls.base import ArgumentReader, CallFormat, read_object, tagged_calls
from localspec.text.calls.gemma_format import Gemma
from localspec.text.calls.schema import Parameters
from localspec.text.calls.xml_format import Xml
from localspec.text.messages import Message
from localspec.text.scanner import Markers


class _JsonFormat(CallFormat):
    around_name = ('"name": "', '"')
    key = "arguments"

    def call(self, lark: Lark, function: Function) -> tuple[str, ArgumentReader]:
        name = literal(f'{{"name": "{function["name"]}"')
        return f"{name} {self._after_name(lark, function)}", read_object

    def _after_name(self, lark: Lark, function: Function) -> str:
        key = literal(f', "{self.key}": ')
        return f'{key} {lark.rule(Parameters(function).json())} "}}"'


class Tagged(_JsonFormat):
    """Each object on its own line between two tags, with its arguments under `key`."""

    def __init__(self, opener: str, closer: str, key: str, markers: Markers) -> None:
        self.opener, self._closer, self.key = markers(opener), markers(closer), key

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

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Each call followed by its own result: the templates refuse several calls in a message."""
        done: list[Message] = []
        waiting: list[Message] = []
        for message in messages:
            if message["role"] == "tool" and waiting:
                ids = [turn["tool_calls"][0].get("id") for turn in waiting]
                wanted = message.get("tool_call_id")
                done.append(waiting.pop(ids.index(wanted) if wanted in ids else 0))
            else:
                done += waiting
                waiting = [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())]
            if "tool_calls" not in message:
                done.append(message)
        return done + waiting


def _beginnings(function: Function) -> list[str]:
    return [f'{{{kind}"name": "{function["name"]}"' for kind in ("", '"type": "function", ')]


# The first row whose signs all occur in a chat template gives its format.
FORMATS: list[tuple[tuple[str, ...], Callable[[Markers], CallFormat]]] = [
    (("<|tool_call>", "call:"), Gemma),
    (("<tool_call>", "<function=", "<parameter="), Xml),
    (("<tool_call>", '"arguments"'), partial(Tagged, "<tool_call>", "</tool_call>", "arguments")),  # Qwen
    (("<|start_header_id|>", '"parameters"'), Llama),
]


def format_of(template: str, markers: Markers) -> CallFormat | None:
    """The format that a chat template writes, if it is a known one."""
    text = template.replace("\\", "")  # quotes may be escaped inside Jinja's strings
    return next((make(markers) for signs, make in FORMATS if all(sign in text for sign in signs)), None)
