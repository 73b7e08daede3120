"""The one thread that runs llama.cpp.

OpenMP keeps a team of threads for each thread that calls it, and once those outnumber the cores it stops
spinning at barriers, which slows every pass. One caller also leaves the main thread free to take Ctrl-C.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

_inside = threading.local()
_pool: ThreadPoolExecutor


def _start() -> None:
    global _pool
    _pool = ThreadPoolExecutor(1, "localspec-engine", lambda: setattr(_inside, "yes", True))


def on_engine_thread(work: Callable[[], T], interrupt: Callable[[], None] = lambda: None) -> T:
    """Run `work` there and wait. If the wait is broken off, call `interrupt` and let the work end first."""
    if hasattr(_inside, "yes"):
        return work()
    try:
        future = _pool.submit(work)
    except RuntimeError:  # the interpreter is exiting, and the thread with it
        return work()
    try:
        wait([future])
    except BaseException:
        interrupt()
        wait([future])
        raise
    return future.result()


_start()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start)
