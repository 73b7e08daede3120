"""Downloads and converts a model while bootstrap.py compiles the engine.

Only quantising needs the engine, so that waits for the end of stdin. A failure is left for the user's
command, which repeats what is undone and explains it.
"""

import logging
import sys
import time
from contextlib import suppress

from bootstrap import REPORT_SECONDS, say

from localspec.models.fetch import fetch
from localspec.models.ref import DEFAULT_MODEL, resolve


class Progress:
    """Whole lines, since the compiler's progress shares the terminal."""

    def __init__(self) -> None:
        self._what, self._said = "", 0.0

    def __call__(self, what: str, done: int, total: int | None) -> None:
        if what != self._what or time.monotonic() - self._said >= REPORT_SECONDS:
            self._what, self._said = what, time.monotonic()
            say(f"{printable(what)}: {f'{done / total:.0%}' if total else f'{done / 1e6:,.0f} MB'}")
        if what.startswith("Converting") and done == total:
            say("Waiting for the engine, to finish the model")
            sys.stdin.read()


def printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


if __name__ == "__main__":
    logging.basicConfig(format="notice: %(message)s")
    with suppress(Exception, KeyboardInterrupt):
        fetch(resolve(sys.argv[1] or DEFAULT_MODEL), Progress())
