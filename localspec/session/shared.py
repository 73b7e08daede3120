"""A session that threads share, and its end: by `close`, by garbage collection, at exit or in a fork."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from localspec.decode.queue import RequestQueue
from localspec.engine import begin_exit, end_if_exiting, later, on_engine_thread
from localspec.errors import LocalSpecError
from localspec.session.session import Session

T = TypeVar("T")

_all: "weakref.WeakSet[SharedSession]" = weakref.WeakSet()


class SharedSession:
    """A session with its queue. The models are freed once, on the engine's thread, after their last use."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.queue = RequestQueue(session.lasting_decoder(), session.interrupt, session.files)
        # A lock for each use, with its thread. Ctrl-C could leave a count wrong, but not a `with` open.
        self._uses: dict[threading.Lock, int] = {}
        self._closed = self._freed = False
        _all.add(self)

    def use(self, work: Callable[[Session], T]) -> T:
        """Run `work` beside any other. It may tokenise but not decode."""
        self.queue.require_usable()
        lock = threading.Lock()
        try:
            with lock:
                self._uses[lock] = threading.get_ident()
                if self._closed:
                    end_if_exiting()
                    raise LocalSpecError("This runner is closed. Make a new one.")
                return work(self._session)
        finally:
            self._uses.pop(lock, None)
            if self._closed:
                self.close(wait=False)

    def close(self, *, wait: bool = True) -> None:
        """Cancel all requests and free the models. It never waits for work that it has interrupted itself."""
        if self.queue.torn:
            return
        self._closed = True
        self.queue.close()
        uses = self._open_uses()
        if wait and threading.get_ident() not in uses.values() and not self.queue.held_here:
            for lock in uses:
                with lock:
                    pass
            on_engine_thread(self._free)
        elif not uses:  # or else the last of them comes here
            later(self._free)

    def _open_uses(self) -> "dict[threading.Lock, int]":
        return {lock: thread for lock, thread in self._uses.copy().items() if lock.locked()}

    def _free(self) -> None:
        if not self._freed:
            self._freed = True
            self._session.close()


def _after_fork() -> None:
    for shared in _all:
        shared.queue.after_fork(in_use=bool(shared._open_uses()))


@atexit.register
def _at_exit() -> None:
    """No thread may be inside llama.cpp while the process takes its static data apart."""
    begin_exit()
    for shared in list(_all):
        shared.close(wait=False)  # first interrupt them all
    for shared in list(_all):
        shared.close()
    on_engine_thread(lambda: None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
