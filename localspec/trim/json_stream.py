"""Reads JSON of any length a record at a time: lines, an array, or one chat with a huge list of messages."""

import json
import re
from collections.abc import Container, Iterator
from typing import Any, TextIO

from localspec.errors import InputError

VALUE_LIMIT = 8 << 20  # characters, of a value that cannot be read in parts
_BLOCK = 1 << 16
_MARGIN = 16  # a number, a word or an escape this close to the end of what was read may be cut short
_MAX_DEPTH = 8
_SPACE = re.compile("[ \t\n\ufeff]*")


class _TooLong(Exception):
    """A value is over the limit."""


class JsonStream:
    """`list_keys` name the members of an object that are worth reading item by item, if it is huge."""

    def __init__(self, file: TextIO, name: str, list_keys: Container[str]) -> None:
        self._file, self._name, self._list_keys = file, name, list_keys
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[tuple[int, Any]]:
        """Each value with its first line. Arrays give their items."""
        try:
            while self._peek():
                yield from self._records(0)
        except _TooLong:
            raise self._error(self._line, f"a value is over the limit of {VALUE_LIMIT >> 20} MB") from None

    def _records(self, depth: int) -> Iterator[tuple[int, Any]]:
        first, line = self._peek(), self._line
        if depth > _MAX_DEPTH:
            raise self._error(line, "the JSON is nested too deeply")
        if first == "[":
            for _ in self._members("]"):
                yield from self._records(depth + 1)
            return
        try:
            value = self._value()
        except _TooLong:
            if first != "{":
                raise
            yield from self._huge_object(depth)
        else:
            yield line, value

    def _huge_object(self, depth: int) -> Iterator[tuple[int, Any]]:
        line, found = self._line, False
        for _ in self._members("}"):
            key = self._value()
            self._take(":", line)
            if self._peek() == "[" and str(key).strip().lower() in self._list_keys:
                found = True
                yield from self._records(depth + 1)
            else:
                self._value()
        if not found:
            raise _TooLong

    def _members(self, end: str) -> Iterator[None]:
        """Steps through an array or an object. The caller reads a member at each yield."""
        line = self._line
        self._skip_to(self._at + 1)
        if self._peek() == end:
            self._take(end, line)
            return
        yield
        while self._take("," + end, line) == ",":
            yield

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _MARGIN > len(self._text)
                if cut and self._read_more():
                    continue
                raise self._invalid(self._line, error.msg.removesuffix(" at"), error.pos) from None
            except (RecursionError, ValueError):
                raise self._error(self._line, "the JSON is nested too deeply or has a huge number") from None
            end -= self._at  # reading moves the text
            if self._at + end + _MARGIN <= len(self._text) or not self._read_more():
                self._skip_to(self._at + end)
                return value

    def _take(self, choices: str, line: int) -> str:
        found = self._peek()
        if not found or found not in choices:
            raise self._invalid(line, "Expecting " + " or ".join(map(repr, choices)), self._at)
        self._skip_to(self._at + 1)
        return found

    def _peek(self) -> str:
        """The next character after any space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._skip_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _skip_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Double what is unread. At the end of the file, change nothing."""
        unread = len(self._text) - self._at
        if unread > VALUE_LIMIT + _MARGIN:
            raise _TooLong
        more = self._file.read(max(_BLOCK, min(unread, VALUE_LIMIT - unread)))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, first_line: int, problem: str, at: int) -> InputError:
        """A line that is cut short shows only on the next one, so both are named."""
        line = self._line + self._text.count("\n", self._at, at)
        where = " at the end" if at >= len(self._text) else "" if line == first_line else f" on line {line}"
        return self._error(first_line, f"not valid JSON ({problem}{where})")

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self._name}, line {line}: {problem}.")
