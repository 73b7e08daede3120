"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence

from localspec.errors import SettingError

MAX_CHARACTERS = 4_000_000
MOST_COUNTED = 64  # members that one rule of llguidance can keep track of
ANY = "/(?s:.*)/"
SOME = "/(?s:.+)/"


class Marker:
    """Text with a meaning in a reply, such as `<think>`.

    A control token adds no text, so the parser is given a lone surrogate in its place, which decoded text
    cannot contain. Any other marker counts however its text is split into tokens.
    """

    def __init__(self, text: str, token: int | None = None, symbol: str | None = None) -> None:
        self.text, self.token = text, token
        self.symbol = symbol or text  # what the parser looks for


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def marker(mark: Marker) -> str:
    return literal(mark.text) if mark.token is None else f"<[{mark.token}]>"


def characters(shortest: int, longest: int | None) -> str:
    return f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/"


class Lark:
    """A grammar being written. Each method returns an expression that stands for what it defined."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = 0

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > MAX_CHARACTERS:
            raise SettingError("tools", "have schemas too large to enforce. Give fewer or simpler tools.")
        self._lines.append(f"{name}: {body}")

    def rule(self, *alternatives: str) -> str:
        return self._shared("r", "", " | ".join(alternatives))

    def terminal(self, body: str) -> str:
        return self._shared("T", "", body)

    def any_order(
        self,
        members: Sequence[tuple[str, bool]],
        separator: str = "",
        unlisted: str | None = None,
        least: int = 0,
        most: int | None = None,
    ) -> str:
        """(expression, required) members in any order, each at most once, among any number of `unlisted`.

        `least` and `most` bound the count of members. The rule's parameter has a bit for each one seen.
        Beyond its 64 bits an optional member can repeat, and required ones come first, in order.
        """
        required = [member for member, needed in members if needed]
        leading, required = required[:-MOST_COUNTED], required[-MOST_COUNTED:]
        listed = required + [member for member, needed in members if not needed]
        counted, free = listed[:MOST_COUNTED], listed[MOST_COUNTED:] + ([unlisted] if unlisted else [])
        if not (counted or free) or most == 0:
            return '""'
        one, rest = self.new_name(), self.new_name()
        seen = f"is_ones([0:{len(required)}])" if required else "true"
        room = "true" if free else f"bit_count_lt(_, {min(len(counted), most or len(counted))})"
        takes = []
        for bit, member in enumerate(counted):
            fits = f"bit_clear({bit})"
            if most is not None and len(required) <= bit and most < len(counted):
                fits = f"and({fits}, bit_count_lt([{len(required)}:{len(counted)}], {most - len(required)}))"
            takes.append(f"{member} {rest}::set_bit({bit}) %if {fits}")
        self.define(f"{one}::_", " | ".join(takes + [f"{member} {rest}::_" for member in free]))
        done = f"and({seen}, bit_count_ge(_, {least}))"
        self.define(f"{rest}::_", f'"" %if {done} | {separator} {one}::_ %if {room}')
        start = " ".join([*(f"{member} {separator}" for member in leading), f"{one}::0"])
        return self.rule(start, *([] if required or least else ['""']))

    def at_once(self, mark: Marker) -> str:
        """A marker that is taken as one as soon as it is complete, though free text could go on."""
        return self._shared("r", "[lazy]", marker(mark)) if mark.token is None else marker(mark)

    def through(self, mark: Marker) -> str:
        """Any text, up to and including the first `mark`."""
        if mark.token is None:
            return self._shared("r", "[lazy]", f"{ANY} {marker(mark)}")
        return self.rule(f"{SOME}? {marker(mark)}")

    def enclosed(self, start: str, shortest: int, longest: int | None, end: str) -> str:
        """`start`, text of `shortest` (0 or 1) to `longest` characters, and then the first `end`.

        `end` is a terminal that begins with a line break, `</` or `<|`. Saying "without `end`" with `&` and
        `~` would allow any minimum, but llguidance can run out of fuel on that in the middle of a reply.
        """
        text = characters(0, longest)
        if shortest:
            heads = [("/[^<\\n]/", 1), ("/<[^<\\n|\\/]/", 2)]
            fitting = [(head, longest and longest - n) for head, n in heads if (longest or n) >= n]
            text = " | ".join(f"{head} {characters(0, rest)}" for head, rest in fitting)
        return self._shared("r", "[lazy]", f"{literal(start)} ({text}) {end}")

    def text(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._lines, ""])

    def _shared(self, prefix: str, options: str, body: str) -> str:
        key = (prefix + options, body)
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]
