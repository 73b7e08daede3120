"""Notices when a loaded model's file changes. Weights are read from its mapping, so they change with it."""

import ctypes
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from localspec.engine.kernels import binding
from localspec.errors import ModelFileError, ReplacedError
from localspec.gguf_header import stamp_of, version_of

_SAMPLES, _SAMPLE_BYTES, _BLOCK = 64, 512, 1 << 20


class Watch:
    """The files of a model, held open. Renaming, replacing or deleting one changes nothing that is loaded."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files: list[_File] = []
        try:
            self._files.extend(map(_File, paths))
        except OSError as error:
            self.close()
            raise ModelFileError(f"Cannot read {error.filename}: {error.strerror}.") from error

    @property
    def changed(self) -> bool:
        """Whether a change has been noticed."""
        return any(file.changed for file in self._files)

    @property
    def identities(self) -> list[tuple[object, ...]]:
        """Name the files that were opened, whatever their paths hold now."""
        return [file.identity for file in self._files]

    def contents(self, index: int) -> Iterator[bytes]:
        """The bytes of one of those files, in blocks."""
        file = self._files[index]
        for start in range(0, file.version[0], _BLOCK):
            yield file.read(start, _BLOCK)

    def read(self, path: Path, start: int, size: int) -> bytes:
        return next(file for file in self._files if file.path == path).read(start, size)

    def require_in_place(self, versions: Sequence[tuple[int, ...]]) -> None:
        """Raise unless the paths have held these files, of these `versions`, all along."""
        for file, version in zip(self._files, versions, strict=True):
            with suppress(OSError), file.path.open("rb") as now:
                if version_of(now) == version:
                    continue
            raise ReplacedError(f"{file.path} was replaced while it loaded. Load it again.")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For work that reads the weights. A change before or during it raises `ModelFileError`."""
        self._require_same()
        begin, end = _handler()
        places = [begin(file.handle.fileno(), *file.version) for file in self._files]
        try:
            yield
        finally:
            for file, place in zip(self._files, places, strict=True):
                file.changed |= end(place)
            self._require_same()  # also in place of an error that the change may have caused

    def _require_same(self) -> None:
        for file in self._files:
            if not file.is_same():
                raise ModelFileError(
                    f"{file.path} was changed while it was loaded. Load it again. "
                    "To update a model that is in use, write a new file and rename it."
                )

    def close(self) -> None:
        while self._files:
            self._files.pop().handle.close()


class _File:
    def __init__(self, path: Path) -> None:
        self.path, self.changed = path, False
        self.handle = path.open("rb", buffering=0)
        self._stamp, version = stamp_of(self.handle), version_of(self.handle)
        self.version = version[1:3]  # the size, and the time of writing
        self.identity = (str(path.resolve()), *version)
        self._lock = threading.Lock()  # of the handle's position
        self._samples = self._sample()

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self.handle.seek(start)
            return self.handle.read(size)

    def is_same(self) -> bool:
        with suppress(OSError):
            stamp = stamp_of(self.handle)
            # A rename moves only the time of change, but so does a copy that keeps the old size and date.
            if not self.changed and (stamp == self._stamp or self._looks_the_same()):
                self._stamp = stamp
                return True
        self.changed = True
        return False

    def _looks_the_same(self) -> bool:
        return version_of(self.handle)[1:3] == self.version and self._sample() == self._samples

    def _sample(self) -> bytes:
        digest, size = xxhash.xxh3_128(), self.version[0]
        for index in range(_SAMPLES):
            digest.update(self.read(size * index // _SAMPLES, _SAMPLE_BYTES))
        return digest.digest()


@cache
def _handler() -> tuple[Any, Any]:
    """The calls of kernels/watch.c, made without giving up Python's lock."""
    library, number = binding.library(), ctypes.c_int64
    begin = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, number, number)(("ls_watch_begin", library))
    return begin, ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_int)(("ls_watch_end", library))
