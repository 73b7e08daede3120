"""Sharing, cancelling and closing a runner."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from runner_support import PROMPT, SEEDED, assert_accepted_and_rejected, drafted, outcome, plain, prompt_of
from systems import OWN_CONSOLE, press_ctrl_c

from localspec import CancelledError, LocalSpecError
from localspec.decode import queue
from localspec.engine.llama.model import LlamaModel

PATIENCE = 60  # seconds; reached only by a deadlock
LONG = prompt_of(200)


@pytest.fixture
def runner(tiny):
    with drafted(tiny(quant="q8_0"), tiny(quant="q8_0", noise=0.03), n_batch=64) as runner:
        yield runner


@pytest.fixture(scope="module")
def cold(tiny):
    with plain(tiny(quant="q8_0")) as runner:
        return outcome(runner.generate(LONG, max_tokens=16, **SEEDED))


def answer(runner):
    return outcome(runner.generate(LONG, max_tokens=16, **SEEDED))


class Pause:
    """Holds the engine before its nth call of llama.cpp, until it is interrupted or released."""

    def __init__(self, monkeypatch, nth):
        self.calls, self.reached, self.released = 0, threading.Event(), threading.Event()
        decode, interrupt = LlamaModel._decode, LlamaModel.interrupt

        def pausing(*arguments):
            self.calls += 1
            if self.calls == nth:
                self.reached.set()
                assert self.released.wait(PATIENCE)
            return decode(*arguments)

        def interrupting(model, on=True):
            interrupt(model, on)
            if on:
                self.released.set()

        monkeypatch.setattr(LlamaModel, "_decode", pausing)
        monkeypatch.setattr(LlamaModel, "interrupt", interrupting)


def test_parallel_requests_equal_their_solo_runs(runner):
    def ask(n):
        return runner.generate(prompt_of(5 + 9 * n), max_tokens=20, temperature=1, seed=n)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8), timeout=PATIENCE))
    assert list(map(outcome, together)) == [outcome(ask(n)) for n in range(8)]
    assert_accepted_and_rejected(*together)


def test_two_streams_interleave_on_one_thread(runner, cold):
    streams = [runner.stream(prompt, max_tokens=16, **SEEDED) for prompt in (LONG, PROMPT)]
    *_, (first, second) = zip(*streams, strict=True)
    assert outcome(first.result) == cold
    assert outcome(second.result) == outcome(runner.generate(PROMPT, max_tokens=16, **SEEDED))


def test_an_abandoned_stream_does_no_more_work(runner, cold, monkeypatch):
    stream = runner.stream(LONG, max_tokens=4000)
    for _ in range(3):
        next(stream)
    del stream
    counter = Pause(monkeypatch, nth=0)
    assert answer(runner) == cold
    assert counter.calls < 16 * 6


# The prompt takes four calls in the target, then four in the draft.
PHASES = pytest.mark.parametrize("nth", [2, 6, *range(20, 25)], ids=lambda nth: f"call {nth}")


@PHASES
def test_a_stream_is_closed_from_another_thread(runner, cold, monkeypatch, nth):
    pause, stream = Pause(monkeypatch, nth), runner.stream(LONG, max_tokens=4000, **SEEDED)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, stream)
        assert pause.reached.wait(PATIENCE)
        stream.close()
        assert isinstance(reading.exception(PATIENCE), CancelledError)
    assert pause.calls <= nth + 5
    with pytest.raises(CancelledError):
        next(stream)
    assert answer(runner) == cold


def test_cancelling_a_queued_request_leaves_the_running_one_alone(runner, cold, monkeypatch):
    pause, queued = Pause(monkeypatch, 2), runner.stream(PROMPT, max_tokens=4000)
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(answer, runner)
        assert pause.reached.wait(PATIENCE)
        waiting = pool.submit(list, queued)
        queued.close()
        assert isinstance(waiting.exception(PATIENCE), CancelledError)
        pause.released.set()
        assert running.result(PATIENCE) == cold


@PHASES
def test_the_runner_is_closed_from_another_thread(runner, monkeypatch, nth):
    pause, queued = Pause(monkeypatch, nth), runner.stream(PROMPT)
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(runner.generate, LONG, max_tokens=4000, **SEEDED)
        assert pause.reached.wait(PATIENCE)
        waiting = pool.submit(list, queued)
        runner.close()
        assert all(isinstance(each.exception(PATIENCE), CancelledError) for each in (running, waiting))


def test_use_after_close(runner):
    started, unread, described = runner.stream(PROMPT, **SEEDED), runner.stream(PROMPT), runner.describe()
    next(started)
    runner.close()
    runner.close()
    for stream in (started, unread):
        with pytest.raises(CancelledError, match="closed"):
            next(stream)
    with pytest.raises(LocalSpecError, match="closed"):
        runner.generate(PROMPT)
    assert runner.describe() == described


def test_a_stream_keeps_its_runner_alive(tiny, cold):
    *_, last = plain(tiny(quant="q8_0")).stream(LONG, max_tokens=16, **SEEDED)
    assert outcome(last.result) == cold


def test_ctrl_c_just_after_a_round_is_handed_over(runner, cold, monkeypatch):
    """The round is then in flight with nobody waiting for it, and the next must not run beside it."""
    real, pause, strays = queue.on_engine_thread, Pause(monkeypatch, 2), []

    def broken_off(work, *_):
        strays.append(threading.Thread(target=real, args=[work]))
        strays[0].start()
        assert pause.reached.wait(PATIENCE)
        raise KeyboardInterrupt

    monkeypatch.setattr(queue, "on_engine_thread", broken_off)
    with pytest.raises(KeyboardInterrupt):
        runner.generate(LONG)
    monkeypatch.setattr(queue, "on_engine_thread", real)
    assert pause.released.is_set()
    assert answer(runner) == cold
    strays[0].join(PATIENCE)


CHILD = """
import signal, sys
from localspec import Runner
signal.signal(signal.SIGINT, signal.default_int_handler)
config = {"method": "draft_model", "model": sys.argv[1], "adaptive": False}
with Runner(sys.argv[1], speculative_config=config, n_threads=1) as runner:
    try:
        print("ready", flush=True)
        while True:
            runner.generate("Hello", temperature=0)
    except KeyboardInterrupt:
        print(runner.generate(sys.argv[2], max_tokens=16, temperature=1, seed=42).logits_digest)
"""


def interrupted(*arguments, ready):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *map(str, arguments)], **pipes, **OWN_CONSOLE) as child:
        try:
            assert child.stdout.read(ready), child.stderr.read()
            press_ctrl_c(child)
            out, errors = child.communicate(timeout=PATIENCE)
        finally:
            child.kill()
    assert b"Traceback" not in errors, errors
    return child.returncode, out


@pytest.mark.slow
def test_ctrl_c_leaves_the_runner_usable(tiny, cold):
    code, out = interrupted("-c", CHILD, tiny(quant="q8_0"), LONG, ready=len("ready\n"))
    assert (code, out.decode().strip()) == (0, cold[1])


def test_ctrl_c_exits_with_130(tiny):
    model = tiny(quant="q8_0")
    start = "import runpy, signal; signal.signal(2, signal.default_int_handler); "
    start += "runpy.run_module('localspec', run_name='__main__')"
    flags = ["--raw", "--threads", 1, "--temperature", 0, "--context-length", 32768, "--no-adaptive"]
    code, _ = interrupted("-c", start, "run", "Hello", "-m", model, "-d", model, *flags, ready=20)
    assert code == 130
