"""The folder of the disk prompt cache, and the thread that writes to it.

Nothing is locked: an entry appears whole, never changes, and may vanish at any time.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from localspec import storage
from localspec.cache.entries import PREAMBLE, VERSION, Data, Entry, preamble_of
from localspec.cache.entry_index import Index
from localspec.errors import StorageError

log = logging.getLogger("localspec")

_BACKLOG_BYTES = 512 << 20  # waiting to be written


class PromptFiles:
    """The entries under `directory`, of at most `max_bytes`. Raises OSError if it cannot be made private."""

    def __init__(self, directory: Path, max_bytes: int, *, quiet: bool = False) -> None:
        self.folder, self.max_bytes = directory / f"prompts-v{VERSION}", max_bytes
        self._make_folder()
        self._complained = quiet
        self._start_writer()
        self._jobs.put(lambda: self._index.trim(recount=True))  # the limit may be lower than it was

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        facts = self.folder.stat()
        if hasattr(os, "geteuid") and facts.st_uid != os.geteuid():
            raise PermissionError(0, "It belongs to another user")
        if facts.st_mode & 0o077:
            self.folder.chmod(0o700)

    def _start_writer(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._index = Index(self.folder, self.max_bytes)
        self._waiting: dict[str, int] = {}  # the size of each entry in the queue
        self._writer = threading.Thread(target=self._work, name="localspec-prompt-cache", daemon=True)
        self._writer.start()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # and its data

    @property
    def index(self) -> Index:
        if not self._writer.is_alive():  # in the child of a fork
            self._start_writer()
        return self._index

    def is_stored(self, entry: Entry) -> bool:
        return os.path.isfile(self.folder / entry.name)  # noqa: PTH113 (never raises)

    def has(self, entry: Entry) -> bool:
        """Whether it is stored, or about to be."""
        return entry.name in self._waiting or self.is_stored(entry)

    def read(self, entry: Entry, size: int) -> Data | None:
        """Its data, which must have this size. None if it is gone, or damaged: then it is removed."""
        path = self.folder / entry.name
        data = np.empty(size, np.uint8)
        try:
            with path.open("rb") as file:
                preamble = file.read(PREAMBLE.size + 4 * len(entry.tokens))
                if (
                    file.readinto(data.data) == size
                    and not file.read(1)
                    and preamble == preamble_of(entry, data)
                ):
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
            self._index.trim()

        self._waiting[entry.name] = data.nbytes
        self._jobs.put(job)

    def _write(self, entry: Entry, data: Data) -> None:
        self._make_folder()  # it may have been deleted
        with self._index.adding(entry), storage.atomic_path(self.folder / entry.name) as partial:
            partial.touch(0o600, exist_ok=False)
            with partial.open("wb") as file:
                file.write(preamble_of(entry, data))
                file.write(data.data)
        for other in self._index.starts_of(entry) if entry.kind == "rows" else ():
            if other != entry:  # this one holds it all
                self._index.remove(other.name)

    def touch(self, entries: Sequence[Entry]) -> None:
        """Mark them as used. They get one time, so that a chain is evicted from its end."""
        now = time.time_ns()
        for entry in entries:
            with suppress(OSError):
                os.utime(self.folder / entry.name, ns=(now, now))

    def close(self) -> None:
        """Wait for the writes."""
        self._jobs.put(self._index.settle)
        self._jobs.put(None)
        self._writer.join()
