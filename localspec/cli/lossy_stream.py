"""A stderr that never makes the server wait: not for a parent that does not read, nor a paused terminal."""

import io
import os
import queue
import threading
from contextlib import suppress
from typing import TextIO

from localspec.cli.terminal import is_terminal


class LossyStream(io.TextIOBase):
    """Writes from a thread, and drops text once too much waits. Windows cannot ask whether a pipe is full."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._texts: queue.Queue[str | None] = queue.Queue(1000)
        self._writer = threading.Thread(target=self._write, name="localspec-log", daemon=True)
        self._writer.start()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        with suppress(queue.Full):
            self._texts.put_nowait(text)
        return len(text)

    def _write(self) -> None:
        for text in iter(self._texts.get, None):
            with suppress(OSError, ValueError):
                if is_terminal(self._stream):
                    self._stream.write(text)
                    self._stream.flush()
                else:  # past the stream, whose lock a blocked thread would hold at exit
                    os.write(self.fileno(), text.encode(errors="backslashreplace"))

    def close(self) -> None:
        with suppress(queue.Full):
            self._texts.put_nowait(None)
        self._writer.join(0.5)
