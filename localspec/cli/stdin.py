"""Reads piped input to its end."""

import os
import select
import stat
import sys
import threading

from localspec.cli import terminal
from localspec.encoding import decode_text
from localspec.errors import PromptError

MAX_BYTES = 16 * 2**20
_PATIENCE_SECONDS = 1.0  # before a terminal is told why nothing happens


def is_terminal() -> bool:
    return terminal.is_terminal(sys.stdin)


def is_pipe() -> bool:
    return sys.stdin is not None and stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)


def read_all() -> str:
    """All of stdin as text, however long it takes; "" if stdin is closed."""
    notice = threading.Timer(
        _PATIENCE_SECONDS, terminal.note, ["Waiting for standard input to end. --no-stdin leaves it unread."]
    )
    if terminal.is_terminal(sys.stderr) and not is_terminal():
        notice.start()
    data = bytearray()
    try:
        while sys.stdin is not None and (block := _read_block()):
            data += block
            if len(data) > MAX_BYTES:
                raise PromptError(
                    f"Standard input is larger than {MAX_BYTES >> 20} MiB, too long for a prompt."
                )
    finally:
        notice.cancel()
    text = decode_text(bytes(data))
    if "\0" in text:
        raise PromptError("Standard input is not text: it contains NUL bytes.")
    return text


def _read_block() -> bytes:
    while True:
        try:
            return os.read(sys.stdin.fileno(), 2**16)
        except BlockingIOError:  # the parent left the pipe non-blocking
            select.select([sys.stdin], [], [])
        except OSError:  # open for writing only, as under nohup
            return b""
