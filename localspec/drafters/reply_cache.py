"""The file in which the suffix method keeps earlier replies between runs.

After `_HEAD` come each reply's length, oldest first, and then all their token ids. Numbers are unsigned,
32-bit and little-endian. The tokenizer's hash is that of the GGUF's token list.
"""

import hashlib
import logging
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from localspec.errors import StorageError
from localspec.storage import atomic_path

log = logging.getLogger("localspec")

_MAGIC, _VERSION = b"LSSUFFIX", 1
_HEAD = struct.Struct("<8sI32sII")  # magic, version, the tokenizer's SHA-256, replies, the body's CRC-32
_MAX_BYTES = 16 * 2**20


class _UnusableError(Exception):
    """Its text completes "The cache ..."."""


class ReplyCache:
    """A file that cannot be used gets a notice and is left as it is."""

    def __init__(self, path: Path, tokenizer: bytes, n_vocab: int) -> None:
        self._path, self._n_vocab = path, n_vocab
        self._tokenizer = hashlib.sha256(tokenizer).digest()
        self._usable = True

    def read(self) -> list[list[int]]:
        """The stored replies, oldest first."""
        try:
            if not self._path.exists():
                return []
            if not self._path.is_file():
                raise _UnusableError("is not a file")
            with self._path.open("rb") as file:
                return self._parse(file.read(_MAX_BYTES))
        except OSError as error:
            problem = f"cannot be read ({error.strerror or error})"
        except _UnusableError as error:
            problem = str(error)
        log.warning("The suffix cache %s %s, so it is neither used nor changed.", self._path, problem)
        self._usable = False
        return []

    def write(self, replies: Sequence[Sequence[int]]) -> None:
        """Replace the file, unless what is there, now or at the last read, is not ours."""
        if not self._usable or self.read() == replies or not self._usable:
            return
        numbers = [*map(len, replies), *(token for reply in replies for token in reply)]
        body = np.array(numbers, "<u4").tobytes()
        head = _HEAD.pack(_MAGIC, _VERSION, self._tokenizer, len(replies), zlib.crc32(body))
        try:
            with atomic_path(self._path.resolve()) as partial:
                partial.touch(0o600)  # replies may be private
                partial.write_bytes(head + body)
        except StorageError as error:
            log.warning("The suffix cache is not saved. %s", error)

    def _parse(self, data: bytes) -> list[list[int]]:
        if not data:
            return []
        if not data.startswith(_MAGIC):
            raise _UnusableError("is some other kind of file")
        if len(data) < _HEAD.size:
            raise _UnusableError("is damaged")
        _, version, tokenizer, count, checksum = _HEAD.unpack_from(data)
        body = data[_HEAD.size :]
        if version != _VERSION:
            raise _UnusableError(f"has format version {version}, not {_VERSION}")
        if tokenizer != self._tokenizer:
            raise _UnusableError("was made with another tokenizer")
        if len(body) % 4 or len(body) < 4 * count or zlib.crc32(body) != checksum:
            raise _UnusableError("is damaged")
        lengths, tokens = np.split(np.frombuffer(body, "<u4").astype(np.int64), [count])
        if lengths.sum() != len(tokens) or (tokens >= self._n_vocab).any():
            raise _UnusableError("is damaged")
        return [reply.tolist() for reply in np.split(tokens, lengths.cumsum())[:-1]]
