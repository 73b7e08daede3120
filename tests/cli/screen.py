"""A process on a pseudo-terminal, with an emulator that shows what a user would see."""

import os
import select
import struct
import subprocess

import pyte
from command_line import TIMEOUT, open_terminal

# The shell makes the terminal the process's own, so that the key Ctrl-C becomes a signal.
_OWN_TERMINAL = ["sh", "-c", 'exec "$@" <>"$TERMINAL"', "sh"]


class Emulator:
    """A screen and the lines that have scrolled off it."""

    def __init__(self, columns=80, rows=24):
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self.feed = pyte.ByteStream(self.screen).feed

    def cells(self):
        rows = [*self.screen.history.top, *(self.screen.buffer[y] for y in range(self.screen.lines))]
        return [[row[x] for x in range(self.screen.columns)] for row in rows]

    @property
    def text(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.cells()).rstrip()


class Screen(Emulator):
    def __init__(self, command, columns=120, rows=24, term="xterm"):
        super().__init__(columns, rows)
        self.ours, theirs = open_terminal()
        import fcntl
        import termios

        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self.screen.write_process_input = self.type  # it answers where its cursor is
        self.raw = b""
        variables = os.environ | {"TERM": term, "TERMINAL": os.ttyname(theirs)}
        variables.pop("NO_COLOR", None)
        self.process = subprocess.Popen(
            [*_OWN_TERMINAL, *map(str, command)],
            stdout=theirs,
            stderr=theirs,
            env=variables,
            start_new_session=True,
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)

    def type(self, text):
        os.write(self.ours, text.encode())

    def _read(self):
        assert select.select([self.ours], [], [], TIMEOUT)[0], self.text
        try:
            data = os.read(self.ours, 2**16)
        except OSError:
            data = b""
        self.raw += data
        self.feed(data)
        return bool(data)

    def wait_for(self, condition):
        while not condition():
            assert self._read(), self.text

    def wait_for_prompt(self, after=0):
        """Until an editor that started after byte `after` is empty. Each turns bracketed paste on."""
        self.wait_for(lambda: b"\x1b[?2004h" in self.raw[after:] and self.text.endswith("\n>"))

    def say(self, keys, end="\r"):
        """Send a message, and return the lines from it up to the next prompt."""
        seen, lines = len(self.raw), self.text.count("\n")
        self.type(keys + end)
        self.wait_for_prompt(seen)
        return "\n".join(self.text.split("\n")[lines:-1])

    def finish(self):
        """The exit status."""
        while self._read():
            pass
        return self.process.wait(TIMEOUT)
