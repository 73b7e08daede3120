"""All the state of one request: its tokens, sampler, text and statistics."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import xxhash

from localspec.config.request import RequestOptions
from localspec.decode.result import (
    Chunk,
    FinishReason,
    Logprob,
    Promise,
    Result,
    Stats,
    ToolCall,
    ToolCallDelta,
)
from localspec.drafters.base import Conversation
from localspec.engine.protocol import Logits
from localspec.errors import ContextFullError, PromptError
from localspec.grammar.cursor import Grammar
from localspec.sampling.filters import top_logprobs
from localspec.sampling.sampler import Sampler
from localspec.text.reasoning import Stage
from localspec.text.reply import ReplyParser
from localspec.text.stream import TextStream


class Pieces(Protocol):
    """What a request needs of a vocabulary."""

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
        promise: Callable[[], Promise] = Promise,
        grammar: Grammar | None = None,
        parser: ReplyParser | None = None,
    ) -> None:
        check_room(prompt, context_length)
        self.tokens = list(prompt)  # and then the reply
        self.options, self.vocabulary = options, vocabulary
        self.conversation: Conversation | None = None  # for a drafter with its own chat template
        self.stage: Stage | None = None  # as in `Tokenized`
        self.sampler = Sampler(options, prompt, grammar)
        self.stats = Stats(prompt_tokens=len(prompt))
        self.chunks: deque[Chunk] = deque()  # emitted and not yet read
        self.progress: list[int] = []  # how much of the prompt was read after each pass, not yet reported
        self.row_digests: list[bytes] = []  # of the logits at each emitted position
        self.finish_reason: FinishReason | None = None
        self._end = min(context_length, len(prompt) + (options.max_tokens or context_length))
        self._promise = promise  # asked at the end, because any pass can break it
        self._transcript = Transcript(options.stop, parser)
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
        token = self.sampler.pick(logits)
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


class Transcript:
    """A reply's text, reasoning and tool calls. Without a parser all is text. Only text has stop strings."""

    def __init__(self, stops: Iterable[str], parser: ReplyParser | None) -> None:
        self._stream, self._parser = TextStream(stops), parser
        self.text = self.reasoning = ""
        self._calls: list[tuple[str, str, list[str]]] = []

    @property
    def stopped(self) -> bool:
        return self._stream.stopped

    @property
    def stop_text(self) -> str | None:
        return self._stream.stop_text

    def push(self, token: int, piece: bytes, final: bool) -> tuple[str, str, list[ToolCallDelta]]:
        """What this token adds to the text, the reasoning and the calls."""
        text = reasoning = ""
        deltas: dict[int, ToolCallDelta] = {}
        if self._parser is None:
            text = self._stream.push(piece)
        for kind, part in self._parser.push(token, piece, final) if self._parser else ():
            index = len(self._calls) - 1
            if self.stopped:
                break
            if kind == "text":
                text += self._stream.push(part.encode())
            elif kind == "reasoning":
                reasoning += part
            elif kind == "call":
                text += self._stream.flush()  # no text follows a call
                self._calls.append((f"call_{secrets.token_hex(12)}", part, []))
                deltas[index + 1] = ToolCallDelta(index + 1, self._calls[-1][0], part, "")
            else:
                self._calls[-1][2].append(part)
                so_far = deltas.get(index) or ToolCallDelta(index, None, None, "")
                deltas[index] = ToolCallDelta(index, so_far.id, so_far.name, so_far.arguments + part)
        if final:
            text += self._stream.flush()
        self.text += text
        self.reasoning += reasoning
        return text, reasoning, list(deltas.values())

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(identity, name, "".join(parts)) for identity, name, parts in self._calls]
