"""The library's entry point: settings in, a stream of chunks out."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from typing_extensions import Self, Unpack

from localspec.config import build
from localspec.config.options import KnobKwargs, RequestKwargs
from localspec.decode.queue import Ticket
from localspec.decode.request import Request
from localspec.decode.result import Chunk, Embeddings, Result
from localspec.engine import later
from localspec.errors import PromptError
from localspec.models.long_jobs import Progress
from localspec.session.embedding import Texts, embed
from localspec.session.loading import load
from localspec.session.plan import Plan
from localspec.session.reranking import rerank
from localspec.session.session import Session
from localspec.session.shared import SharedSession
from localspec.text.prompt import Messages

StrPath = str | os.PathLike[str]
T = TypeVar("T")


class Stream(Iterator[Chunk]):
    """The chunks of one reply, made as they are read. Dropping the stream cancels what is left."""

    def __init__(self, runner: "Runner", request: Request) -> None:
        self._runner = runner  # keeps the models loaded
        self._ticket = Ticket(request)
        self._prompt_tokens = request.stats.prompt_tokens
        self._cancel = weakref.finalize(self, runner._shared.queue.cancel, self._ticket)

    def __next__(self) -> Chunk:
        try:
            chunk = self._runner._shared.queue.next_chunk(self._ticket, self._runner._prefill)
        except BaseException:  # a kept traceback would keep this stream, and its place in the queue
            self.close()
            raise
        if chunk is None:
            raise StopIteration
        return chunk

    def close(self) -> None:
        """Stop at once. Safe from any thread; reading on raises CancelledError."""
        self._cancel()

    def _result(self) -> Result:
        return next(chunk.result for chunk in self if chunk.result)


class Runner:
    """A loaded model and its drafters. Threads may share one: `n_parallel` requests run at once."""

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        speculative_config: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        **knobs: Unpack[KnobKwargs],
    ) -> None:
        """Load `model`, after downloading it if need be.

        `progress(what, done, total)` follows downloads and "load" in bytes, and each "prefill" in tokens.
        """
        self._start(Plan.of(build.from_keywords(model, speculative_config, knobs)), progress)

    @classmethod
    def from_config(
        cls, path: StrPath, model: StrPath | None = None, *, progress: Progress | None = None
    ) -> Self:
        """Load what a YAML file describes. `model` is one of its tiers, or any other model."""
        return cls.from_plan(Plan.of(build.from_file(path, model)), progress)

    @classmethod
    def from_plan(cls, plan: Plan, progress: Progress | None = None) -> Self:
        """For the commands and `AsyncRunner`. Not part of the public interface."""
        runner = cls.__new__(cls)
        runner._start(plan, progress)
        return runner

    def _start(self, plan: Plan, progress: Progress | None) -> None:
        self._prefill = progress and partial(progress, "prefill")
        self._loaded = loaded = load(plan, progress)
        try:
            self._shared = SharedSession(loaded)
            self._release = weakref.finalize(self, self._shared.close, wait=False)
        except BaseException:
            later(loaded.close)
            raise

    def generate(self, prompt: str, **options: Unpack[RequestKwargs]) -> Result:
        """Continue a text, with no chat template."""
        if not isinstance(prompt, str):
            raise PromptError("generate takes a string. For a list of messages, use chat.")
        return self.stream(prompt, **options)._result()

    def chat(self, messages: Messages, **options: Unpack[RequestKwargs]) -> Result:
        """The assistant's next turn."""
        if isinstance(messages, str):
            raise PromptError(
                'chat takes a list of messages, such as [{"role": "user", "content": "Hello"}].'
            )
        return self.stream(messages, **options)._result()

    def stream(self, prompt: str | Messages, **options: Unpack[RequestKwargs]) -> Stream:
        """Like `generate` for a string and `chat` for messages, a token at a time."""
        merged = self._loaded.defaults.merged(dict(options), chat=not isinstance(prompt, str))
        return self._with_session(lambda session: Stream(self, session.request(prompt, merged)))

    def count_tokens(self, prompt: str | Messages, **options: Unpack[RequestKwargs]) -> int:
        """The `prompt_tokens` that this request would have, even if they do not fit."""
        merged = self._loaded.defaults.merged(dict(options), chat=not isinstance(prompt, str))
        return self._with_session(lambda session: session.count(prompt, merged))

    def fit(self, messages: Messages, **options: Unpack[RequestKwargs]) -> Messages:
        """`messages` without as many of the oldest turns as must go to leave room for a reply."""
        merged = self._loaded.defaults.merged(dict(options), chat=True)
        return self._with_session(lambda session: session.fit(messages, merged))

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> list[float]:
        """A score for each document, in their order. `truncate` cuts those that are too long."""
        return rerank(self._shared, query, documents, truncate).scores

    def embed(self, texts: Texts, *, truncate: bool = False) -> Embeddings:
        """One vector for each text or list of token ids. `truncate` cuts those that are too long."""
        return embed(self._shared, texts, truncate)

    def _with_session(self, work: Callable[[Session], T]) -> T:
        """Run `work`, which may tokenise but not decode. The models stay loaded until it returns."""
        return self._shared.use(work)

    def describe(self) -> dict[str, Any]:
        """The models, the settings in force and the kernels in use, as `localspec show` prints them."""
        return self._loaded.describe()

    def close(self) -> None:
        """Cancel any requests and free the models."""
        self._shared.close()
        self._release.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
