"""Where localspec keeps its data, how files get there whole or not at all, and how text is read."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from localspec.errors import StorageError

_ENCODINGS = ["ascii", "cp1252", "utf-8", "utf-8-sig"]
_ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]


def home() -> Path:
    """The folder of all stored data: `LOCALSPEC_HOME`, or the platform's user data folder."""
    chosen = os.environ.get("LOCALSPEC_HOME")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_data_path("localspec", False)


def file_identity(path: Path) -> tuple[str, int, int]:
    """Changes when the file is replaced, and is known without reading it."""
    facts = path.stat()
    return str(path.resolve()), facts.st_size, facts.st_mtime_ns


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


def encoding_of(data: bytes) -> str:
    """The encoding of a text or of its start: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    import chardet  # slow to import

    found = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS)["encoding"]
    return "utf-8" if found is None or found == "ascii" else found  # an ASCII start may go on in UTF-8


def decode_text(data: bytes) -> str:
    """Text as editors and shells save it, without its byte order mark."""
    return data.decode(encoding_of(data), "replace").lstrip("\ufeff")
