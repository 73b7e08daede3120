"""Keeps llama.cpp's pre-tokenizers safe on long runs of like characters, by the rules in pinned.py."""

import re
from collections.abc import Callable
from typing import TypeVar

from localspec.engine import pinned
from localspec.engine.isolation.stack import on_stack_of
from localspec.errors import PromptError

_SHORT = 64  # a run below this needs no stack to speak of, and no time

Result = TypeVar("Result")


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
    """Make a native call with stack for a match of `depth` characters."""
    size = (depth * pinned.STACK_PER_CHARACTER >> 20) + 2
    refusal = PromptError(
        f"The system refused the {size} MiB of stack that the text's longest unbroken run needs. "
        "Shorten that run, or break it up."
    )
    return on_stack_of(size, call, refusal)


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
