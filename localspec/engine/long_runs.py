"""Keeps llama.cpp's pre-tokenizers safe on long runs of like characters.

Most of them use `std::regex`, which takes stack for each character of a match, and a few backtrack.
"""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, TypeVar

from localspec.errors import PromptError

MAX_RUN = 500_000  # characters

_SHORT = 64  # a run below this needs no stack to speak of, and no time
_STACK_PER_CHARACTER = (
    1536  # bytes, with room for other compilers. Only the pages that are touched take memory.
)
_MIB = 1 << 20
_BLANKS = r"\t\v\f \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"

Result = TypeVar("Result")


class _Run(NamedTuple):
    what: str
    pattern: re.Pattern[str]
    limit: int


def _run(what: str, characters: str, limit: int = MAX_RUN, then: str = "") -> _Run:
    # Looking behind makes a match start where its run does, so that the search is linear.
    return _Run(what, re.compile(f"(?<!{characters}){characters}{{{_SHORT},}}{then}"), limit)


_SPACE = _run("spaces and line breaks", rf"[{_BLANKS}\r\n]")
_NUMERALS = (
    r"[0-9\xb2-\xbe\u0660-\u32bf\ua620-\uabf9\uff10-\uff19\U00010000-\U0001ffff]"  # and their neighbours
)
# No match of any pre-tokenizer is longer than the longest runs of these kinds put together.
_DEEP = (
    _run("characters without white space", rf"[^{_BLANKS}\r\n]"),
    _SPACE,
    _run("line breaks and slashes", r"[\r\n/]"),
)
_ALSO_DEEP = {"exaone-moe": _run("letters and spaces", r"[^\0-\x1f!-@\[-`{-\x7f]")}
# Time grows with the square of these. The limit is on one run, or on the root of the sum of their squares.
_SLOW = {
    "deepseek-llm": _run("spaces", f"[{_BLANKS}]", 5_000, rf"(?=[^{_BLANKS}\r\n!-/:-~])"),
    "jais-2": _SPACE._replace(limit=100_000),
    "superbpe": _run("digits", "[0-9]", 5_000),
    "tekken-num3": _run("digits", _NUMERALS, 20_000),
}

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
    if slow := _SLOW.get(pre_tokenizer):
        lengths = _lengths(slow, text)
        if sum(length**2 for length in lengths) > slow.limit**2:
            raise _refusal(slow, max(lengths))
    depth = 0
    for run in filter(None, (*_DEEP, _ALSO_DEEP.get(pre_tokenizer))):
        longest = max(_lengths(run, text), default=0)
        if longest > run.limit:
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
        _start(work, (depth * _STACK_PER_CHARACTER // _MIB + 2) * _MIB)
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


def _lengths(run: _Run, text: str) -> list[int]:
    return [match.end() - match.start() for match in run.pattern.finditer(text)]


def _refusal(run: _Run, longest: int) -> PromptError:
    found = f"a run of {longest:,}" if longest > run.limit else "too many long runs of"
    return PromptError(
        f"The text has {found} {run.what}, and this model's tokenizer takes {run.limit:,}. "
        "Shorten it, or break it up."
    )
