"""What an adapter gives the exchange, and what the adapters share."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

import xxhash

from localspec.aio import AsyncRunner
from localspec.config.validation import brief
from localspec.decode.result import Chunk, Result, Stats
from localspec.server import reasoning_fields
from localspec.server.api_errors import ApiError, notice
from localspec.server.body import Json, encode
from localspec.server.call import Call, read_call
from localspec.server.fields import HARMLESS, OPTIONS, section
from localspec.server.pool import Served

_SHARED = {"stream", "options", "enable_thinking", "reasoning_effort", *OPTIONS, *reasoning_fields.FIELDS}
_SHARED_TIMES = ("load_seconds", "e2e_latency")  # the longest counts, where other statistics add up


class Reply(ABC):
    """The response to one call, built from the chunks of its choices: whole, or as the events of a stream."""

    end_of_stream, stream_type = "", "text/event-stream; charset=utf-8"

    def __init__(self, call: Call, model: str) -> None:
        self.call, self.model = call, model
        self.results: dict[int, Result] = {}  # by choice; the exchange adds each before its last chunk

    @property
    def unfinished(self) -> int:
        return self.call.size - len(self.results)

    def opening(self, prompt_tokens: int) -> list[Json]:
        """The events that begin a stream."""
        return []

    @abstractmethod
    def add(self, index: int, chunk: Chunk) -> list[Json]:
        """Take in a chunk of the choice at `index`, and return its events."""

    @abstractmethod
    def whole(self) -> Json:
        """The response, once every choice has ended."""

    def failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream which failed."""
        return [error.body()]

    def frame(self, event: Json) -> str:
        return f"data: {encode(event)}\n\n"

    def keep_alive(self) -> str:
        """What a stream sends while it has nothing to say."""
        return ": keep-alive\n\n"


class Generation(NamedTuple):
    """A request that generates, and what makes its reply from the call and the model's name."""

    call: Call
    reply: Callable[[Call, str], Reply]


Job = Generation | Callable[[AsyncRunner], Awaitable[Json]] | Json  # the last needs no loaded model
Reader = Callable[[Json, Served], Job]  # runs off the event loop, before the model is loaded


@dataclass
class Block:
    """A run of reasoning or text, or one tool call, at its place in a reply."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    id: str = ""  # of a call
    name: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(Reply):
    """A reply of one choice as a list of blocks, each of which opens, grows and closes in named events."""

    def __init__(self, call: Call, model: str) -> None:
        super().__init__(call, model)
        self.blocks: list[Block] = []

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        return list(self._events(chunk))

    def frame(self, event: Json) -> str:
        return f"event: {event['type']}\n{super().frame(event)}"

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self, result: Result) -> Iterator[Json]: ...

    def _events(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.reasoning and self.call.shown != "hidden":
            yield from self._write("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._write("text", chunk.text)
        for call in chunk.tool_calls:
            if call.id:
                yield from self._open(Block(len(self.blocks), "call", call.id, call.name or ""))
            if call.arguments:
                yield from self._write("call", call.arguments)
        if chunk.result:
            if not self.blocks:  # clients take the first block for granted
                yield from self._open(Block(0, "text"))
            yield from self.closed(self.blocks[-1])
            yield from self.ended(chunk.result)

    def _write(self, kind: Literal["reasoning", "text", "call"], text: str) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(Block(len(self.blocks), kind))
        self.blocks[-1].parts.append(text)
        yield from self.grew(self.blocks[-1], text)

    def _open(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)


def known_fields(given: Json, own: Sequence[str]) -> Json:
    """The fields that are not null. Beside an API's `own`, it takes the sampling and constraint fields."""
    return section(given, "", {"model", "stream", *own, *_SHARED, *HARMLESS})


def translated(body: Json, chat: Json, model: Served, renamed: Mapping[str, str]) -> Call:
    """The call for `chat`, a completion request made from `body`. `renamed` has the client's words for it."""
    shared = {name: value for name, value in body.items() if name in _SHARED}
    own = {name: value for name, value in chat.items() if value is not None}
    renamed = {name: word for name, word in renamed.items() if name.partition(".")[0] in own}
    try:
        call = read_call(shared | own, "messages" in chat, model.defaults)
    except ApiError as error:
        if error.param not in renamed:
            raise
        word = renamed[error.param]
        message = str(error).replace(error.param, word, 1)
        raise ApiError(error.status, message, param=word, code=error.code) from None
    return replace(call, names={option: renamed.get(name, name) for option, name in call.names.items()})


def join_assistant(messages: list[Json], key: str, value: Any) -> None:
    """Add to the assistant's last turn, or begin one: other APIs list a turn's parts apart."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    turn = messages[-1]
    if key == "reasoning_content":
        turn[key] = f"{turn[key]}\n{value}" if key in turn else value
    else:
        turn.setdefault(key, []).extend(value)


def left_out(what: str, kind: str) -> None:
    notice(f"{what} of type {brief(kind)} is left out of the prompt.")


def placeholder(kind: str) -> str:
    """What the model sees of a tool's result that is not text. To refuse it would block every later turn."""
    left_out("A tool's result", kind)
    return f"[Content of type {brief(kind)} was left out: only text can be read.]"


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def tool_call(identity: str, name: str, arguments: object) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def statistics(results: Sequence[Result]) -> Json:
    """The fields that every API's response has beside its own."""
    total = Stats()
    for name in (entry.name for entry in fields(Stats)):
        values = [getattr(result.stats, name) for result in results]
        setattr(total, name, max(values) if name in _SHARED_TIMES else sum(values))
    stats = total.to_dict()
    if total.spec_verify_ct:  # each choice has a first token, which no such pass gave
        stats["spec_accept_length"] = (total.completion_tokens - len(results)) / total.spec_verify_ct
    digests = "".join(result.logits_digest for result in results)
    return {
        "exact": all(result.exact for result in results),
        "numerics": results[0].numerics,
        "portable": all(result.portable for result in results),
        "logits_digest": digests if len(results) == 1 else xxhash.xxh3_128_hexdigest(digests.encode()),
        "stats": stats,
    }
