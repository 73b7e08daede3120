"""Checks chat messages and brings them into the one form that templates expect."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from localspec.errors import PromptError

Message = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")


def check_text(text: str, what: str = "The prompt") -> str:
    """Return `text` if it can be encoded as UTF-8."""
    if found := _SURROGATE.search(text):
        raise PromptError(f"{what} is not valid Unicode: it has the lone surrogate U+{ord(found[0]):04X}.")
    return text


def normalise(messages: object) -> list[Message]:
    """Copies of the messages, each with its content as one string. Other fields are kept."""
    if not isinstance(messages, list | tuple):
        raise PromptError(f"Messages must be a list, not {type(messages).__name__}.")
    if not messages:
        raise PromptError("The list of messages is empty.")
    return [_message(message, f"Message {number}") for number, message in enumerate(messages, 1)]


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON-like data with `change` applied to every string, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def _message(message: object, name: str) -> Message:
    if not isinstance(message, Mapping):
        raise PromptError(
            f"{name} must be a mapping with 'role' and 'content', not {type(message).__name__}."
        )
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role:
        raise PromptError(f"{name} needs a 'role', such as 'system', 'user' or 'assistant'.")
    if isinstance(content, list | tuple):
        content = "\n".join(_text_part(part, name) for part in content)
    elif content is None and (role == "assistant" or message.get("tool_calls")):
        content = ""
    elif not isinstance(content, str):
        raise PromptError(f"{name} needs a 'content' that is a string or a list of text parts.")
    try:
        return dict(map_strings({**message, "content": content}, lambda text: check_text(text, name)))
    except RecursionError:
        raise PromptError(f"{name} is nested too deeply.") from None


def _text_part(part: object, name: str) -> str:
    if isinstance(part, Mapping):
        kind, text = part.get("type"), part.get("text")
        if kind == "text" and isinstance(text, str):
            return text
        if isinstance(kind, str) and kind != "text":
            raise PromptError(f"{name} has a part of type {kind[:40]!r}; only text is supported.")
    raise PromptError(f"{name} has a content part that is not of the form {{'type': 'text', 'text': '...'}}.")
