"""Keeps llama.cpp's pre-tokenizers safe on long runs of like characters, by the rules in pinned.py."""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from localspec.engine import pinned
from localspec.errors import PromptError

_SHORT = 64  # a run below this needs no stack to speak of, and no time
_MIB = 1 << 20

Result = TypeVar("Result")

_starting = threading.Lock()  # Python keeps one stack size for all new threads


def _after_fork() -> None:
    global _starting
    _starting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def check_runs(text: str, pre_tokenizer: str) -> int:
    """The most characters that one match can have, or 0 if that is few. Refuses text past a limit."""
    if len(text) < _SHORT:
        return 0
    if slow := pinned.SLOW_RUNS.get(pre_tokenizer):
        lengths = _lengths(slow, text)
        if sum(length**2 for length in lengths) > slow[2] ** 2:
            raise _refusal(slow, max(lengths))
    depth = 0
    for run in filter(None, (*pinned.DEEP_RUNS, pinned.ALSO_DEEP.get(pre_tokenizer))):
        longest = max(_lengths(run, text), default=0)
        if longest > run[2]:
            raise _refusal(run, longest)
        depth += longest
    return min(depth, len(text))


def with_stack(depth: int, call: Callable[[], Result]) -> Result:
    """Make a native call on a thread with stack for a match of `depth` characters."""
    outcome: Future[Result] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        _start(work, (depth * pinned.STACK_PER_CHARACTER // _MIB + 2) * _MIB)
        return outcome.result()
    finally:
        # After Ctrl-C the caller may free the model, so the call has to end first.
        while not outcome.cancel() and not outcome.done():
            with suppress(KeyboardInterrupt):
                outcome.exception()


def _start(work: Callable[[], None], stack_bytes: int) -> None:
    try:
        with _starting:
            usual = threading.stack_size(stack_bytes)
            try:
                threading.Thread(target=work, name="localspec-tokenizer").start()
            finally:
                threading.stack_size(usual)
    except (RuntimeError, ValueError):
        raise PromptError(
            f"The system refused the {stack_bytes // _MIB} MiB of stack that the text's longest unbroken run "
            "needs. Shorten that run, or break it up."
        ) from None


def _lengths(run: pinned.Run, text: str) -> list[int]:
    """Looking behind makes a match start where its run does, so that the search is linear."""
    _, characters, _, then = run
    found = re.finditer(f"(?<!{characters}){characters}{{{_SHORT},}}{then}", text)
    return [match.end() - match.start() for match in found]


def _refusal(run: pinned.Run, longest: int) -> PromptError:
    what, _, limit, _ = run
    found = f"a run of {longest:,}" if longest > limit else "too many long runs of"
    return PromptError(
        f"The text has {found} {what}, and this model's tokenizer takes {limit:,}. Break it up."
    )
