"""Native calls that recurse deeply. A thread's usual stack can be 2 MB on Windows, and less in a host app."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")

_starting = threading.Lock()  # Python keeps one stack size for all new threads


def _after_fork() -> None:
    global _starting
    _starting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def on_stack_of(mebibytes: int, call: Callable[[], Result], refusal: Exception) -> Result:
    """Make the call on a new thread. Raises `refusal` if the system will not give it that much stack."""
    outcome: Future[Result] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        _start(work, mebibytes << 20, refusal)
        return outcome.result()
    finally:
        # After Ctrl-C the caller may free the model, so the call has to end first.
        while not outcome.cancel() and not outcome.done():
            with suppress(KeyboardInterrupt):
                outcome.exception()


def _start(work: Callable[[], None], stack_bytes: int, refusal: Exception) -> None:
    try:
        with _starting:
            usual = threading.stack_size(stack_bytes)
            try:
                threading.Thread(target=work, name="localspec-stack").start()
            finally:
                threading.stack_size(usual)
    except (RuntimeError, ValueError):
        raise refusal from None
