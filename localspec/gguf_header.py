"""Reads and checks GGUF headers in Python, so that llama.cpp never sees a malformed file.

Files are read, not mapped: a mapped file that shrinks kills the process.
"""

import functools
import math
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_128_hexdigest

from localspec.errors import ModelFileError

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

# ggml_type: name, weights per block, bytes per block
_TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 36), 10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292), 16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136), 24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8),
    28: ("F64", 1, 8), 29: ("IQ1_M", 256, 56), 30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1),
}  # fmt: skip

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_RUN = 128
MAX_BYTES = 256 << 20  # of a header; one with a vocabulary of 260,000 tokens has about 16 MB
MAX_ENTRIES, MAX_TOKENS = 100_000, 2_000_000
_READS = (2 << 20, 16 << 20, MAX_BYTES)  # a header's length is known only once it is parsed
_distinct: set[str] = set()  # digests of checked vocabularies: a longer read and a draft meet them again
_length_at = struct.Struct("<Q").unpack_from


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...]  # ggml's order: the row length comes first
    n_bytes: int


@dataclass(frozen=True)
class Array:
    """An array in the metadata. Vocabularies are large, so the items stay on disk until asked for."""

    path: Path
    offset: int
    kind: int
    count: int
    n_bytes: int
    digest: str

    def __len__(self) -> int:
        return self.count

    def raw(self) -> bytes:
        """The items as they are stored, which is the quick way to compare two arrays."""
        with _opened(self.path) as file:
            file.seek(self.offset)
            data = file.read(self.n_bytes)
        if xxh3_128_hexdigest(data) != self.digest:
            raise ModelFileError(f"{self.path} has changed since it was opened. Load it again.")
        return data

    def read(self) -> list[Any]:
        """The items: numbers, or `bytes` for strings, since tokens need not be valid UTF-8."""
        cursor = _Cursor(self.raw())
        if self.kind == _STRING:
            return cursor.strings(self.count)
        return list(cursor.take(f"{self.count}{_SCALARS[self.kind]}"))


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # of the first shard: numbers, booleans, strings and `Array`s
    tensors: tuple[Tensor, ...]  # of every shard
    shards: tuple[Path, ...]
    digest: str  # of all that comes before the weights, in every shard
    places: tuple[tuple[Path, int], ...]  # each tensor's file and offset
    versions: tuple[tuple[int, ...], ...] = ()  # of the shards that were read

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.n_bytes for tensor in self.tensors)

    @property
    def table_bytes(self) -> int:
        """Of the weights, those in tables of which a token only looks up its own row."""
        sizes = {tensor.name: tensor.n_bytes for tensor in self.tensors}
        embeddings = sizes.get("token_embd.weight", 0) * ("output.weight" in sizes)
        return embeddings + sizes.get("per_layer_token_embd.weight", 0)

    @property
    def expert_bytes(self) -> tuple[int, float]:
        """Of all the experts of an ordinary pass, and the share of them that a token uses."""
        size = sum(each.n_bytes for each in self._trunk if "_exps." in each.name)
        return size, min(self.count("expert_used_count") / (self.count("expert_count") or 1), 1.0) or 1.0

    @property
    def bytes_per_token(self) -> int:
        """Of the weights that a pass of one token reads."""
        experts, used = self.expert_bytes
        return sum(each.n_bytes for each in self._trunk) - self.table_bytes - int(experts * (1 - used))

    @property
    def _trunk(self) -> list[Tensor]:
        layers, extra = self.count("block_count"), self.count("nextn_predict_layers")
        mtp = tuple(f"blk.{layers - 1 - n}." for n in range(min(extra, len(self.tensors))))
        return [tensor for tensor in self.tensors if not tensor.name.startswith(mtp)]

    @property
    def matrix_types(self) -> list[str]:
        return sorted({tensor.type for tensor in self.tensors if len(tensor.shape) > 1})

    def setting(self, key: str, default: Any = None) -> Any:
        """A metadata value of the file's own architecture."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def count(self, key: str) -> int:
        """As `setting`, but 0 for a value that is absent or no count."""
        value = self.setting(key)
        return value if type(value) is int and value > 0 else 0


def validate(path: Path) -> Path:
    """Check that a model's files are all there and whole. Returns the first shard."""
    return read_header(path).shards[0]


def read_header(path: Path) -> Header:
    """The header of a model, given any of its shards. Raises `ModelFileError` for a bad file."""
    given = _read(path)
    count = given.metadata.get("split.count", 0)
    if not isinstance(count, int):
        raise ModelFileError(f"{path} is damaged: its shard count is not a number.")
    if count <= 1:
        return replace(given, metadata=dict(given.metadata), shards=(path,))

    shards = tuple(path.with_name(name) for name in shard_names(path.name))
    if len(shards) != count:
        raise ModelFileError(
            f"{path} is one of {count} shards, so its name must end like -00001-of-{count:05}.gguf."
        )
    parts = []
    for number, shard in enumerate(shards):
        if not shard.exists():
            raise ModelFileError(f"{shard} is missing: it is shard {number + 1} of {count}.")
        parts.append(_read(shard))
        if parts[-1].metadata.get("split.no") != number:
            raise ModelFileError(f"{shard} is not shard {number + 1} of this model. Download it again.")
    tensors = tuple(tensor for part in parts for tensor in part.tensors)
    if parts[0].metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ModelFileError(f"The shards of {shards[0]} do not belong together. Download them again.")
    places = tuple(place for part in parts for place in part.places)
    return Header(
        dict(parts[0].metadata),
        tensors,
        shards,
        "".join(part.digest for part in parts),
        places,
        tuple(part.versions[0] for part in parts),
    )


def shard_names(name: str) -> list[str]:
    """The names of all shards, in order, given the name of one. An unsplit file is its only shard."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]


class _Damaged(Exception):
    """The header contradicts itself."""


class _Cursor:
    """Reads little-endian values. Reading past the end raises `EOFError` or `struct.error`."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def skip(self, n_bytes: int) -> None:
        self.at += n_bytes
        if self.at > len(self.data):
            raise EOFError

    def digest(self, start: int) -> str:
        return xxh3_128_hexdigest(memoryview(self.data)[start : self.at])

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self.data, self.at)
        self.skip(struct.calcsize("<" + layout))
        return values

    def text(self) -> str:
        (length,) = self.take("Q")
        self.skip(length)
        return self.data[self.at - length : self.at].decode(errors="replace")

    def strings(self, count: int) -> list[bytes]:
        data, at, found = self.data, self.at, []
        for left in range(count, 0, -_RUN):
            run = left >= _RUN and _short_strings().match(data, at)
            if run and data.count(0, at, run.end()) == 7 * _RUN:  # so only their lengths hold zeros
                found += [each[:-1] for each in (run[0] + b".").split(bytes(7))[1:]]
                at = run.end()
                continue
            for _ in range(min(left, _RUN)):
                start = at + 8
                at = start + _length_at(data, at)[0]
                found.append(data[start:at])
        self.skip(at - self.at)
        return found

    def skip_strings(self, count: int) -> None:
        data, at = self.data, self.at
        for left in range(count, 0, -_RUN):
            if left >= _RUN and (run := _short_strings().match(data, at)):
                at = run.end()
                continue
            for _ in range(min(left, _RUN)):
                at += 8 + _length_at(data, at)[0]
        self.skip(at - self.at)


@functools.cache
def _short_strings() -> re.Pattern[bytes]:
    """Matches a run of short strings. Half a million merges are skipped several times faster this way."""
    one = b"|".join(re.escape(struct.pack("<Q", length)) + b".{%d}" % length for length in range(1, 64))
    return re.compile(b"(?:%s){%d}" % (one, _RUN), re.DOTALL)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _Damaged as error:
        raise ModelFileError(f"{path} is damaged: {error}. Download it again.") from None


def _read(path: Path) -> Header:
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise ModelFileError(f"{path} does not exist.") from None
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}.") from error
    if not path.is_file():
        raise ModelFileError(
            f"{path} is {'a folder' if path.is_dir() else 'a device or pipe'}, not a GGUF file."
        )
    if status.st_size == 0:
        raise ModelFileError(f"{path} is empty. Download it again.")
    with _opened(path) as file:
        version = version_of(file)
    return _parse(path.absolute(), version)


def version_of(file: BinaryIO) -> tuple[int, ...]:
    """What changes with the file's bytes, even if a copy keeps its size and date."""
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns, stamp_of(file)[-1]


def stamp_of(file: BinaryIO) -> tuple[int, ...]:
    """What one system call tells of writes. It ends with the time of the last change of any kind."""
    if sys.platform == "win32":  # where `fstat` takes several calls, and its ctime is the time of creation
        import ctypes
        import msvcrt

        handle, times = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), (ctypes.c_int64 * 5)()
        ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times))
        return times[2], times[3]  # FILE_BASIC_INFO's LastWriteTime and ChangeTime
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=16)
def _parse(path: Path, version: tuple[int, ...]) -> Header:
    with _opened(path) as file:
        size = os.fstat(file.fileno()).st_size
        for length in _READS:
            file.seek(0)
            with suppress(EOFError, OverflowError, struct.error):
                return replace(
                    _header(_Cursor(file.read(min(length, size))), path, size), versions=(version,)
                )
            if length >= size:
                raise ModelFileError(f"{path} is cut short or damaged in its header. Download it again.")
        raise _Damaged(f"its header does not end within {MAX_BYTES >> 20} MiB")


def _header(cursor: _Cursor, path: Path, size: int) -> Header:
    _check_magic(path, cursor.data[:64])
    _, version, n_tensors, n_keys = cursor.take("IIQQ")
    if version not in (2, 3):
        kind = "big-endian" if version & 0xFFFF == 0 and version else f"version {version}"
        raise ModelFileError(f"{path} is a {kind} GGUF file, which llama.cpp cannot read here.")
    if max(n_keys, n_tensors) > MAX_ENTRIES:
        raise ModelFileError(
            f"{path} is cut short or damaged: it claims over {MAX_ENTRIES:,} tensors or keys."
        )
    metadata: dict[str, Any] = {}
    for _ in range(n_keys):
        key = cursor.text()
        if not key or key in metadata:
            raise _Damaged("a metadata key is empty or repeated")
        metadata[key] = _value(cursor, path, key)

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise _Damaged("its alignment is not a power of two")
    tensors, offsets, end = [], [], 0
    for _ in range(n_tensors):
        tensors.append(_tensor(cursor))
        end += -end % alignment
        if cursor.take("Q")[0] != end:
            raise _Damaged(f"tensor {tensors[-1].name[:64]!r} is out of place")
        offsets.append(end)
        end += tensors[-1].n_bytes
    start = cursor.at + -cursor.at % alignment
    if tensors and size < (needed := start + end):
        raise ModelFileError(f"{path} is cut short: it has {size:,} of {needed:,} bytes. Download it again.")
    places = tuple((path, start + offset) for offset in offsets)
    return Header(metadata, tuple(tensors), (path,), cursor.digest(0), places)


def _check_magic(path: Path, start: bytes) -> None:
    if b"GGUF".startswith(start[:4]):
        return
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        hint = "it is an HTML page. Download the file itself, not the page that links to it"
    elif start.startswith(b"version https://git-lfs"):
        hint = "it is a Git LFS pointer. Run `git lfs pull`"
    elif start[8:10] == b'{"':
        hint = "it holds safetensors. Give its folder instead, to have it converted"
    else:
        hint = "it does not start with 'GGUF'"
    raise ModelFileError(f"{path} is not a GGUF file: {hint}.")


def _value(cursor: _Cursor, path: Path, key: str) -> Any:
    (kind,) = cursor.take("I")
    if kind in _SCALARS:
        return cursor.take(_SCALARS[kind])[0]
    if kind == _STRING:
        return cursor.text()
    item_kind, count = cursor.take("IQ") if kind == _ARRAY else (-1, 0)
    start = cursor.at
    if item_kind in _SCALARS:
        cursor.skip(count * struct.calcsize("<" + _SCALARS[item_kind]))
    elif item_kind != _STRING:
        raise _Damaged(f"{key[:64]!r} has a value of unknown type")
    elif count * 8 > len(cursor.data):
        raise EOFError
    elif key == "tokenizer.ggml.tokens":
        if count > MAX_TOKENS:
            raise _Damaged(f"it claims more than {MAX_TOKENS:,} tokens")
        cursor.skip_strings(count)
        if (digest := cursor.digest(start)) not in _distinct:
            cursor.at = start
            _check_distinct(cursor.strings(count))
            _distinct.add(digest)
    else:
        cursor.skip_strings(count)
    return Array(path, start, item_kind, count, cursor.at - start, cursor.digest(start))


def _check_distinct(tokens: list[bytes]) -> None:
    """llama.cpp aborts the process on a repeated token. It reads each as a C string and names empty ones."""
    if b"\0" in b"".join(tokens):
        tokens = [token.partition(b"\0")[0] for token in tokens]
    repeats = len(tokens) - len(set(tokens))
    if repeats and repeats != tokens.count(b"") - 1:
        raise _Damaged("its vocabulary repeats a token")


def _tensor(cursor: _Cursor) -> Tensor:
    name = cursor.text()
    (rank,) = cursor.take("I")
    if rank > 4:
        raise _Damaged(f"tensor {name[:64]!r} has {rank} dimensions")
    shape = cursor.take(f"{rank}Q")
    (kind,) = cursor.take("I")
    if kind not in _TYPES:
        raise _Damaged(f"tensor {name[:64]!r} has type {kind}, which this llama.cpp does not know")
    type_name, block, block_bytes = _TYPES[kind]
    if shape and shape[0] % block:
        raise _Damaged(f"the rows of tensor {name[:64]!r} are not whole {type_name} blocks")
    return Tensor(name, type_name, shape, math.prod(shape) // block * block_bytes)
