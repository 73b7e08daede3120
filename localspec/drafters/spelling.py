"""A vocabulary as bytes, in which two tokenizers can be compared."""

import re
from bisect import bisect_left

import numpy as np

from localspec.engine.protocol import Loaded
from localspec.gguf_header import Array

# A control token is spelt as its name between two bytes that UTF-8 never uses. All end tokens share a name.
CONTROL = b"\xff"
_END = b"\xffend\xfe"
_NOT_TEXT = re.compile("(\udcff[^\udcff\udcfe]+\udcfe|[\udc80-\udcfe]+|\udcff)")
_NORMAL = 1  # the type of a token that is plain text
_UNPRINTABLE = [*range(33), *range(127, 161), 173]  # byte-level BPE writes these bytes as U+0100 and on


class Spelling:
    """One model's tokens as bytes, and any bytes as its tokens."""

    def __init__(self, model: Loaded) -> None:
        self.vocabulary = vocabulary = model.vocabulary
        self.pieces = pieces = _pieces(model)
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
        tokens: list[int] = []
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


def _pieces(model: Loaded) -> list[bytes]:
    """`Vocabulary.piece` of every token. The usual kind is decoded in bulk, which is several times faster."""
    metadata, vocabulary = model.header.metadata, model.vocabulary
    names, kinds = metadata.get("tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.token_type")
    if (
        metadata.get("tokenizer.ggml.model") == "gpt2"
        and isinstance(names, Array)
        and isinstance(kinds, Array)
    ):
        types = kinds.read()
        plain = [name if kind == _NORMAL else b"" for name, kind in zip(names.read(), types, strict=False)]
        byte_of = np.arange(1 << 16).astype(np.uint8)
        byte_of[256 : 256 + len(_UNPRINTABLE)] = _UNPRINTABLE
        text = b"\n".join(plain).decode(errors="replace")
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        ends = [*np.flatnonzero(codes == ord("\n")).tolist(), len(codes)]
        if len(ends) == vocabulary.size:
            data, starts = byte_of[codes & 0xFFFF].tobytes(), [0, *(end + 1 for end in ends)]
            spans = enumerate(zip(starts, ends, strict=False))
            return [data[start:end] or vocabulary.piece(token) for token, (start, end) in spans]
    return [vocabulary.piece(token) for token in range(vocabulary.size)]
