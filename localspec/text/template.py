"""Renders chat messages with the model's template, keeping control-token text in a message as text."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from localspec.encoding import well_formed
from localspec.errors import PromptError
from localspec.text.messages import map_strings, normalise
from localspec.text.sandbox import Program

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Templates that are not given the date state a fixed one, or none.
_DATES = {"date_string": "%d %b %Y", "current_date": "%Y-%m-%d", "datetime": "%b %d %Y"}
_PRIVATE_USE = range(0xF0000, 0x110000)
_ESCAPED = re.compile(
    r"\\U(000f|0010)([0-9a-f]{4})"
)  # such a character, in a list or mapping printed by Python


class Segment(NamedTuple):
    """Part of a prompt. Only in a trusted part does the text of a control token mean that token."""

    text: str
    trusted: bool


class ChatTemplate:
    """A model's template. It compiles on first use, so a missing or broken one still allows raw prompts."""

    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        self.source = source or ""
        self._tokens = {"bos_token": bos, "eos_token": eos}

    def render(
        self,
        messages: object,
        is_special: re.Pattern[str] | None = None,
        variables: Mapping[str, Any] | None = None,
        arrange: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> list[Segment]:
        """The prompt for the assistant's next turn. Each match of `is_special` in the input is untrusted.

        `arrange` may then rewrite the variables, messages included. What it adds is trusted.
        """
        given = {**(variables or {}), "messages": normalise(messages)}
        stand_ins: dict[str, str] = {}
        if is_special is not None:
            given, stand_ins = _hide(given, is_special, self.source + "".join(self._tokens.values()))
        text = well_formed(self.text(arrange(given)))
        if stand_ins:
            text = _ESCAPED.sub(lambda found: c if (c := _unescaped(found)) in stand_ins else found[0], text)
        parts = re.split(f"([{''.join(stand_ins)}])", text) if stand_ins else [text]
        return [Segment(stand_ins.get(part, part), part not in stand_ins) for part in parts if part]

    def text(self, variables: Mapping[str, Any]) -> str:
        """The output for these variables, with nothing checked or protected."""
        if "tools" not in variables:
            variables = {**variables, "tools": self._no_tools}
        fixed: dict[str, Any] = {"add_generation_prompt": True, "documents": None}
        fixed |= {name: datetime.now().strftime(form) for name, form in _DATES.items() if self.reads(name)}
        return self._template.run({**fixed, **variables, **self._tokens})

    def reads(self, variable: str) -> bool:
        return variable in self._template.names

    def quotes(self, word: str) -> bool:
        """Whether the template has this word as a string of its own."""
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        """Most templates want None. Those made only for tool use loop over it."""
        for tools in (None, list[Any]()):
            with suppress(PromptError):
                self.text({"messages": [{"role": "user", "content": "Hello"}], "tools": tools})
                return tools
        return None

    @cached_property
    def _template(self) -> Program:
        if self.source.strip():
            return Program(self.source)
        logging.getLogger("localspec").warning(
            "The model has no chat template, so ChatML is used. A base model may do better with a raw prompt."
        )
        return Program(CHATML)


def _unescaped(found: re.Match[str]) -> str:
    return chr(int(found[1] + found[2], 16))


def _hide(
    given: dict[str, Any], is_special: re.Pattern[str], other_text: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """Replace each match by one unused character, which a template can move but cannot split or act on.

    Returns the changed variables, and the text that each of those characters stands for.
    """
    taken = set(other_text)

    def note(text: str) -> str:
        taken.update(text, map(_unescaped, _ESCAPED.finditer(text)))
        return text

    map_strings(given, note)
    free = (chr(code) for code in _PRIVATE_USE if chr(code) not in taken)
    characters: dict[str, str] = {"": ""}

    def stand_in(match: re.Match[str]) -> str:
        if match[0] not in characters:
            if (character := next(free, None)) is None:
                raise PromptError("The messages use too many different private-use characters.")
            characters[match[0]] = character
        return characters[match[0]]

    hidden = map_strings(given, lambda text: is_special.sub(stand_in, text))
    return hidden, {character: text for text, character in characters.items() if text}
