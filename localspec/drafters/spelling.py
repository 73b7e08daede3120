"""A vocabulary as bytes, in which two tokenizers can be compared."""

import re
from bisect import bisect_left
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from localspec.engine.vocabulary import Vocabulary

# A control token is spelt as its name between two bytes that UTF-8 never uses. All end tokens share a name.
CONTROL = b"\xff"
_END = b"\xffend\xfe"
_NOT_TEXT = re.compile("(\udcff[^\udcff\udcfe]+\udcfe|[\udc80-\udcfe]+|\udcff)")


class Spelling:
    """One model's tokens as bytes, and any bytes as its tokens."""

    def __init__(self, vocabulary: "Vocabulary") -> None:
        self.vocabulary = vocabulary
        self.pieces = pieces = [vocabulary.piece(token) for token in range(vocabulary.size)]
        for name, token in vocabulary.control_ids.items():
            pieces[token] = _END if vocabulary.is_end(token) else b"\xff%b\xfe" % name.encode()
        self.ids = dict(zip(pieces, range(len(pieces)), strict=True))
        self.ids.pop(b"", None)
        if (end := vocabulary.control_ids.get(vocabulary.eos_text)) is not None:
            self.ids[_END] = end
        self._sorted = sorted(self.ids)

    def join(self, tokens: list[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def split(self, data: bytes) -> list[int]:
        """The tokens of bytes in the middle of a text. What the model has no token for is left out."""
        tokens = []
        for index, part in enumerate(_NOT_TEXT.split(data.decode(errors="surrogateescape"))):
            if index % 2 == 0:
                tokens += self.vocabulary.continuation(part) if part else ()
            elif (raw := part.encode(errors="surrogateescape")) in self.ids:
                tokens.append(self.ids[raw])
            elif not raw.startswith(CONTROL):
                tokens += self._longest_first(raw)
        return tokens

    def extending(self, start: bytes) -> list[bytes]:
        """The pieces that are longer than `start` and begin with it."""
        pieces = self._sorted
        return pieces[bisect_left(pieces, start + b"\0") : bisect_left(pieces, start + b"\xff")]

    def _longest_first(self, data: bytes) -> list[int]:
        """For parts of a character, which a tokenizer does not take."""
        tokens = []
        while data:
            size = next((n for n in range(min(len(data), 4), 0, -1) if data[:n] in self.ids), 0)
            tokens += [self.ids[data[:size]]] if size else []
            data = data[size or 1 :]
        return tokens
