"""Calls a function in a child process, for native work that can abort or that Ctrl-C must be able to stop.

The child is a new Python. A frozen app has none to start, so on Linux it forks. Elsewhere a fork is unsafe,
and it starts the app again with `VARIABLE` set, which makes `import localspec` call `serve`.
"""

import atexit
import faulthandler
import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, NoReturn

from localspec.engine.isolation import engine_thread, packed
from localspec.errors import EngineError, LocalSpecError

VARIABLE = "LOCALSPEC_CHILD"  # also spelt in localspec/__init__.py, which must stay quick to import
LINGER_SECONDS = 2.0  # a child waits this long for another call, such as the draft's after the target's
_START = "import sys; sys.path[:] = sys.argv[1:]; from localspec.engine.isolation.child import serve; serve()"
_START_SECONDS, _TICK_SECONDS = 120, 0.2
_READY = b"localspec child ready\n"
_CAN_FORK = sys.platform == "linux"
_GONE = object()

inside = False  # whether this process is such a child
_idle: list["_Child"] = []


class Died(Exception):
    """The child ended, hung or failed in a way that we did not foresee. The text is its last words."""


class CannotStart(EngineError):
    """This program cannot start a child."""


def call(
    function: Callable[..., object],
    *arguments: object,
    seconds: float = float("inf"),
    tick: Callable[[], None] = lambda: None,
    reuse: bool = False,
) -> None:
    """Run it there, and raise its `LocalSpecError` here. `tick` is called five times a second meanwhile.

    With `reuse`, the child may be one that an earlier call left, and is left for the next. One that
    raised is not, since it may still hold a file that the user now wants to replace.
    """
    folder = os.curdir
    with suppress(OSError):  # it may have been deleted
        folder = str(Path.cwd())
    job = pickle.dumps((dict(os.environ), folder, function, arguments))
    while True:
        used = None
        with suppress(IndexError):
            used = _idle.pop() if reuse else None
        child, keep = used or _Child.start(tick), False
        try:
            error = child.ask(job, seconds, tick)
            keep = reuse and not error and child.process is not None
            break
        except Died:
            if not used:  # what an earlier call did to it is not this one's fault
                raise
        finally:
            child.rest() if keep else child.end()
    if error:
        raise error


class _Child:
    """One child process, with a thread that collects its answers."""

    def __init__(self, fork: bool) -> None:
        self._words = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `end`)
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._timer: threading.Timer | None = None
        self.process: subprocess.Popen[bytes] | None = None
        try:
            self._jobs, answers = self._fork() if fork else self._spawn()
        except BaseException:
            self._words.close()
            raise
        threading.Thread(target=self._collect, args=[answers], name="localspec-child", daemon=True).start()

    @classmethod
    def start(cls, tick: Callable[[], None]) -> "_Child":
        """Where it is safe, a fork is also the second try."""
        frozen = getattr(sys, "frozen", False)
        cause: Exception | None = None
        for fork in [False] * (not (frozen and _CAN_FORK)) + [True] * _CAN_FORK:
            child = None
            try:
                child = cls(fork)
                child._wait(_START_SECONDS, tick)
                return child
            except BaseException as error:
                if child:
                    child.end()
                if not isinstance(error, Died if child else OSError):  # such as the error of a `tick`
                    raise
                cause = error
        raise CannotStart(f"Cannot start a child process: {cause}.")

    def _spawn(self) -> tuple[IO[bytes], IO[bytes]]:
        frozen = getattr(sys, "frozen", False)
        if not frozen and not Path(sys.executable or "").name.lower().startswith(("python", "pypy")):
            raise OSError("it has no Python of its own to run")  # that is the program that embeds us
        self.process = process = subprocess.Popen(
            [sys.executable] if frozen else [sys.executable, "-c", _START, *map(str, sys.path)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._words,
            env={**os.environ, VARIABLE: "1"} if frozen else None,
            start_new_session=True,  # Ctrl-C is the parent's to handle
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        assert process.stdin and process.stdout
        return process.stdin, process.stdout

    def _fork(self) -> tuple[IO[bytes], IO[bytes]]:
        (job_out, job_in), (answer_out, answer_in) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                gc.disable()  # the host's finalisers and handlers are not ours to run
                logging.disable()
                signal.set_wakeup_fd(-1)
                os.setsid()
                # Copies first: in a host without standard streams, these have the streams' numbers.
                streams = [os.dup(each) for each in (job_out, answer_in, self._words.fileno())]
                os.close(job_in)
                os.close(answer_out)
                for number, descriptor in enumerate(streams):
                    os.dup2(descriptor, number)
                serve()
            finally:
                os._exit(1)
        os.close(job_out)
        os.close(answer_in)
        return os.fdopen(job_in, "wb", 0), os.fdopen(answer_out, "rb", 0)

    def _collect(self, answers: IO[bytes]) -> None:
        with suppress(Exception), answers:
            if any(line.endswith(_READY) for line in answers):  # an app may print before it imports us
                self._answers.put(None)
                while True:
                    self._answers.put(pickle.loads(_receive(answers)))
        self._answers.put(_GONE)

    def ask(self, job: bytes, seconds: float, tick: Callable[[], None]) -> LocalSpecError | None:
        if self._timer:
            self._timer.cancel()
        with suppress(OSError):  # it has died, which the wait will show
            _send(self._jobs, job)
        answer: LocalSpecError | str | None = self._wait(seconds, tick)
        if isinstance(answer, str):
            raise Died(answer)
        return answer

    def _wait(self, seconds: float, tick: Callable[[], None]) -> Any:
        """Counts its waits and not the clock, which runs on while a laptop sleeps or a job is stopped."""
        waited = 0.0
        while waited < seconds:
            try:
                answer = self._answers.get(timeout=_TICK_SECONDS)
            except Empty:
                waited += _TICK_SECONDS
                engine_thread.end_if_exiting()
                tick()
                continue
            if isinstance(answer, int):  # bytes that it has packed meanwhile
                packed.tick(answer)
                continue
            if answer is _GONE:
                raise Died(self._last_words())
            return answer
        raise Died(f"no answer in {seconds:.0f} s")

    def _last_words(self) -> str:
        self._words.seek(max(0, self._words.seek(0, os.SEEK_END) - 4096))
        lines = [line for line in self._words.read().decode(errors="replace").splitlines() if line.strip()]
        if lines:
            return " ".join(lines[-1].split())
        with suppress(subprocess.TimeoutExpired):
            if self.process:
                return f"the process ended with status {self.process.wait(1)}"
        return "the process ended"

    def rest(self) -> None:
        def expire() -> None:
            with suppress(ValueError):  # another call has taken it
                _idle.remove(self)
                self.end()

        self._timer = threading.Timer(LINGER_SECONDS, expire)
        self._timer.daemon = True
        _idle.append(self)
        self._timer.start()

    def end(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        else:
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
        self._jobs.close()
        self._words.close()


def _send(pipe: IO[bytes], data: bytes) -> None:
    left = memoryview(len(data).to_bytes(8, "little") + data)
    while left:
        left = left[pipe.write(left) :]


def _receive(pipe: IO[bytes]) -> bytes:
    def exactly(count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (part := pipe.read(count - len(data))):
                raise EOFError
            data += part
        return data

    return exactly(int.from_bytes(exactly(8), "little"))


def serve() -> NoReturn:
    """The child's life. It ends as soon as its parent does, even in the middle of a call."""
    global inside
    inside = True
    jobs, answers = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)
    # On Windows a library that is being loaded looks at stdin, and waits while another thread reads that.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.disable()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # when memory runs out, Linux takes this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        answers.write(_READY)
        while True:
            job = _receive(jobs)
            engine_thread.later(partial(_answer, job, answers))
    finally:
        os._exit(0)


def _answer(job: bytes, answers: IO[bytes]) -> None:
    done = threading.Event()

    def tell() -> None:
        told = packed.packed_bytes()
        while not done.wait(_TICK_SECONDS):
            if more := packed.packed_bytes() - told:
                told += more
                _send(answers, pickle.dumps(more))

    (teller := threading.Thread(target=tell)).start()
    outcome = _outcome(job)
    done.set()
    teller.join()
    _send(answers, pickle.dumps(outcome))


def _outcome(job: bytes) -> LocalSpecError | str | None:
    try:
        os.ftruncate(2, 0)  # last words are those of this call
        os.lseek(2, 0, os.SEEK_SET)
        environment, folder, function, arguments = pickle.loads(job)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        function(*arguments)
    except LocalSpecError as error:
        return error
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    return None


@atexit.register
def end_idle() -> None:
    """End the children that wait for another call."""
    with suppress(IndexError):
        while True:
            _idle.pop().end()


def _disown() -> None:
    """A forked host must not share its parent's children, nor keep their pipes open."""
    while _idle:
        child = _idle.pop()
        child._jobs.close()
        if child.process:
            child.process.returncode = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
