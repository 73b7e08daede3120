"""The one thread that runs llama.cpp.

One caller leaves the main thread free to take Ctrl-C. With the kernels off it also keeps OpenMP to one team.

Only `SimpleQueue` passes work and results. The locks of an executor and its futures are taken in Python code,
where Ctrl-C can leave them held for good.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from localspec.engine.isolation import packed

WAKE_SECONDS = 0.1  # Windows lets Ctrl-C in only between waits

T = TypeVar("T")
Answers = SimpleQueue[tuple[Any, BaseException | None]]

_jobs: SimpleQueue[tuple[Callable[[], Any], Answers]]
_thread: threading.Thread
_exiting = False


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


def _ask(work: Callable[[], T], tick: Callable[[], None] = lambda: None) -> tuple[T, BaseException | None]:
    answers: Answers = SimpleQueue()
    _jobs.put((work, answers))
    while True:
        with suppress(Empty):
            return answers.get(timeout=WAKE_SECONDS)
        tick()


def on_engine_thread(work: Callable[[], T], interrupt: Callable[[], None] = lambda: None) -> T:
    """Run `work` there and wait. If the wait is broken off, call `interrupt` and let the work end first."""
    if is_engine_thread():
        return work()
    end_if_exiting()
    try:
        result, error = _ask(work, packed.tick)
    except BaseException:
        interrupt()
        _ask(lambda: None)  # jobs run in order
        raise
    if error:
        raise error
    return result


def later(work: Callable[[], object]) -> None:
    """Run `work` there after all that is queued. This takes no lock, so a finaliser may call it."""

    def logged() -> None:
        try:
            work()
        except Exception as error:
            logging.getLogger("localspec").warning("%s", error)

    _jobs.put((logged, SimpleQueue()))


@contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """On the engine's thread: run `work` on a second one during the block, and wait for it to end."""
    answers: Answers = SimpleQueue()
    threading.Thread(target=_do, args=(work, answers), name="localspec-loader", daemon=True).start()
    try:
        yield
    finally:
        _, error = answers.get()
    if error:
        raise error


def is_engine_thread() -> bool:
    return threading.current_thread() is _thread


def begin_exit() -> None:
    global _exiting
    _exiting = True


def end_if_exiting() -> None:
    """End a daemon thread that outlives the program. `SystemExit` does that without a traceback."""
    if _exiting and threading.current_thread() is not threading.main_thread():
        raise SystemExit


_start()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start)
