"""The runner for asyncio. Whatever blocks runs on threads of its own, never on the loop or its executor."""

import asyncio
import functools
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from typing_extensions import Self, Unpack

from localspec.config import build
from localspec.config.options import KnobKwargs, RequestKwargs
from localspec.decode.result import Chunk, Embeddings, Result
from localspec.errors import CancelledError, LocalSpecError, PromptError
from localspec.models.long_jobs import Progress
from localspec.runner import Runner, Stream, StrPath
from localspec.session.embedding import Texts, embed
from localspec.session.plan import Plan
from localspec.session.reranking import Ranking, rerank
from localspec.session.session import Session
from localspec.text.prompt import Messages

T = TypeVar("T")
_CHECKERS = 4  # threads that render and tokenise, so that one long prompt holds up no other


def in_thread(work: Callable[[], T]) -> "Future[T]":
    """Start `work` on a new thread."""
    executor = ThreadPoolExecutor(1, "localspec-task")
    try:
        return executor.submit(work)
    finally:
        executor.shutdown(wait=False)


class _Feed:
    """Carries chunks from a thread to the loop. It does not know its `AsyncStream`, which can be dropped."""

    def __init__(self) -> None:
        self.items: deque[Chunk | BaseException] = deque()
        self.arrived = asyncio.Event()
        self.closed = False
        self.loop: asyncio.AbstractEventLoop | None = None
        self.stream: Stream | None = None

    def pump(self) -> None:
        try:
            for chunk in self.stream or ():
                self._put(chunk)
        except Exception as error:
            if not self.closed:  # its traceback would keep the request until the next collection
                self._put(error)
        self.stream = None

    def close(self) -> None:
        self.closed = True
        self.items.clear()
        stream, self.stream = self.stream, None
        if stream:
            stream.close()
        self._wake()

    def _put(self, item: Chunk | BaseException) -> None:
        self.items.append(item)
        if not self._wake():
            self.close()

    def _wake(self) -> bool:
        with suppress(RuntimeError):  # the loop is closed
            if self.loop:
                self.loop.call_soon_threadsafe(self.arrived.set)
                return True
        return False


class AsyncStream(AsyncIterator[Chunk]):
    """The chunks of one reply. From the first read it runs ahead of its reader, to its end or `close`."""

    def __init__(self, runner: "AsyncRunner", prompt: str | Messages, options: RequestKwargs) -> None:
        self._runner, self._prompt, self._options = runner, prompt, options
        self._feed = _Feed()
        self._close = weakref.finalize(self, self._feed.close)
        self._checked = self._started = self._ended = False
        self._prompt_tokens = 0  # known once it is checked
        self._reader: asyncio.Task[Any] | None = None
        self._reader_done = functools.partial(_close_if_cancelled, self._feed)

    async def __anext__(self) -> Chunk:
        if self._ended:
            raise StopAsyncIteration
        try:
            self._follow(asyncio.current_task())
            chunk = await self._next()
        except BaseException:
            self.close()
            raise
        if chunk.result:
            self._ended = True
            self._follow(None)
        return chunk

    def close(self) -> None:
        """Stop at once. Reading on raises CancelledError."""
        self._close()
        self._follow(None)

    async def __aenter__(self) -> Self:
        await self._check()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _check(self) -> None:
        if not self._checked and not self._feed.closed:
            self._feed.loop = loop = asyncio.get_running_loop()
            make = functools.partial(self._runner._open_runner().stream, self._prompt, **self._options)
            self._feed.stream = await loop.run_in_executor(self._runner._checking, make)
            self._checked, self._prompt_tokens = True, self._feed.stream._prompt_tokens

    async def _next(self) -> Chunk:
        feed = self._feed
        await self._check()
        if not self._started and not feed.closed:
            if self._runner._closing:
                raise CancelledError("The runner was closed.")
            self._started = True
            self._runner._reading.submit(feed.pump)
        while not feed.items and not feed.closed:
            feed.arrived.clear()
            await feed.arrived.wait()
        if feed.closed:
            raise CancelledError("The request was cancelled.")
        if isinstance(feed.items[0], BaseException):
            raise feed.items[0]
        chunk = feed.items.popleft()
        assert isinstance(chunk, Chunk)
        return chunk

    def _follow(self, task: "asyncio.Task[Any] | None") -> None:
        """A task may be cancelled between two reads, and its traceback would keep this stream alive."""
        if task is not self._reader:
            if self._reader:
                self._reader.remove_done_callback(self._reader_done)
            if task:
                task.add_done_callback(self._reader_done)
            self._reader = task

    async def _result(self) -> Result:
        while not (result := (await anext(self)).result):
            pass
        return result


def _close_if_cancelled(feed: _Feed, task: "asyncio.Task[Any]") -> None:
    if task.cancelled():
        feed.close()


class AsyncRunner:
    """`Runner` for one event loop. `open` or `async with` loads the models. `progress` runs on the loop."""

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        speculative_config: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        **knobs: Unpack[KnobKwargs],
    ) -> None:
        self._set_up(lambda: Plan.of(build.from_keywords(model, speculative_config, knobs)), progress)

    @classmethod
    def from_config(
        cls, path: StrPath, model: StrPath | None = None, *, progress: Progress | None = None
    ) -> Self:
        """For what a YAML file describes. `model` is one of its tiers, or any other model."""
        return cls.from_plan(lambda: Plan.of(build.from_file(path, model)), progress)

    @classmethod
    def from_plan(cls, plan: Callable[[], Plan], progress: Progress | None = None) -> Self:
        """For the server. Not part of the public interface."""
        return cls.__new__(cls)._set_up(plan, progress)

    def _set_up(self, plan: Callable[[], Plan], progress: Progress | None) -> Self:
        self._plan, self._progress = plan, progress
        self._runner: Runner | None = None
        self._opening: Future[None] | None = None
        self._closing: Future[None] | None = None
        self._abandoned = threading.Event()
        return self

    async def open(self) -> Self:
        """Load the models, after downloading them if need be. If this is cancelled, the runner is closed."""
        if not self._opening and not self._closing:
            report = functools.partial(_report, asyncio.get_running_loop(), self._progress, self._abandoned)
            self._opening = in_thread(functools.partial(self._load, report))
        try:
            if self._opening:
                await asyncio.wrap_future(self._opening)
        except asyncio.CancelledError:
            self._begin_closing()
            raise
        self._open_runner()
        return self

    async def generate(self, prompt: str, **options: Unpack[RequestKwargs]) -> Result:
        """Continue a text, with no chat template."""
        if not isinstance(prompt, str):
            raise PromptError("generate takes a string. For a list of messages, use chat.")
        return await self.stream(prompt, **options)._result()

    async def chat(self, messages: Messages, **options: Unpack[RequestKwargs]) -> Result:
        """The assistant's next turn."""
        if isinstance(messages, str):
            raise PromptError("chat takes a list of messages. For a string, use generate.")
        return await self.stream(messages, **options)._result()

    def stream(self, prompt: str | Messages, **options: Unpack[RequestKwargs]) -> AsyncStream:
        """A reply, a token at a time. A bad request raises at `async with`, or else at the first read."""
        return AsyncStream(self, prompt, options)

    async def count_tokens(self, prompt: str | Messages, **options: Unpack[RequestKwargs]) -> int:
        """The `prompt_tokens` that this request would have, even if they do not fit."""
        runner = self._open_runner()
        return await self._in_steps(lambda _: runner.count_tokens(prompt, **options))

    async def fit(self, messages: Messages, **options: Unpack[RequestKwargs]) -> Messages:
        """`messages` without as many of the oldest turns as must go to leave room for a reply."""
        runner = self._open_runner()
        return await self._in_steps(lambda _: runner.fit(messages, **options))

    async def embed(self, texts: Texts, *, truncate: bool = False) -> Embeddings:
        """One vector for each text or list of token ids. `truncate` cuts those that are too long."""
        return await self._in_steps(functools.partial(embed, self._open_runner()._shared, texts, truncate))

    async def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> list[float]:
        """A score for each document, in their order. `truncate` cuts those that are too long."""
        return (await self._ranking(query, documents, truncate)).scores

    async def _ranking(self, query: str, documents: Sequence[str], truncate: bool) -> Ranking:
        shared = self._open_runner()._shared
        return await self._in_steps(functools.partial(rerank, shared, query, documents, truncate))

    async def _in_steps(self, work: Callable[[threading.Event], T]) -> T:
        """Run `work` off the loop. Its event is set once nobody waits for it."""
        stop = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._checking, work, stop)
        finally:
            stop.set()

    def describe(self) -> dict[str, Any]:
        """The models, the settings in force and the kernels in use."""
        return self._open_runner().describe()

    async def with_session(self, work: Callable[[Session], T]) -> T:
        """For the server, whose `work` tokenises. Not part of the public interface."""
        runner = self._open_runner()
        return await asyncio.get_running_loop().run_in_executor(self._checking, runner._with_session, work)

    async def close(self) -> None:
        """Cancel any requests and free the models."""
        await asyncio.shield(asyncio.wrap_future(self._begin_closing()))

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _load(self, report: Progress) -> None:
        plan = self._plan()
        self._checking = ThreadPoolExecutor(_CHECKERS, "localspec-check")
        # One thread for each request that can share a pass. The others wait in its queue, in order.
        self._reading = ThreadPoolExecutor(plan.settings.n_parallel, "localspec-read")
        self._runner = Runner.from_plan(plan, report)

    @property
    def _file_changed(self) -> bool:
        """For the server, which then loads the model again."""
        return bool(self._runner and self._runner._loaded.files.changed)

    def _open_runner(self) -> Runner:
        if self._closing:
            raise LocalSpecError("This runner is closed. Make a new one.")
        if not self._runner:
            raise LocalSpecError("This runner is not open. Use `async with`, or await its open().")
        return self._runner

    def _begin_closing(self) -> "Future[None]":
        if not self._closing:
            if not self._runner:
                self._abandoned.set()
            self._closing = in_thread(self._release)
        return self._closing

    def _release(self) -> None:
        with suppress(BaseException):  # open has reported it
            if self._opening:
                self._opening.result()
        runner, self._runner = self._runner, None
        if runner:
            runner.close()
            self._checking.shutdown()
            self._reading.shutdown()


def _report(
    loop: asyncio.AbstractEventLoop,
    progress: Progress | None,
    abandoned: threading.Event,
    what: str,
    done: int,
    total: int | None,
) -> None:
    if abandoned.is_set():
        raise CancelledError("Loading was cancelled.")
    if progress:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(progress, what, done, total)
