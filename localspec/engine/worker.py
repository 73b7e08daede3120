"""The one thread that runs llama.cpp.

OpenMP keeps a team of threads for each thread that calls it, and once those outnumber the cores it stops
spinning at barriers, which slows every pass. One caller also leaves the main thread free to take Ctrl-C.

Only `SimpleQueue` passes work and results. The locks of an executor and its futures are taken in Python code,
where Ctrl-C can leave them held for good.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
Answers = SimpleQueue[tuple[Any, BaseException | None]]

_jobs: SimpleQueue[tuple[Callable[[], Any], Answers]]
_thread: threading.Thread


def _start() -> None:
    global _jobs, _thread
    _jobs = SimpleQueue()
    _thread = threading.Thread(target=_serve, name="localspec-engine", daemon=True)
    _thread.start()


def _serve() -> None:
    while True:
        _do(*_jobs.get())  # a call of its own, so that a finished job keeps nothing alive


def _do(work: Callable[[], Any], answers: Answers) -> None:
    try:
        answers.put((work(), None))
    except BaseException as error:
        answers.put((None, error))


def _ask(work: Callable[[], T]) -> tuple[T, BaseException | None]:
    answers: Answers = SimpleQueue()
    _jobs.put((work, answers))
    return answers.get()


def on_engine_thread(work: Callable[[], T], interrupt: Callable[[], None] = lambda: None) -> T:
    """Run `work` there and wait. If the wait is broken off, call `interrupt` and let the work end first."""
    if threading.current_thread() is _thread:
        return work()
    try:
        result, error = _ask(work)
    except BaseException:
        interrupt()
        _ask(lambda: None)  # jobs run in order
        raise
    if error:
        raise error
    return result


_start()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start)
