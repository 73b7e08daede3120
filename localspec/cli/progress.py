"""Progress of downloads, conversions, loading, long prompts and measurements, on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from localspec.cli import terminal

_BAR = 24  # characters
_SMALL_FILE = 10**6  # bytes; over before it could be watched
_STEP_WITHOUT_TOTAL = 10**7  # bytes
_PASSING = {"load": "Loading the model", "prefill": "Reading the prompt"}  # shown only while they last


class Progress:
    """A progress callback: one updating line on a terminal, a line for each quarter in a log."""

    def __init__(self) -> None:
        self._shown: tuple[str, int] | None = None

    def __call__(self, what: str, done: int, total: int | None) -> None:
        if what in _PASSING:
            self._show_passing(what, done, total)
            return
        if total and total < _SMALL_FILE:
            return
        live = sys.stderr.isatty()
        if total:
            percent = min(100, 100 * done // total)
            step, line = percent, f"{what}: {percent}% of {terminal.size_text(total)}"
        else:
            step = done // _STEP_WITHOUT_TOTAL
            line = f"{what}: {terminal.size_text(done)}" if step else what
        previous, self._shown = self._shown, (what, step if live else step // 25)
        if self._shown == previous:
            return
        if not live:
            terminal.note(line)
            return
        if previous and previous[0] != what:
            terminal.end_lines()
        terminal.status(line)

    def _show_passing(self, what: str, done: int, total: int | None) -> None:
        """These come with every run, so they leave no line behind, and a log gets none."""
        if not sys.stderr.isatty():
            return
        showing = self._shown is not None and self._shown[0] in _PASSING
        if total and done >= total:
            if showing:
                self._shown = None
                terminal.clear_status()
            return
        if not showing:
            terminal.end_lines()
        self._shown = what, done
        terminal.status(_PASSING[what] + (f": {100 * done // total}%" if total and done else ""))


@contextmanager
def steps(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `advance(done, total)`: a bar on a terminal, and a line for each tenth in a log.

    It is drawn only between measurements, so it takes no time from them.
    """
    tenths = -1

    def advance(done: int, total: int) -> None:
        nonlocal tenths
        share = done / max(total, 1)
        if sys.stderr.isatty():
            terminal.status(f"{title} [{'#' * int(share * _BAR):<{_BAR}}] {share:.0%}")
        elif int(share * 10) > tenths:
            tenths = int(share * 10)
            terminal.note(f"{title}: {share:.0%}")

    try:
        yield advance
    finally:
        terminal.end_lines()
