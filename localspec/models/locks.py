"""Lets one process at a time download or convert a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from localspec.models.progress import Progress


@contextmanager
def exclusive(lock_file: Path, what: str, progress: Progress) -> Iterator[None]:
    """Hold a lock that the operating system releases if the process dies."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    while True:
        try:
            lock.acquire(timeout=1)
            break
        except Timeout:
            progress(f"Waiting for another process that is fetching {what}", 0, None)
    try:
        yield
    finally:
        lock.release()
