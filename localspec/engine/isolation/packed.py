"""Lets a thread that waits for a load say how far it has got. Most of a load is repacking weights."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_thread = threading.local()


def packed_bytes() -> int:
    from localspec.engine.kernels.binding import library  # late: it loads llama.cpp

    return int(library().ls_packed_bytes())


@contextmanager
def watching(report: Callable[[int], None]) -> Iterator[None]:
    """Whenever this thread wakes from a wait, `report` gets the bytes packed since, here or in a child."""
    _thread.report, _thread.done = report, -packed_bytes()
    try:
        yield
    finally:
        _thread.report = None


def tick(more_in_child: int = 0) -> None:
    if report := getattr(_thread, "report", None):
        _thread.done += more_in_child
        report(_thread.done + packed_bytes())
