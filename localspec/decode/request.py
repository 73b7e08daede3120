"""All the state of one request: its tokens, sampler, text and statistics."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol

import xxhash

from localspec.config.options import RequestOptions
from localspec.decode.result import (
    Chunk,
    FinishReason,
    Logprob,
    Promise,
    Result,
    Stats,
)
from localspec.decode.thought import ThoughtBudget
from localspec.decode.transcript import Transcript
from localspec.drafters.base import Conversation
from localspec.engine.protocol import Logits
from localspec.errors import ContextFullError, PromptError
from localspec.grammar.cursor import Grammar
from localspec.sampling.filters import top_logprobs
from localspec.sampling.sampler import Sampler
from localspec.text.reasoning import Stage
from localspec.text.reply import ReplyParser


class Pieces(Protocol):
    """What a request needs of a vocabulary."""

    @property
    def ends(self) -> list[int]: ...

    @property
    def control_ids(self) -> Mapping[str, int]: ...

    def piece(self, token: int) -> bytes: ...
    def is_end(self, token: int) -> bool: ...


def check_room(prompt: list[int], context_length: int) -> None:
    if not prompt:
        raise PromptError("The prompt is empty. Give some text to continue.")
    if len(prompt) >= context_length:
        raise ContextFullError(
            f"The prompt has {len(prompt)} tokens, leaving no room in a context of {context_length}. "
            "Shorten it, or raise context_length.",
            context_length,
            len(prompt),
        )


class Request:
    """A prompt and its reply so far. Only `emit` adds to it."""

    def __init__(
        self,
        prompt: list[int],
        options: RequestOptions,
        vocabulary: Pieces,
        context_length: int,
        *,
        promise: Callable[[], Promise],
        grammar: Grammar | None = None,
        parser: ReplyParser | None = None,
        thought: ThoughtBudget | None = None,
    ) -> None:
        check_room(prompt, context_length)
        self.tokens = list(prompt)  # and then the reply
        self.options, self.vocabulary = options, vocabulary
        self.conversation: Conversation | None = None  # for a drafter with its own chat template
        self.stage: Stage | None = None  # as in `Tokenized`
        self.sampler = Sampler(options, prompt, grammar, vocabulary.ends if options.ignore_eos else ())
        self.stats = Stats(prompt_tokens=len(prompt))
        self.chunks: deque[Chunk] = deque()  # emitted and not yet read
        self.progress: list[int] = []  # how much of the prompt was read after each pass, not yet reported
        self.row_digests: list[bytes] = []  # of the logits at each emitted position
        self.finish_reason: FinishReason | None = None
        self._end = min(context_length, len(prompt) + (options.max_tokens or context_length))
        self._promise = promise  # asked at the end, because any pass can break it
        self._transcript = Transcript(options.stop, parser, vocabulary.control_ids if options.stop else {})
        self._thought = thought
        self._logprobs: list[Logprob] = []
        self._created = time.perf_counter()

    @property
    def generated(self) -> int:
        return self.stats.completion_tokens

    @property
    def remaining(self) -> int:
        """How many more tokens the limits allow."""
        return self._end - len(self.tokens)

    def would_end(self, drafted: list[int]) -> bool:
        """Whether the last of these tokens is an end token, or completes the grammar."""
        return self.vocabulary.is_end(drafted[-1]) or self.sampler.ends(drafted)

    def emit(self, logits: Logits, guesses: Mapping[int, str] | None = None) -> int:
        """Pick the next token from the target's logits, just as plain decoding does, and add it to the reply.

        `guesses`, the drafted tokens with their drafters, only label the chunk.
        """
        token = self.sampler.pick(logits, self._thought.wanted() if self._thought else None)
        if self._thought:
            self._thought.spend(token)
        self.sampler.commit(token)
        self.tokens.append(token)
        self.row_digests.append(xxhash.xxh3_128_digest(logits.data))
        self.stats.completion_tokens += 1
        logprobs = [self._logprob(logits, token)] if self.options.logprobs else None
        self._logprobs += logprobs or ()

        is_end = self.vocabulary.is_end(token)
        ended = is_end or self.sampler.ended
        piece = b"" if is_end else self.vocabulary.piece(token)
        text, reasoning, calls = self._transcript.push(token, piece, final=ended or not self.remaining)
        if ended or self._transcript.stopped:
            self.finish_reason = "tool_calls" if self._transcript.tool_calls else "stop"
        elif not self.remaining:
            self.finish_reason = "length"
        result = self._result(self.finish_reason) if self.finish_reason else None
        drafter = guesses.get(token) if guesses else None
        self.chunks.append(Chunk(text, [token], logprobs, result, drafter, reasoning, calls))
        return token

    def _logprob(self, logits: Logits, token: int) -> Logprob:
        def entry(token: int, value: float, top: tuple[Logprob, ...] = ()) -> Logprob:
            piece = self.vocabulary.piece(token)
            return Logprob(token, piece.decode(errors="replace"), value, top, piece)

        own, best = top_logprobs(logits, token, self.options.top_logprobs)
        return entry(token, own, tuple(entry(*pair) for pair in best))

    def _result(self, finish_reason: FinishReason) -> Result:
        return Result(
            text=self._transcript.text,
            token_ids=self.tokens[self.stats.prompt_tokens :],
            finish_reason=finish_reason,
            logits_digest=xxhash.xxh3_128_hexdigest(b"".join(self.row_digests)),
            stats=self.stats,
            logprobs=self._logprobs if self.options.logprobs else None,
            reasoning=self._transcript.reasoning,
            tool_calls=self._transcript.tool_calls,
            stop_text=self._transcript.stop_text,
            **self._promise()._asdict(),
        )

    def add_time(self, seconds: float, prefill: bool) -> None:
        if prefill:
            self.stats.prefill_seconds += seconds
        else:
            self.stats.decode_seconds += seconds
        self.stats.e2e_latency = time.perf_counter() - self._created
