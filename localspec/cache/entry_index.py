"""What the folder of the disk prompt cache holds, kept in memory so that no request has to go through it."""

import os
import re
import threading
import time
from bisect import bisect_left, insort
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from localspec.cache.entries import BLOCK, NAME, PREAMBLE, Entry, packed
from localspec.engine.protocol import common_prefix

_PARTIAL = re.compile(rf"\.{NAME.pattern}\.\w+\.partial")
_ABANDONED_SECONDS = 600  # after which a partial file is that of a process that died
_SLACK = 16  # a sixteenth of the entries may be added, or go beyond need, between two counts of the folder


class _Siblings:
    """The entries of one kind that follow the same blocks. Their tokens are read when first needed."""

    def __init__(self) -> None:
        self.unread: set[str] = set()
        self.tokens: dict[str, bytes] = {}  # by name
        self.in_order: list[bytes] = []


class Index:
    """Threads may share one. Other processes' changes are taken in when the folder's time shows some."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._lock = threading.RLock()
        self._names: set[str] = set()
        self._siblings: dict[tuple[str, str], _Siblings] = {}
        self._changing = 0
        self._seen: int | None = None  # the folder's time, when this last agreed with it
        self._bytes = self._added = 0  # at least the entries' size, but for other processes'; since the count

    def nearest(self, entry: Entry) -> Entry | None:
        """The one beside `entry` that starts with the most of its tokens."""
        with self._lock:
            found = self._beside(entry)
            at = bisect_left(found, packed(entry.tokens))
            neighbours = [np.frombuffer(each, "<u4").tolist() for each in found[max(at - 1, 0) : at + 1]]
        best = max(neighbours, key=lambda tokens: common_prefix(tokens, entry.tokens), default=None)
        return None if best is None else entry._replace(tokens=best)

    def starts_of(self, entry: Entry) -> list[Entry]:
        """Those beside `entry` whose tokens are its first ones."""
        with self._lock:
            found, whole = self._beside(entry), packed(entry.tokens)
            starts = [whole[:size] for size in range(4, len(whole) + 1, 4)] if found else []
            held = [start for start in starts if found[(at := bisect_left(found, start)) : at + 1] == [start]]
        return [entry._replace(tokens=entry.tokens[: len(start) // 4]) for start in held]

    @contextmanager
    def adding(self, entry: Entry) -> Iterator[None]:
        """For the writing of an entry."""
        with self._own_change():
            yield
            size = (self._folder / entry.name).stat().st_size
            with self._lock:
                self._bytes, self._added = self._bytes + size, self._added + 1
                self._note(entry.name)

    def remove(self, name: str) -> None:
        with self._lock, self._own_change(), suppress(OSError):
            self._forget(name)
            (self._folder / name).unlink()

    def trim(self, *, recount: bool = False) -> None:
        """Remove what dead processes left, and the least recently used entries beyond the limit."""
        if not recount and self._bytes <= self._max_bytes and self._added <= len(self._names) // _SLACK:
            return
        entries = []
        for file in self._list():
            with suppress(OSError):
                facts = file.stat()
                if match := NAME.fullmatch(file.name):
                    entries.append(
                        (facts.st_mtime_ns, -int(match[1]), match[4] != "state", facts.st_size, file.name)
                    )
                elif _PARTIAL.fullmatch(file.name) and facts.st_mtime < time.time() - _ABANDONED_SECONDS:
                    Path(file).unlink()
        entries.sort(reverse=True)
        self._bytes, self._added = sum(each[3] for each in entries), 0
        extra = len(entries) // _SLACK if self._bytes > self._max_bytes else 0
        while self._bytes > self._max_bytes or (extra := extra - 1) > 0:
            *_, size, name = entries.pop()
            self._bytes -= size
            self.remove(name)
            extra = min(extra, len(entries))

    def settle(self) -> None:
        """After the last write."""
        self.trim(recount=bool(self._added))

    @contextmanager
    def _own_change(self) -> Iterator[None]:
        """The folder's time moves meanwhile, and that is no reason to list it."""
        with self._lock:
            self._refresh()
            self._changing += 1
        try:
            yield
        finally:
            with self._lock:
                self._changing -= 1
                self._seen = self._time()

    def _refresh(self) -> None:
        if not self._changing and self._seen != self._time():
            self._list()

    def _time(self) -> int:
        with suppress(OSError):
            return self._folder.stat().st_mtime_ns
        return 0

    def _list(self) -> list["os.DirEntry[str]"]:
        with self._lock:
            self._seen, files = self._time(), []
            with suppress(OSError), os.scandir(self._folder) as found:
                files = [file for file in found if file.is_file(follow_symlinks=False)]
            names = {file.name for file in files}
            for name in self._names - names:
                self._forget(name)
            for name in names - self._names:
                self._note(name)
        return files

    def _note(self, name: str) -> None:
        if name not in self._names and (match := NAME.fullmatch(name)):
            self._names.add(name)
            self._siblings.setdefault((match[2], match[4]), _Siblings()).unread.add(name)

    def _forget(self, name: str) -> None:
        if name in self._names and (match := NAME.fullmatch(name)):
            self._names.remove(name)
            siblings = self._siblings[match[2], match[4]]
            siblings.unread.discard(name)
            if name in siblings.tokens:
                del siblings.in_order[bisect_left(siblings.in_order, siblings.tokens.pop(name))]
            if not (siblings.unread or siblings.tokens):
                del self._siblings[match[2], match[4]]

    def _beside(self, entry: Entry) -> list[bytes]:
        """The siblings' tokens. One whose tokens are damaged is removed, so that it can be written again."""
        self._refresh()
        siblings = self._siblings.get((entry.parent, entry.kind)) or _Siblings()
        for name in list(siblings.unread):
            preamble = b""
            with suppress(OSError), (self._folder / name).open("rb", 0) as file:
                preamble = file.read(PREAMBLE.size + 4 * BLOCK)
            preamble = preamble.ljust(PREAMBLE.size + 4 * BLOCK)
            tokens = np.frombuffer(
                preamble, "<u4", min(PREAMBLE.unpack_from(preamble)[2], BLOCK), PREAMBLE.size
            )
            if entry._replace(tokens=tokens.tolist()).name != name:
                self.remove(name)
                continue
            siblings.unread.remove(name)
            siblings.tokens[name] = tokens.tobytes()
            insort(siblings.in_order, siblings.tokens[name])
        return siblings.in_order
