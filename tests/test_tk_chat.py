"""Runs examples/tk_chat.py on a real display, or on a virtual one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

pytest.importorskip("tkinter", exc_type=ImportError)

EXAMPLES = Path(__file__).parent.parent / "examples"

# In a process of its own: Xlib ends the process when its display goes away.
USER = """
import sys, time
from tk_chat import Chat

def wait(condition):
    while not condition():
        window.update()
        time.sleep(0.002)

def ask(question):
    wait(lambda: window.send.instate(["!disabled"]))
    window.entry.insert(0, question)
    window.send.invoke()

def written():
    return window.log.get("1.0", "end").rpartition("?")[2].strip()

def finish():
    window.destroy()
    window.worker.join()

window = Chat(sys.argv[1], logit_bias={1: -100, 3: -100})  # no end token, so only Stop ends a reply
ask("Hello?")
wait(written)
window.stop.invoke()
wait(lambda: window.stop.instate(["disabled"]))
print(window.status["text"])
ask("Again?")
window.stop.invoke()
wait(lambda: window.stop.instate(["disabled"]))
print(window.status["text"])
ask("And now?")
wait(written)
finish()

window = Chat(sys.argv[1], choices=["Yes"])
ask("Well?")
wait(lambda: window.stop.instate(["disabled"]))
print(written(), window.status["text"])
finish()

window = Chat("missing.gguf")
wait(lambda: "missing.gguf" in window.status["text"])
finish()
"""


@pytest.fixture
def display():
    if os.environ.get("DISPLAY") or sys.platform in ("darwin", "win32"):
        yield {}
        return
    if not shutil.which("Xvfb"):
        pytest.skip("There is no display, and Xvfb is not installed.")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield {"DISPLAY": f":{int(server.stdout.readline())}"}
        finally:
            server.terminate()


def test_the_window_streams_stops_and_closes_in_the_middle_of_a_reply(tiny, display):
    command = [sys.executable, "-B", "-c", USER, str(tiny(context=32768))]
    done = subprocess.run(
        command, cwd=EXAMPLES, env=os.environ | display, capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["Stopped", "Stopped", "Yes Ready"]
