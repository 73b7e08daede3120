"""Where localspec keeps its data, and how files get there whole or not at all."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from localspec.errors import ConfigError, LocalSpecError, StorageError


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` replaced where that home is known. `Path.expanduser` would raise where it is not."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def home() -> Path:
    """The folder of all stored data: `LOCALSPEC_HOME`, or the platform's user data folder."""
    chosen = os.environ.get("LOCALSPEC_HOME")
    try:
        return expanded(chosen).absolute() if chosen else platformdirs.user_data_path("localspec", False)
    except RuntimeError:  # a user with no home: nothing is found there, and a write says what to set
        return Path(os.devnull, "set LOCALSPEC_HOME")


def file_identity(path: Path) -> tuple[str, int, int]:
    """Changes when the file is replaced, and is known without reading it."""
    facts = path.stat()
    return str(path.resolve()), facts.st_size, facts.st_mtime_ns


def name_of(facts: object) -> str:
    """A file name that stands for any facts that JSON can hold."""
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def read_up_to(path: Path, limit: int, what: str, failure: type[LocalSpecError] = ConfigError) -> bytes:
    """The bytes of a file that a user named. `what` it is, as in "the receipt", goes into an error."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise failure(f"Cannot read {what} {path}: {getattr(error, 'strerror', None) or error}.") from error
    if len(data) > limit:
        raise failure(f"{path} is too large for {what}: the limit is {limit >> 20} MiB.")
    return data


@contextmanager
def atomic_path(final: Path) -> Iterator[Path]:
    """Yield a temporary path beside `final`; it gets the final name only if the block succeeds."""
    partial = final.with_name(f".{final.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(final)
    except OSError as error:
        raise StorageError(f"Cannot write {final}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
