"""Reads piped input without hanging on a pipe that nobody writes to.

Scripts, cron and `ssh` hand their children an open, idle stdin. When a prompt is given, nothing tells
that from a slow producer for certain, so the wait for the first byte is limited.
"""

import os
import select
import sys
import time
from contextlib import suppress
from pathlib import Path

from localspec.cli import terminal
from localspec.errors import PromptError

IDLE_SECONDS = 3.0
PIPELINE_SECONDS = 60.0  # while another command of the pipeline is seen to hold the other end
MAX_BYTES = 16 * 2**20


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_all() -> str:
    """All of stdin as text, however long it takes; "" if stdin is closed."""
    from localspec.storage import decode_text

    data = bytearray()
    while sys.stdin is not None and (block := _read_block()):
        data += block
        if len(data) > MAX_BYTES:
            raise PromptError(f"Standard input is larger than {MAX_BYTES >> 20} MiB, too long for a prompt.")
    text = decode_text(bytes(data)) if data else ""  # which spares an import
    if "\0" in text:
        raise PromptError("Standard input is not text: it contains NUL bytes.")
    return text


def read_if_offered(started: float) -> str:
    """Stdin as text if it starts in time, else "". `started` is the command's `time.monotonic()`."""
    if sys.stdin is None or is_terminal():
        return ""
    if _ready(started + IDLE_SECONDS - time.monotonic()):
        return read_all()
    if _has_producer():
        terminal.note("Waiting for standard input...")
        if _ready(PIPELINE_SECONDS):
            return read_all()
    terminal.note(
        "notice: Standard input sent nothing and is ignored. --stdin waits for it; --no-stdin never does."
    )
    return ""


def _read_block() -> bytes:
    while True:
        try:
            return os.read(sys.stdin.fileno(), 2**16)
        except BlockingIOError:  # the parent left the pipe non-blocking
            _ready(None)
        except OSError:  # open for writing only, as under nohup
            return b""


def _ready(seconds: float | None) -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], seconds and max(seconds, 0))[0])
    except OSError:  # Windows cannot wait on a pipe
        return True


def _has_producer() -> bool:
    """Whether our stdin is the stdout of a process in our job. Only Linux can tell."""
    pipe = os.fstat(sys.stdin.fileno())
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            in_job = os.getpgid(int(process.name)) == os.getpgrp()
            if in_job and os.path.samestat(pipe, (process / "fd/1").stat()):
                return True
    return False
