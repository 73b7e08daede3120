"""Runs Python work during a pass, on the thread that called for the pass, while the pool takes its share."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_thread = threading.local()


class Alongside(Generic[T]):
    """`work` runs once: in the block's first pass on several threads, or else at its end. It may run no pass.

    Its `result`, or its error, comes after the block.
    """

    result: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._error = work, list[BaseException]()

    def __enter__(self) -> "Alongside[T]":
        _thread.waiting = self
        return self

    def __exit__(self, *_: object) -> None:
        _run_waiting()
        if self._error:
            raise self._error.pop()

    def _run(self) -> None:
        try:
            self.result = self._work()
        except BaseException as error:  # it cannot pass through C
            self._error.append(error)


def _run_waiting() -> None:
    if work := vars(_thread).pop("waiting", None):
        work._run()


_callback = ctypes.CFUNCTYPE(None)(_run_waiting)


def waiting() -> Any:
    """What the next pass should call, or None."""
    return _callback if hasattr(_thread, "waiting") else None
