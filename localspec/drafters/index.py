"""Finds where the end of a text has occurred before, and what came next, by binary search."""

import struct
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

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


class ContextIndex:
    """A sorted list with an entry for each token: the `width` tokens before it, nearest first, its position
    and itself. Contexts that end alike are neighbours, as they are under one node of a suffix tree.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self._context = struct.Struct(f">{width}I")
        self._entries: list[bytes] = []

    def __len__(self) -> int:
        return len(self._entries)

    def follow(self, tokens: Sequence[int]) -> None:
        """Index what is new in the one text that this index holds."""
        if len(tokens) - len(self._entries) > _FEW:
            self._entries = sorted(self._entries_of(tokens, 0))
        for at in range(len(self._entries), len(tokens)):
            context = self._pack(tokens[max(0, at - self.width) : at], _BEFORE_TEXT)
            insort(self._entries, context + _PLACE.pack(at, tokens[at]))

    def add(self, texts: Sequence[tuple[Sequence[int], int]]) -> None:
        """Index whole texts, each with the position of its first token."""
        self._splice([entry for text in texts for entry in self._entries_of(*text)], remove=False)

    def remove(self, texts: Sequence[tuple[Sequence[int], int]]) -> None:
        """Undo `add` for these texts."""
        self._splice([entry for text in texts for entry in self._entries_of(*text)], remove=True)

    def query(self, tokens: list[int], pending: list[int]) -> bytes:
        """The end of `tokens` and then `pending`, in the form that `longest` takes."""
        return self._pack((tokens[-self.width :] + pending)[-self.width :], _BEFORE_QUERY)

    def longest(self, query: bytes, shortest: int = 1) -> Match | None:
        """The occurrences of the longest end of the query that has any, unless it is too short."""
        entries, size = self._entries, len(query)
        at, number, unequal = bisect_left(entries, query), int.from_bytes(query, "big"), 8 * size
        for neighbour in entries[max(at - 1, 0) : at + 1]:
            unequal = min(unequal, (int.from_bytes(neighbour[:size], "big") ^ number).bit_length())
        length = (8 * size - unequal) // 32
        if length < shortest:
            return None
        shared = query[: 4 * length]
        first = at if length == self.width else bisect_left(entries, shared, 0, at)
        end = bisect_left(entries, shared + _ABOVE_ALL, at)
        step = -((first - end) // MAX_SAMPLE)
        sample = entries[first + (end - 1 - first) % step : end : step]
        return Match(length, [_PLACE.unpack_from(entry, size) for entry in sample])

    def _pack(self, context: Sequence[int], padding: int) -> bytes:
        return self._context.pack(*context[::-1], *[padding] * (self.width - len(context)))

    def _entries_of(self, tokens: Sequence[int], start: int) -> list[bytes]:
        padded = np.array([_BEFORE_TEXT] * self.width + list(tokens), ">u4")
        rows = np.empty((len(tokens), self.width + 2), ">u4")
        rows[:, :-2] = sliding_window_view(padded, self.width)[:-1, ::-1]
        rows[:, -2] = np.arange(start, start + len(tokens), dtype=np.int64)
        rows[:, -1] = padded[self.width :]
        entries: list[bytes] = rows.view(f"V{4 * (self.width + 2)}").ravel().tolist()
        return entries

    def _splice(self, changes: list[bytes], remove: bool) -> None:
        if not changes:
            return
        old, new, done = self._entries, [], 0
        for entry in sorted(changes):
            at = bisect_left(old, entry, done)
            new += old[done:at]
            if not remove:
                new.append(entry)
            done = at + remove
        new += old[done:]
        self._entries = new


def match_confidence(length: int, agreeing: float, total: float) -> float:
    """The chance that a token comes next, if it followed `agreeing` of `total` matches of this length.

    Something new may always follow; that counts as a few more matches, and as fewer the longer they are.
    """
    return agreeing / (total + 3.5 / float(length**1.3))
