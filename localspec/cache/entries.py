"""The format of the disk prompt cache.

A prompt is a chain of blocks. An entry holds either the cached rows of up to `BLOCK` tokens from the start of
a block, or the recurrent state after them, and is named by all that comes before it and by its own tokens.

Its name is `BLOCK-PARENT-KEY.KIND`. KEY is the 128-bit BLAKE2b of PARENT and its tokens, and PARENT is the
key of the block before, or of the model and its settings. A third kind, `model`, holds the XXH3-128 of a
model's file, under its path, size and times. The checksum in `PREAMBLE` is the XXH3-128 of the name and the
data. Tokens have 32 bits, and numbers are little-endian.
"""

import hashlib
import re
import struct
from typing import Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

VERSION, BLOCK = 1, 128
PREAMBLE = struct.Struct("<8sIIQ16s")  # magic, version, tokens, bytes of data, checksum; then tokens and data
NAME = re.compile(r"(\d+)-([0-9a-f]{32})-([0-9a-f]{32})\.(rows|state|model)")
_MAGIC = b"LSPROMPT"

Kind = Literal["rows", "state", "model"]
Data = NDArray[np.uint8]


class Entry(NamedTuple):
    kind: Kind
    block: int
    parent: str  # the key of the blocks before it, or of the model and its settings
    tokens: list[int]

    @property
    def key(self) -> str:
        """Cryptographic, because a server's clients choose the tokens."""
        return hashlib.blake2b(self.parent.encode() + packed(self.tokens), digest_size=16).hexdigest()

    @property
    def name(self) -> str:
        return f"{self.block}-{self.parent}-{self.key}.{self.kind}"

    @property
    def start(self) -> int:
        return self.block * BLOCK

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


def chain(root: str, tokens: list[int]) -> list[Entry]:
    """The entries of a text's rows."""
    entries: list[Entry] = []
    for block, start in enumerate(range(0, len(tokens), BLOCK)):
        parent = entries[-1].key if entries else root
        entries.append(Entry("rows", block, parent, tokens[start : start + BLOCK]))
    return entries


def stored_bytes(tokens: int, data_bytes: int) -> int:
    """What the rows of a text take on disk, with at most one state, if their data has this size."""
    return (tokens // BLOCK + 2) * PREAMBLE.size + 4 * (tokens + BLOCK) + data_bytes


def packed(tokens: list[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def preamble_of(entry: Entry, data: Data) -> bytes:
    """The checksum covers the name, so that an entry is good in no other place."""
    checksum = xxhash.xxh3_128(entry.name.encode())
    checksum.update(data.data)
    preamble = PREAMBLE.pack(_MAGIC, VERSION, len(entry.tokens), data.nbytes, checksum.digest())
    return preamble + packed(entry.tokens)
