"""Progress of downloads, conversions, loading, long prompts and measurements, on stderr.

tqdm spells the bars and `terminal` draws them, since notices and answers share their line.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from localspec.cli import terminal

_SMALL_FILE = 10**6  # bytes; over before it could be watched
_STEP_WITHOUT_TOTAL = 10**7  # bytes
_PASSING = {"load": "Loading the model", "prefill": "Reading the prompt"}  # shown only while they last
_BAR = "{l_bar}{bar:24}| {remaining} left"


class Progress:
    """A progress callback: one updating line on a terminal, and in a log a line for each `step` percent."""

    def __init__(self, step: int = 25, in_bytes: bool = True) -> None:
        self._step, self._in_bytes = step, in_bytes
        self._what, self._shown, self._started, self._first = "", -1, 0.0, 0

    def __call__(self, what: str, done: int, total: int | None) -> None:
        live, passing = terminal.is_terminal(sys.stderr), _PASSING.get(what)
        if not live if passing else self._in_bytes and total and total < _SMALL_FILE:
            return
        if passing and total and done >= total:
            if self._what in _PASSING:
                self._what = ""
                terminal.clear_status()
            return
        if what != self._what:
            if not (passing and self._what in _PASSING):
                terminal.end_lines()
            self._what, self._shown, self._started, self._first = what, -1, time.monotonic(), done
        percent = min(100, 100 * done // total) if total else done // _STEP_WITHOUT_TOTAL
        before, self._shown = self._shown, percent if live else percent // self._step
        if self._shown == before:
            return
        size = terminal.size_text(total or done)
        if passing or not total:
            line = (passing or what) + (f": {percent}%" if passing else f": {size}") * bool(percent)
        elif live:
            from tqdm import tqdm

            title, seconds = f"{what} ({size})" if self._in_bytes else what, time.monotonic() - self._started
            line = tqdm.format_meter(
                done, total, seconds, None, title, True, bar_format=_BAR, initial=self._first
            )
        else:
            line = f"{what}: {percent}%" + f" of {size}" * self._in_bytes
        (terminal.status if live else terminal.note)(line)


@contextmanager
def steps(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `advance(done, total)`. It draws only when called, so it takes no time from measurements."""
    try:
        yield partial(Progress(10, in_bytes=False), title)
    finally:
        terminal.end_lines()
