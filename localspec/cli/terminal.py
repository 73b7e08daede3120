"""All output of the commands: results to stdout; notices, progress and statistics to stderr.

rich's console cannot do this job: it wraps and restyles text that must reach a pipe unchanged, and it knows
one stream, where an answer on stdout and a notice on stderr share a terminal's unfinished line.
"""

import errno
import io
import json
import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import TextIO

# Every terminal control sequence starts with one of these characters. Replacing them one by one
# needs no state, so a sequence that is split between chunks is harmless too.
_VISIBLE = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_VISIBLE[ord("\r")] = ""
_DIM = 2
_OBEY_SEQUENCES = 4  # ENABLE_VIRTUAL_TERMINAL_PROCESSING, which the older Windows console starts without


class _Cursor:
    """Which lines are unfinished. Progress may be reported from download threads."""

    lock = threading.RLock()
    in_answer = False
    in_progress = False
    in_aside = False
    window: Sequence[str] = ()  # the lines above the cursor that `redraw` may replace


def set_up() -> None:
    """Make both streams safe for any text, and show the library's notices."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # started with the descriptor closed
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            errors = "backslashreplace" if name == "stderr" or is_terminal(stream) else "surrogateescape"
            stream.reconfigure(errors=errors)
            if not is_terminal(stream):
                stream.reconfigure(encoding="utf-8", errors=errors, newline="\n")
            else:
                _is_console(stream, add_mode=_OBEY_SEQUENCES)
    logger = logging.getLogger("localspec")
    if not any(isinstance(handler, _Notices) for handler in logger.handlers):
        logger.addHandler(_Notices(logging.WARNING))


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and _is_console(stream)


def _is_console(stream: TextIO, add_mode: int = 0) -> bool:
    """Windows calls every device a tty, NUL too. Only a console has a mode."""
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        handle, mode = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno())), ctypes.c_uint32()
        if not ctypes.windll.kernel32.GetConsoleMode(handle, ctypes.byref(mode)):
            return False
        if add_mode:
            ctypes.windll.kernel32.SetConsoleMode(handle, mode.value | add_mode)
    return True


def write(text: str, colour: int | None = None) -> None:
    """Write `text` to stdout now: unchanged to a file or pipe, without its controls to a terminal.

    With a `colour`, an SGR code, the output is meant for a terminal wherever it goes. 0 is no colour.
    """
    if text:
        with _Cursor.lock:
            _end_stderr_line()
            _to_stdout(text if colour is None and not is_terminal(sys.stdout) else _paint(text, colour))
            _Cursor.in_answer = not text.endswith("\n")


def visible(text: str) -> str:
    """`text` with its control characters spelt as escapes."""
    return text.translate(_VISIBLE)


def can_draw() -> bool:
    """Whether stdout is a terminal whose cursor can be moved. Of Windows's, only its Terminal is known to."""
    capable = "WT_SESSION" in os.environ if sys.platform == "win32" else os.environ.get("TERM") != "dumb"
    return capable and is_terminal(sys.stdout)


def redraw(final: Sequence[str], window: Sequence[str]) -> None:
    """Replace the last call's `window` on stdout with lines that stay, and a new window below them.

    The lines are written as they are, so a model's text in them must have been made `visible`.
    """
    with _Cursor.lock:
        if not final and not window and not _Cursor.window:
            return
        _end_stderr_line()
        old = _Cursor.window
        same = 0 if final else len(list(takewhile(bool, map(str.__eq__, old, window))))
        stay, replaceable = ("".join(f"\x1b[K{line}\n" for line in part) for part in (final, window[same:]))
        # A character that the terminal draws wider than expected must not wrap a line that is counted.
        text = f"{_up(len(old) - same)}{stay}\x1b[?7l{replaceable}\x1b[?7h\x1b[J"
        _Cursor.window = window
        _to_stdout(text)


@contextmanager
def without_echo() -> Iterator[None]:
    """Keep keys from moving the cursor under `redraw`. They are still read afterwards."""
    if sys.platform == "win32" or not can_draw():
        yield
        return
    import termios

    before = termios.tcgetattr(sys.stdin)
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, [*before[:3], before[3] & ~termios.ECHO, *before[4:]])
        yield
    finally:
        with suppress(termios.error):  # the terminal may have been closed
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def aside(text: str) -> None:
    """Write text that is no part of the answer to stderr now, dimmed on a terminal."""
    if text:
        with _Cursor.lock:
            if not _Cursor.in_aside:
                end_lines()
            _to_stderr(_paint(text, _DIM if is_terminal(sys.stderr) else None))
            _Cursor.in_aside = not text.endswith("\n")


def finish_line() -> None:
    """End stdout's last line, if it is open."""
    if _Cursor.in_answer:
        write("\n")


def write_json(value: object) -> None:
    write(json.dumps(value, default=os.fspath) + "\n")


def write_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Write rows of equal length in left-aligned columns. A text in place of a row stands as it is."""
    lines = [
        row if isinstance(row, str) else [" ".join(str(cell).splitlines()) for cell in row] for row in rows
    ]
    widths = [
        max(map(len, each)) for each in zip(*(row for row in lines if isinstance(row, list)), strict=True)
    ]
    for row in lines:
        write(
            (row if isinstance(row, str) else indent + "  ".join(map(str.ljust, row, widths)).rstrip()) + "\n"
        )


def note(line: str) -> None:
    """Write a line to stderr."""
    with _Cursor.lock:
        end_lines()
        _to_stderr(visible(line) + "\n")


def legend(colours: Mapping[str, int]) -> None:
    """Write each label to stderr in its colour."""
    with _Cursor.lock:
        end_lines()
        _to_stderr("Guessed by: " + ", ".join(_paint(*item) for item in colours.items()) + "\n")


def status(line: str) -> None:
    """Show `line` on stderr, a terminal, in place of the previous status."""
    with _Cursor.lock, suppress(OSError):
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        _to_stderr("\r" + " ".join(visible(line).split())[-(columns - 1) :] + "\x1b[K")
        _Cursor.in_progress = True


def clear_status() -> None:
    """Erase the status, if one is showing."""
    with _Cursor.lock:
        if _Cursor.in_progress:
            _Cursor.in_progress = False
            _to_stderr("\r\x1b[K")


def end_lines() -> None:
    """Move the terminal's cursor to the start of a fresh line."""
    with _Cursor.lock:
        _end_stderr_line()
        if is_terminal(sys.stdout):
            finish_line()


def size_text(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.{0 if size >= 1e7 else 1}f} MB"


def _paint(text: str, colour: int | None) -> str:
    return f"\x1b[{colour}m{visible(text)}\x1b[0m" if colour else visible(text)


def _up(lines: int) -> str:
    return f"\r\x1b[{lines}A" if lines else "\r"


def _end_stderr_line() -> None:
    if _Cursor.in_progress or _Cursor.in_aside:
        _Cursor.in_progress = _Cursor.in_aside = False
        _to_stderr("\n")


def _to_stdout(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # its word for a pipe with no reader
            raise BrokenPipeError from None
        raise


def _to_stderr(text: str) -> None:
    with suppress(OSError):  # a closed stderr must not cost the answer
        if _Cursor.window and is_terminal(sys.stderr):  # the next `redraw` puts it below this text
            text, _Cursor.window = f"{_up(len(_Cursor.window))}\x1b[J{text}", ()
        sys.stderr.write(text)
        sys.stderr.flush()


class _Notices(logging.Handler):
    """The handler that shows the library's warnings as notices."""

    def emit(self, record: logging.LogRecord) -> None:
        note(f"notice: {record.getMessage()}")
