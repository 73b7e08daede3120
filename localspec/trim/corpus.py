"""Reads the assistant's replies out of a file, without ever holding much of it."""

import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from localspec.encoding import ERRORS, encoding_of
from localspec.errors import InputError
from localspec.trim.records import records

_CHATS = ("messages", "conversations", "conversation")
_REPLIES = ("completion", "response", "output", "text")
_ASSISTANTS = ("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing")
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')
_SAMPLE = 1 << 17  # bytes that tell the encoding and the format
_PASSAGE = 1000  # characters of plain text that count as one reply


class _Malformed(Exception):
    """What is wrong with a record."""


def read_replies(path: Path, advance: Callable[[int], None] = lambda done: None) -> Iterator[str]:
    """Chats as JSON lines or JSON, or else plain text. `advance` gets the bytes read so far."""
    found = False
    try:
        with path.open("rb", _SAMPLE) as raw:
            sample = raw.peek(_SAMPLE)[:_SAMPLE]  # type: ignore[attr-defined,unused-ignore]
            encoding, suffix = encoding_of(sample), path.suffix.lower()
            start = sample[:4096].decode(encoding, "replace").lstrip("\ufeff")
            if "\0" in start or sample.startswith(b"\x1f\x8b"):
                raise InputError(f"{path} is not text. Unpack it, or export it as JSON lines.")
            file = io.TextIOWrapper(raw, encoding, ERRORS)
            chats = suffix in (".json", ".jsonl", ".ndjson") or (
                suffix != ".txt" and _JSON_START.match(start)
            )
            seekable = raw.seekable()
            for reply in _chat_replies(file, path) if chats else _passages(file):
                if reply.strip():
                    found = True
                    advance(raw.tell() if seekable else 0)
                    yield reply
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not found:
        problem = "holds no replies by the assistant" if start.strip(" \t\r\n[]") else "is empty"
        raise InputError(f"{path} {problem}, so there is nothing to count.")


def cut(text: str, size: int) -> Iterator[str]:
    """Parts of at most `size` characters, which end before a line break or a space, where tokens do."""
    at = 0
    while len(text) - at > size:
        breaks = (text.rfind(mark, at + 1, at + size) for mark in "\n ")
        end = next((place for place in breaks if place > 0), at + size)
        yield text[at:end]
        at = end
    yield text[at:]


def _passages(file: TextIO) -> Iterator[str]:
    text, inside_line = "", False
    while part := file.readline(4096):
        part = part.lstrip("\ufeff")
        if inside_line or part.strip() or not part.endswith("\n"):  # not a blank line
            text += part
        inside_line = not part.endswith("\n")
        if len(text) > _PASSAGE + 1:
            *whole, text = cut(text, _PASSAGE)
            yield from whole
    yield text.rstrip()


def _chat_replies(file: TextIO, path: Path) -> Iterator[str]:
    for line, record in records(file, str(path), _CHATS):
        try:
            yield from _replies(record)
        except _Malformed as error:
            raise InputError(f"{path}, line {line}: {error}.") from None


def _replies(record: Any) -> Iterator[str]:
    fields = _fields(record)
    chat = next((key for key in _CHATS if fields.get(key) is not None), None)
    reply = next((key for key in _REPLIES if isinstance(fields.get(key), str)), None)
    if chat:
        if not isinstance(fields[chat], list):
            raise _Malformed(f'"{chat}" must be a list of messages')
        yield from map(_said, map(_fields, fields[chat]))
    elif "role" in fields or "from" in fields:
        yield _said(fields)
    elif reply:
        yield fields[reply]
    else:
        raise _Malformed('needs an object with "messages", "conversations", "completion" or "text"')


def _said(message: dict[str, Any]) -> str:
    """All that the model wrote in a message; nothing if it is someone else's."""
    role = message.get("role", message.get("from"))
    if not isinstance(role, str):
        raise _Malformed('each message must be an object with "role" or "from"')
    if role.strip().lower() not in _ASSISTANTS:
        return ""
    content = next((key for key in ("content", "value", "text") if key in message), None)
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not (content or calls):
        raise _Malformed('a message by the assistant needs "content", "value" or a list of "tool_calls"')
    written = [_text(message.get("reasoning_content")), _text(message[content] if content else None)]
    for function in (_fields(_fields(call).get("function", call)) for call in calls):
        parts = filter(None, (function.get("name"), function.get("arguments")))
        written += [part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts]
    return "\n".join(filter(None, written))


def _text(content: Any) -> str:
    if isinstance(content, list):
        texts = [part if isinstance(part, str) else _fields(part).get("text") for part in content]
        return "".join(text for text in texts if isinstance(text, str))
    if content is not None and not isinstance(content, str):
        raise _Malformed("a message's content must be a text or a list of parts")
    return content or ""


def _fields(value: Any) -> dict[str, Any]:
    return {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
