"""The folder of the disk prompt cache: its entries, the thread that writes them, and its size.

A prompt is a chain of blocks. An entry holds either the cached rows of up to `BLOCK` tokens from the start of
a block, or the recurrent state after them, and is named by all that comes before it and by its own tokens.
Nothing is locked: an entry appears whole, never changes, and may vanish at any time.
"""

import hashlib
import logging
import os
import re
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from localspec import storage
from localspec.errors import StorageError

log = logging.getLogger("localspec")

VERSION, BLOCK = 1, 128
_HEAD = struct.Struct("<8sIIQ16s")  # magic, version, tokens, bytes of data, checksum; then tokens and data
_MAGIC = b"LSPROMPT"
_NAME = re.compile(r"(\d+)-([0-9a-f]{32})-([0-9a-f]{32})\.(rows|state|model)")
_PARTIAL = re.compile(rf"\.{_NAME.pattern}\.\w+\.partial")
_ABANDONED_SECONDS = 600  # after which a partial file is that of a process that died
_BACKLOG_BYTES = 512 << 20  # waiting to be written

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
        return hashlib.blake2b(self.parent.encode() + _packed(self.tokens), digest_size=16).hexdigest()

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


class Listing:
    """The entries that were in a folder at one moment."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[tuple[str, str], set[str]] = {}
        for file in _files(folder):
            if match := _NAME.fullmatch(file.name):
                self._names.setdefault((match[2], match[4]), set()).add(file.name)

    def __contains__(self, entry: Entry) -> bool:
        return entry.name in self._names.get((entry.parent, entry.kind), ())

    def beside(self, entry: Entry) -> Iterator[Entry]:
        """Those of its kind that follow the same blocks. Only their tokens are read.

        One whose tokens are damaged is removed, or else its name would keep it from being written again.
        """
        for name in self._names.get((entry.parent, entry.kind), ()):
            with suppress(OSError):
                with (self._folder / name).open("rb") as file:
                    head = file.read(_HEAD.size + 4 * BLOCK).ljust(_HEAD.size + 4 * BLOCK)
                count = min(_HEAD.unpack_from(head)[2], BLOCK)
                other = entry._replace(tokens=np.frombuffer(head, "<u4", count, _HEAD.size).tolist())
                if other.name == name:
                    yield other
                else:
                    (self._folder / name).unlink()


class PromptFiles:
    """The entries under `directory`, of at most `max_bytes`. Raises OSError if it cannot be made private."""

    def __init__(self, directory: Path, max_bytes: int, *, quiet: bool = False) -> None:
        self.folder, self.max_bytes = directory / f"prompts-v{VERSION}", max_bytes
        self._make_folder()
        self._complained = quiet
        self._start_writer()
        self._jobs.put(self._trim)  # the limit may be lower than it was

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        facts = self.folder.stat()
        if hasattr(os, "geteuid") and facts.st_uid != os.geteuid():
            raise PermissionError(0, "It belongs to another user")
        if facts.st_mode & 0o077:
            self.folder.chmod(0o700)

    def _start_writer(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._waiting: dict[str, int] = {}  # the size of each entry in the queue
        self._writer = threading.Thread(target=self._work, name="localspec-prompt-cache", daemon=True)
        self._writer.start()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # and its data

    def listing(self) -> Listing:
        return Listing(self.folder)

    def has(self, entry: Entry) -> bool:
        """Whether it is stored, or about to be."""
        return entry.name in self._waiting or os.path.isfile(self.folder / entry.name)  # noqa: PTH113 (never raises)

    def read(self, entry: Entry, size: int) -> Data | None:
        """Its data, which must have this size. None if it is gone, or damaged: then it is removed."""
        path = self.folder / entry.name
        data = np.empty(size, np.uint8)
        try:
            with path.open("rb") as file:
                head = file.read(_HEAD.size + 4 * len(entry.tokens))
                if file.readinto(data.data) == size and not file.read(1) and head == _head(entry, data):
                    return data
            path.unlink()
        except OSError:
            pass
        return None

    def has_room(self, size: int) -> bool:
        """Whether the queue can take this much more. A slow disk must not fill the memory."""
        if not self._writer.is_alive():  # in the child of a fork
            self._start_writer()
        return not self._waiting or sum(self._waiting.copy().values()) + size <= _BACKLOG_BYTES

    def write(self, entry: Entry, data: Data, needs: Sequence[Entry] = ()) -> None:
        """Store it in the background. It is useless without `needs`, so those count as used too."""

        def job() -> None:
            try:
                self._write(entry, data)
            except (OSError, StorageError) as error:
                if not self._complained:
                    log.warning("Some prompts are not kept on disk. %s", error)
                self._complained = True
            finally:
                self._waiting.pop(entry.name, None)
            self.touch([*needs, entry])
            self._trim()

        self._waiting[entry.name] = data.nbytes
        self._jobs.put(job)

    def _write(self, entry: Entry, data: Data) -> None:
        self._make_folder()  # it may have been deleted
        with storage.atomic_path(self.folder / entry.name) as partial:
            partial.touch(0o600, exist_ok=False)
            with partial.open("wb") as file:
                file.write(_head(entry, data))
                file.write(data.data)
        for other in self.listing().beside(entry) if entry.kind == "rows" else ():
            if other != entry and other.tokens == entry.tokens[: len(other.tokens)]:  # this one holds it all
                with suppress(OSError):
                    (self.folder / other.name).unlink()

    def touch(self, entries: Sequence[Entry]) -> None:
        """Mark them as used. They get one time, so that a chain is evicted from its end."""
        now = time.time_ns()
        for entry in entries:
            with suppress(OSError):
                os.utime(self.folder / entry.name, ns=(now, now))

    def _trim(self) -> None:
        """Remove what dead processes left, and the least recently used entries beyond the limit."""
        entries = []
        for file in _files(self.folder):
            with suppress(OSError):
                facts = file.stat()
                if match := _NAME.fullmatch(file.name):
                    rank = facts.st_mtime_ns, -int(match[1]), match[4] != "state"
                    entries.append((rank, facts.st_size, file.name))
                elif _PARTIAL.fullmatch(file.name) and facts.st_mtime < time.time() - _ABANDONED_SECONDS:
                    Path(file).unlink()
        total = 0
        for _, size, name in sorted(entries, reverse=True):
            if (total := total + size) > self.max_bytes:
                with suppress(OSError):
                    (self.folder / name).unlink()

    def close(self) -> None:
        """Wait for the writes."""
        self._jobs.put(None)
        self._writer.join()


def stored_bytes(tokens: int, data_bytes: int) -> int:
    """What the rows of a text take on disk, with at most one state, if their data has this size."""
    return (tokens // BLOCK + 2) * _HEAD.size + 4 * (tokens + BLOCK) + data_bytes


def _files(folder: Path) -> list["os.DirEntry[str]"]:
    with suppress(OSError), os.scandir(folder) as found:
        return [file for file in found if file.is_file(follow_symlinks=False)]
    return []


def _packed(tokens: list[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def _head(entry: Entry, data: Data) -> bytes:
    """The checksum covers the name, so that an entry is good in no other place."""
    checksum = xxhash.xxh3_128(entry.name.encode())
    checksum.update(data.data)
    head = _HEAD.pack(_MAGIC, VERSION, len(entry.tokens), data.nbytes, checksum.digest())
    return head + _packed(entry.tokens)
