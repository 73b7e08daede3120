"""Long jobs: how they report their progress, and the lock that lets one process at a time do one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

Progress = Callable[[str, int, int | None], None]
"""Called with what is being done, the bytes done so far, and the total if it is known."""


def silent(what: str, done: int, total: int | None) -> None:
    """The `Progress` of a caller that gave none."""


@contextmanager
def exclusive(lock_file: Path, what: str, progress: Progress) -> Iterator[None]:
    """Hold a lock that the operating system releases if the process dies."""
    from filelock import FileLock, Timeout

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
