"""Finds where the end of a text has occurred before, and what came next, by binary search.

Of many occurrences it looks at an even sample of 8, and matches beyond 64 tokens count as equally long.
"""

import struct
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MAX_WIDTH = 64  # tokens of context in an entry
MAX_SAMPLE = 8  # occurrences that one search looks at

_BEFORE_TEXT, _BEFORE_QUERY = 2**31 - 1, 2**31 - 2  # padding that matches nothing
_ABOVE_ALL = b"\xff" * 9
_PLACE = struct.Struct(">II")
_FEW = 300  # new tokens, more than any round emits; for more, the index is built afresh


class Match(NamedTuple):
    length: int
    occurrences: list[tuple[int, int]]  # (position, token) of what came next: all, or an even sample


class _Index(ABC):
    """An entry for each token, sorted by the `width` tokens before it, nearest first, and then by position.

    Contexts that end alike are neighbours, as they are under one node of a suffix tree.
    """

    _entries: Sequence[Any]
    _key: Callable[[Any], bytes] | None = None  # an entry's context, unless the entry begins with it

    def __init__(self, width: int) -> None:
        self.width = width
        self._context = struct.Struct(f">{width}I")

    def __len__(self) -> int:
        return len(self._entries)

    def query(self, tokens: list[int], pending: list[int]) -> bytes:
        """The end of `tokens` and then `pending`, in the form that `longest` takes."""
        return self._pack((tokens[-self.width :] + pending)[-self.width :], _BEFORE_QUERY)

    def longest(self, query: bytes, shortest: int = 1) -> Match | None:
        """The occurrences of the longest end of the query that has any, unless it is too short."""
        entries, key, size = self._entries, self._key, len(query)
        at, number, unequal = bisect_left(entries, query, key=key), int.from_bytes(query, "big"), 8 * size
        for neighbour in entries[max(at - 1, 0) : at + 1]:
            context = key(neighbour) if key else neighbour[:size]
            unequal = min(unequal, (int.from_bytes(context, "big") ^ number).bit_length())
        length = (8 * size - unequal) // 32
        if length < shortest:
            return None
        shared = query[: 4 * length]
        first = at if length == self.width else bisect_left(entries, shared, 0, at, key=key)
        end = bisect_left(entries, shared + _ABOVE_ALL, at, key=key)
        step = -((first - end) // MAX_SAMPLE)
        return Match(length, self._places(entries[first + (end - 1 - first) % step : end : step]))

    @abstractmethod
    def _places(self, entries: Sequence[Any]) -> list[tuple[int, int]]:
        """The position and the token of each."""

    def _pack(self, context: Sequence[int], padding: int) -> bytes:
        return self._context.pack(*context[::-1], *[padding] * (self.width - len(context)))


class ContextIndex(_Index):
    """An index of one growing text. An entry spells out its context, its position and its token."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self._entries: list[bytes] = []

    def follow(self, tokens: Sequence[int]) -> None:
        """Index what is new in the text."""
        if len(tokens) - len(self._entries) > _FEW:
            self._entries = sorted(self._entries_of(tokens))
        for at in range(len(self._entries), len(tokens)):
            context = self._pack(tokens[max(0, at - self.width) : at], _BEFORE_TEXT)
            insort(self._entries, context + _PLACE.pack(at, tokens[at]))

    def _places(self, entries: Sequence[bytes]) -> list[tuple[int, int]]:
        return [_PLACE.unpack_from(entry, 4 * self.width) for entry in entries]

    def _entries_of(self, tokens: Sequence[int]) -> list[bytes]:
        padded = np.array([_BEFORE_TEXT] * self.width + list(tokens), ">u4")
        rows = np.empty((len(tokens), self.width + 2), ">u4")
        rows[:, :-2] = sliding_window_view(padded, self.width)[:-1, ::-1]
        rows[:, -2] = np.arange(len(tokens))
        rows[:, -1] = padded[self.width :]
        entries: list[bytes] = rows.view(f"V{4 * (self.width + 2)}").ravel().tolist()
        return entries


class TextsIndex(_Index):
    """An index of whole texts, in 8 bytes for each token and `4 * width` for each text.

    The texts lie end to end and backwards, so a context is a slice. An entry is the number of bytes from
    its context to the end, which a newer text does not change.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.lengths: deque[int] = deque()  # of the texts, oldest first
        self._backwards = b""
        self._entries: memoryview = np.empty(0, np.uint32).data

    def update(self, dropped: int, texts: Sequence[Sequence[int]]) -> None:
        """Forget this many of the oldest texts, and add these, oldest first."""
        size, entries = 4 * self.width, np.asarray(self._entries)
        if gone := sum(size + 4 * self.lengths.popleft() for _ in range(dropped)):
            entries = entries[entries > gone] - np.uint32(gone)
        end = len(self._backwards) - gone
        parts, fresh = [self._backwards[:end]], list[int]()
        for text in texts:
            parts.append(np.array([*text[::-1], *[_BEFORE_TEXT] * self.width], ">u4").tobytes())
            fresh += range(end + size, end := end + len(parts[-1]), 4)
            self.lengths.append(len(text))
        backwards = self._backwards = b"".join(reversed(parts))

        def key(entry: int) -> bytes:
            return backwards[end - entry : end - entry + size]

        fresh.sort(key=key)
        old = entries.data
        places = np.array([bisect_right(old, key(entry), key=key) for entry in fresh], np.intp)
        self._entries, self._key = np.insert(entries, places, fresh).data, key

    def texts(self) -> list[list[int]]:
        """Oldest first."""
        tokens = np.frombuffer(self._backwards, ">u4")[::-1]
        ends = accumulate(self.width + length for length in self.lengths)
        return [tokens[end - length : end].tolist() for end, length in zip(ends, self.lengths, strict=True)]

    def _places(self, entries: Sequence[int]) -> list[tuple[int, int]]:
        return [(entry, int.from_bytes(self._backwards[-entry - 4 : -entry], "big")) for entry in entries]


def match_confidence(length: int, agreeing: float, total: float) -> float:
    """The chance that a token comes next, if it followed `agreeing` of `total` matches of this length.

    Something new may always follow; that counts as a few more matches, and as fewer the longer they are.
    """
    return agreeing / (total + 3.5 / float(length**1.3))
