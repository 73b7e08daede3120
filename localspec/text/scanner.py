"""Lets a parser be written as straight code that waits, by yielding, for more text."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from localspec.text.stream import opening

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


class Scanner:
    """The unread text of a reply. It decides nothing that later text could change."""

    def __init__(self) -> None:
        self.text = ""  # not read yet
        self.ended = False

    def skip(self, count: int) -> None:
        self.text = self.text[count:]

    def peek(self) -> Reading[str]:
        """The next character. At the end of the reply this never returns."""
        while not self.text:
            yield
        return self.text[0]

    def starts(self, candidates: Sequence[str]) -> Reading[str | None]:
        """The candidate that the unread text begins with, if any. None may be the start of another."""
        while True:
            if found := next((each for each in candidates if self.text.startswith(each)), None):
                return found
            if self.ended or not any(each.startswith(self.text) for each in candidates):
                return None
            yield

    def take(self, expected: str) -> Reading[bool]:
        """Skip `expected` if it comes next."""
        found = yield from self.starts([expected])
        self.skip(len(found or ""))
        return found is not None

    def sees(self, expected: str) -> Reading[bool]:
        """Whether `expected` comes next. If the reply ends before that is known, this never returns."""
        while len(self.text) < len(expected) and expected.startswith(self.text):
            yield
        return self.text.startswith(expected)

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Skip and return the match of a pattern such as `[a-z]*`. If the reply ends in it, never returns."""
        parts = []
        while True:
            found = characters.match(self.text)
            parts.append(found[0] if found else "")
            self.skip(len(parts[-1]))
            if self.text:
                return "".join(parts)
            yield

    def until(self, ends: Sequence[str], sink: Sink = len, *, flush: bool = False) -> Reading[str]:
        """Pass on the text before the first of `ends`, and skip and return that.

        If the reply ends first this never returns; `flush` then passes on an unfinished end too.
        """
        while True:
            if found := [(start, end) for end in ends if (start := self.text.find(end)) >= 0]:
                start, end = min(found)
                sink(self.text[:start])
                self.skip(start + len(end))
                return end
            held = () if flush and self.ended else ends
            cut = min((opening(self.text, end) for end in held), default=len(self.text))
            sink(self.text[:cut])
            self.skip(cut)
            yield

    def before(self, end: str) -> Reading[str]:
        """All the text before `end`, which is skipped."""
        parts: list[str] = []
        yield from self.until([end], parts.append)
        return "".join(parts)
