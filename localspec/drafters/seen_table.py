"""What followed each context, in a table of fixed size. As Python objects it would be many times larger."""

import struct
from itertools import chain

from localspec.drafters.phrases import Seen

_WAYS = 8  # rows in a set
_TAG = struct.Struct("q")


class SeenTable:
    """A context's hash picks a set of rows and marks its own. A full set drops its oldest."""

    def __init__(self, contexts: int, candidates: int) -> None:
        self._rows = [struct.Struct(f"=qBB{n}I{n}f{8 * (candidates - n)}x") for n in range(candidates + 1)]
        self._row_bytes = self._rows[0].size
        self._sets, self._set_bytes = max(contexts // _WAYS, 1), min(contexts, _WAYS) * self._row_bytes
        self._bytes = bytearray(self._sets * self._set_bytes)

    def get(self, context: tuple[int, ...]) -> Seen | None:
        if (at := self._find(hash(context))[1]) < 0:
            return None
        count = self._bytes[at + _TAG.size + 1]
        row = self._rows[count].unpack_from(self._bytes, at)
        return row[1], list(zip(row[3 : 3 + count], row[3 + count :], strict=True))

    def put(self, context: tuple[int, ...], visits: int, ranked: list[tuple[int, float]]) -> None:
        start, at = self._find(tag := hash(context))
        at = start + self._set_bytes - self._row_bytes if at < 0 else at
        row = self._rows[len(ranked)].pack(tag, visits, len(ranked), *chain(*zip(*ranked, strict=True)))
        self._bytes[start : at + self._row_bytes] = row + self._bytes[start:at]

    def _find(self, tag: int) -> tuple[int, int]:
        """Where the set begins, and where the row does, or -1."""
        start = tag % self._sets * self._set_bytes
        at = self._bytes.find(_TAG.pack(tag), start, start + self._set_bytes)
        return start, -1 if at % self._row_bytes else at
