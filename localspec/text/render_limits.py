"""The time and memory that one run of a chat template may use.

Every value that a template makes is weighed, so none grows past the room. The few operations whose result
can be far larger than their operands are judged before they run.
"""

import re
import sys
import time
from collections.abc import Mapping, MappingView, Sequence
from itertools import permutations
from typing import Any, TypeVar

from localspec.errors import ModelFileError

T = TypeVar("T")

BASE_SECONDS, BASE_ROOM = 2.0, 4_000_000  # of the thread's CPU time; characters
_SECONDS_PER_CHARACTER, _ROOM_PER_CHARACTER = 5e-6, 32  # of the input's weight
_SECONDS_PER_PAIR = 2e-5  # of messages: Gemma 4's template compares each with the others
_OBJECT = 32  # the weight of an object, beside its contents
_MOST_BITS = 10_000
_MOST_COMPARISONS = 10**9

_WIDENING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice"}
_SEARCHING = {"strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"}
_INDIRECT_WIDTH = re.compile(r"%[^a-zA-Z%]*\*|\)[^a-zA-Z%]*\*|:[^{}]*\{")


class Budget:
    """What is left to one run. It grows with the input."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._held: dict[int, tuple[object, int]] = {}  # the values that may be alive, with their weights
        self._given: dict[int, int] = {}  # the weights of the input's containers, which outlive the run
        self._total = self._written = 0
        size = self._weight(given, self._given)
        self._room = BASE_ROOM + _ROOM_PER_CHARACTER * size
        self._deadline = time.thread_time() + BASE_SECONDS + _SECONDS_PER_CHARACTER * size
        self._deadline += _SECONDS_PER_PAIR * len(given["messages"]) ** 2
        self._next_look = 0.0

    def tick(self, value: T) -> T:
        """Pass `value` on, if there is time left."""
        if (now := time.monotonic()) > self._next_look:  # the thread's own clock is slow to read
            self._next_look = now + 0.02
            if time.thread_time() > self._deadline:
                raise _stopped("time")
        return value

    def keep(self, value: T) -> T:
        """Pass on a value that was just made, if there is room for it."""
        self.tick(None)
        if value is None or isinstance(value, bool) or id(value) in self._held or id(value) in self._given:
            return value
        weight = self._weight(value)
        self.need(weight)
        self._held[id(value)] = value, weight
        self._total += weight
        if self._total > 2 * self._room:
            self._forget_unused()
            self.need(self._total)
        return value

    def write(self, value: object) -> str:
        """Count output, also that which a macro or a block collects."""
        text = str(self.tick(value))
        self._written += len(text) + 1
        self.need(self._written)
        return text

    def need(self, weight: int) -> None:
        if weight > self._room:
            raise _stopped("memory")

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise _stopped("memory")
        elif operator == "*":
            for value, times in ((left, right), (right, left)):
                if isinstance(value, Sequence) and isinstance(times, int):
                    self.need((len(value) if isinstance(value, str) else self._weight(value)) * times)
        elif operator == "%":
            self.before_call("format", left, [right])

    def before_call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Judge the filter or string method `name`. For "join" the subject is the separator."""
        if name in _WIDENING or name == "round":
            width = max((abs(x) if isinstance(x, int) else len(str(x)) for x in arguments), default=0)
            places = sum(not c.isprintable() for c in subject) if isinstance(subject, str) else _OBJECT
            self.need(width * (1000 if name == "round" else places + 1))
        elif name in _SEARCHING and arguments:
            if len(str(subject)) * max(len(str(each)) for each in arguments) > _MOST_COMPARISONS:
                raise _stopped("time")
        elif name == "replace" and len(arguments) > 1:
            text = str(subject)  # keyword arguments may come in any order
            self.need(
                max(text.count(str(old)) * len(str(new)) for old, new in permutations(arguments[:3], 2))
            )
        elif name == "join":
            self.need(sum(len(str(subject)) * len(items) + self._weight(items) for items in arguments))
        elif name in ("format", "format_map"):
            text = str(subject)
            if _INDIRECT_WIDTH.search(text):
                raise _stopped("memory")
            widths = sum(int(digits[:12]) for digits in re.findall(r"[^\D0]\d*", text))
            self.need(widths + (text.count("{") + text.count("%")) * self._weight(arguments))

    def _weight(self, value: object, known: dict[int, int] | None = None) -> int:
        """About the length of the value as text: what a container holds twice counts twice."""
        if isinstance(value, str):
            return _OBJECT + len(value)
        if isinstance(value, int):
            return _OBJECT + value.bit_length() // 3
        if held := self._held.get(id(value)):
            return held[1]
        if weight := self._given.get(id(value)):
            return weight
        parts: Any
        if isinstance(value, list | tuple | set | MappingView):
            parts = value
        elif isinstance(value, Mapping):
            parts = [*value, *value.values()]
        else:
            parts = [value.__self__] if callable(value) and hasattr(value, "__self__") else ()
        weight = _OBJECT + sum(self._weight(part, known) for part in parts)
        if known is not None:
            known[id(value)] = weight
        return weight

    def _forget_unused(self) -> None:
        """Newest first, since a container's going may free its parts."""
        for key in reversed(list(self._held)):
            if sys.getrefcount(self._held[key][0]) <= 2:  # this table's and the argument's
                self._total -= self._held.pop(key)[1]


def _stopped(resource: str) -> ModelFileError:
    return ModelFileError(
        f"The model's chat template was stopped: it takes far more {resource} than the messages need. "
        "Use another file of this model, or a raw prompt."
    )
