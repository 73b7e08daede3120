"""Runs the command line as a real process."""

import json
import os
import select
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "localspec"]
TIMEOUT = 120


def localspec(*arguments, **options) -> subprocess.CompletedProcess:
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stdout", subprocess.PIPE)
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, timeout=TIMEOUT, **options
    )
    done.stdout, done.stderr = (done.stdout or b"").decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


def json_of(*arguments, **options):
    done = localspec(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def error_of(*arguments, **options) -> str:
    """The one line that a command prints as it rejects its input."""
    done = localspec(*arguments, **options)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    [line] = done.stderr.splitlines()
    return line


def open_terminal():
    """Our end and the program's."""
    if not hasattr(os, "openpty"):
        pytest.skip("needs a POSIX terminal")
    return os.openpty()


class Terminal:
    """A process whose stdin and stderr, and by default its stdout, are a pseudo-terminal."""

    def __init__(self, command, stdout=None):
        self.ours, theirs = open_terminal()
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=theirs, stdout=stdout or theirs, stderr=theirs
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        os.close(self.ours)

    def type(self, text: str) -> None:
        os.write(self.ours, text.encode())

    def read_until(self, end: str | None = None) -> str:
        """The output up to and including `end`, or until the process leaves."""
        seen = b""
        while end is None or not seen.endswith(end.encode()):
            assert select.select([self.ours], [], [], TIMEOUT)[0], seen
            try:
                byte = os.read(self.ours, 1)
            except OSError:
                byte = b""
            if not byte:
                assert end is None, seen
                break
            seen += byte
        return seen.decode()
