"""What host programs do to a runner: callbacks that close or raise, signals, forks and abrupt exits."""

import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from runner_support import PROMPT, SEEDED, outcome, plain, prompt_of

from localspec import CancelledError, LocalSpecError, Runner
from localspec.engine.isolation.engine_thread import later, on_engine_thread
from localspec.session import loading
from localspec.session.session import Session

PATIENCE = 60  # seconds; reached only by a deadlock
LONG = prompt_of(300)
posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def on_prefill(action):
    return lambda what, done, total: what == "prefill" and total == len(LONG) and action()


def freed(loaded) -> bool:
    return on_engine_thread(lambda: loaded.target.handle is None)


def test_a_callback_closes_its_runner(tiny):
    runner = plain(tiny(), progress=on_prefill(lambda: runner.close()))
    with pytest.raises(CancelledError, match="closed"):
        runner.generate(LONG)
    assert freed(runner._loaded)


def test_a_callback_that_raises_fails_only_its_request(tiny):
    with plain(tiny(), n_parallel=2, progress=on_prefill(lambda: 1 / 0)) as runner:
        alone = runner.generate(PROMPT, max_tokens=12, **SEEDED)
        bystander, failing = runner.stream(PROMPT, max_tokens=12, **SEEDED), runner.stream(LONG)
        next(bystander)
        with pytest.raises(ZeroDivisionError):
            next(failing)
        assert outcome(bystander._result()) == outcome(alone)
        with pytest.raises(CancelledError):
            next(failing)


def test_a_callback_uses_its_runner(tiny):
    inner = []

    def ask():
        inner.append(outcome(runner.generate(PROMPT, max_tokens=4, **SEEDED)))

    with plain(tiny(), progress=on_prefill(ask)) as runner:
        runner.generate(LONG, max_tokens=2)
        assert inner == [outcome(runner.generate(PROMPT, max_tokens=4, **SEEDED))] * 3


def test_closing_inside_a_pass_or_a_tokenisation_waits_for_neither(tiny, monkeypatch):
    """As a log handler or a signal handler can."""
    for owner, name in (("target", "_decode"), ("_requests", "make")):
        runner = plain(tiny())
        part = getattr(runner._loaded, owner)

        def closing(*arguments, runner=runner, real=getattr(part, name)):  # noqa: B008
            runner.close()
            assert runner._loaded.target.handle
            return real(*arguments)

        monkeypatch.setattr(part, name, closing)
        with pytest.raises(CancelledError, match="closed"):
            runner.generate(PROMPT)
        assert freed(runner._loaded)


def test_closing_inside_the_queues_bookkeeping_does_not_wait_for_it(tiny):
    runner = plain(tiny())
    with runner._shared.queue._lock:  # where a signal handler can find the main thread
        later(runner._shared.queue.close)  # like a round, it needs that lock
        runner.close()
    assert freed(runner._loaded)


def test_a_slow_tokenisation_holds_up_only_close(tiny):
    inside, leave, runner = threading.Event(), threading.Event(), plain(tiny())

    def slow(loaded):
        inside.set()
        assert leave.wait(PATIENCE)
        return bool(loaded.target.handle)

    with ThreadPoolExecutor(2) as pool:
        using = pool.submit(runner._with_session, slow)
        assert inside.wait(PATIENCE)
        assert runner.generate(PROMPT, max_tokens=1).token_ids
        closing = pool.submit(runner.close)
        with pytest.raises(LocalSpecError, match="closed"):
            while True:
                runner.generate(PROMPT, max_tokens=1)
        leave.set()
        assert using.result(PATIENCE)
        closing.result(PATIENCE)
    assert runner._loaded.target.handle is None


def test_a_dropped_runner_is_freed(tiny):
    loaded = plain(tiny())._loaded
    assert freed(loaded)


def test_ctrl_c_while_loading_leaves_nothing_loaded(tiny, monkeypatch):
    made, start = [], Session.__init__

    def broken_off(work, *_):
        result = on_engine_thread(work)
        if made:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Session, "__init__", lambda self, plan: made.append(self) or start(self, plan))
    monkeypatch.setattr(loading, "on_engine_thread", broken_off)
    with pytest.raises(KeyboardInterrupt):
        plain(tiny())
    assert freed(made[0])


def test_ctrl_c_at_every_call_and_return_of_a_request(tiny):
    """A profile function raises where the interpreter looks for signals, one place further each time."""
    sharing = ("runner.py", "shared.py", "queue.py", "worker.py")
    runner = Runner(tiny(), speculative_config={"method": "ngram"}, n_threads=1, progress=lambda *_: None)
    expected = outcome(runner.generate(PROMPT, max_tokens=2, **SEEDED))
    for nth in itertools.count():
        seen = itertools.count()

        def interrupt(frame, event, _, seen=seen, nth=nth):
            ours = frame.f_code.co_filename.endswith(sharing) and frame.f_code.co_name != "cancel"
            if ours and event in ("call", "c_return") and next(seen) == nth:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            runner.generate(PROMPT, max_tokens=2, **SEEDED)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        with ThreadPoolExecutor(1) as other:  # a lock left held would let this thread through
            after = other.submit(runner.generate, PROMPT, max_tokens=2, **SEEDED)
            assert outcome(after.result(PATIENCE)) == expected
    runner.close()
    assert nth > 20 and runner._loaded.target.handle is None


START = """
import os, signal, sys, threading, warnings
from localspec import LocalSpecError, Runner
warnings.simplefilter("ignore", DeprecationWarning)
def digest(runner): return runner.generate("Hello", max_tokens=4, temperature=0).logits_digest
runner = Runner(sys.argv[1], n_threads=2)
expected = digest(runner)
"""


def program(code, model):
    done = subprocess.run(
        [sys.executable, "-c", START + code, model], capture_output=True, text=True, timeout=PATIENCE * 2
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


FORKS = """
def forked(check):
    if not (child := os.fork()):
        signal.alarm(50)
        print(check())
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def refused():
    try:
        digest(runner)
    except LocalSpecError as error:
        runner.close()
        return "forked" in str(error) and digest(Runner(sys.argv[1], n_threads=2)) == expected

forked(lambda: digest(runner) == expected)
inside, leave, target, answers = threading.Event(), threading.Event(), runner._loaded.target, []
target._decode = lambda *rest, real=target._decode: (inside.set(), leave.wait(), real(*rest))[2]
thread = threading.Thread(target=lambda: answers.append(digest(runner)))
thread.start()
inside.wait()
forked(refused)
leave.set()
thread.join()
print(answers == [expected])
"""


@posix
@pytest.mark.slow
def test_a_fork_keeps_an_idle_runner_and_refuses_a_busy_one(tiny):
    assert program(FORKS, tiny()).split() == ["True"] * 3


EXITS = """
paused, started = runner.stream("Hello", max_tokens=500), threading.Barrier(3)
next(paused)
def forever(work):
    work()
    started.wait()
    while True:
        work()
for work in (lambda: runner.generate("x", max_tokens=30), lambda: Runner(sys.argv[1], n_threads=1)):
    threading.Thread(target=forever, args=[work], daemon=True).start()
started.wait()
print("done")
"""


@pytest.mark.slow
def test_exit_with_a_stream_open_and_threads_decoding_and_loading(tiny):
    assert program(EXITS, tiny()) == "done\n"
