"""What tests do differently on Windows. There Ctrl-C goes to a console, so a child needs its own."""

import signal
import subprocess
import sys

import pytest

WINDOWS = sys.platform == "win32"
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {}  # for `Popen`
STOPPED = 130 if WINDOWS else 0  # the exit status after `ask_to_stop`
_PRESS = """
import ctypes, sys
k = ctypes.windll.kernel32
k.FreeConsole()
assert k.AttachConsole(int(sys.argv[1])) and k.SetConsoleCtrlHandler(None, 1)
assert k.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(process):
    if WINDOWS:
        subprocess.run([sys.executable, "-c", _PRESS, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


def ask_to_stop(process):
    """With SIGTERM, which a process cannot handle on Windows."""
    if WINDOWS:
        press_ctrl_c(process)
    else:
        process.terminate()


def overwrite(path, other):
    """As `cp` does, except that Windows refuses to empty a mapped file first."""
    with path.open("r+b" if WINDOWS else "wb") as file:
        file.write(other.read_bytes())


def posix(what):
    """Marks a test of something that Windows lacks."""
    return pytest.mark.skipif(WINDOWS, reason=f"needs {what}")


# The Windows wheel's engine has no AVX, and so one kernel for any number of rows.
stock_differs = pytest.mark.skipif(WINDOWS, reason="needs stock kernels whose bits depend on the batch")
