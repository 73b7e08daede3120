"""Checks chat messages and brings them into the one form that templates expect."""

from collections.abc import Callable, Mapping
from typing import Any

from localspec.encoding import well_formed
from localspec.errors import PromptError

Message = dict[str, Any]

_PARTS = dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text")
_PARTS |= dict.fromkeys(("thinking", "reasoning", "redacted_thinking"), "reasoning")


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
    more = {}
    if isinstance(content, list | tuple):
        parts = [_part(part, name) for part in content]
        content = "\n".join(text for kind, text in parts if kind == "text")
        if reasoning := "\n".join(text for kind, text in parts if kind == "reasoning"):
            more["reasoning_content"] = reasoning
    elif content is None and (role in ("assistant", "tool", "function") or message.get("tool_calls")):
        content = ""
    elif not isinstance(content, str):
        raise PromptError(f"{name} needs a 'content' that is a string or a list of text parts.")
    if not content and isinstance(refusal := message.get("refusal"), str):
        content = refusal
    try:
        return dict(map_strings({**message, **more, "content": content}, well_formed))
    except RecursionError:
        raise PromptError(f"{name} is nested too deeply.") from None


def _part(part: object, name: str) -> tuple[str, str]:
    """Whether a part is "text" or "reasoning", and its text."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(part, Mapping) and isinstance(kind, str):
        if kind not in _PARTS:
            raise PromptError(f"{name} has a part of type {kind[:40]!r}; only text is supported.")
        text = "" if kind == "redacted_thinking" else part.get(kind, part.get("text"))
        if isinstance(text, str):
            return _PARTS[kind], text
    raise PromptError(f"{name} has a content part that is not of the form {{'type': 'text', 'text': '...'}}.")
