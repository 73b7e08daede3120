"""The life of one completion request: read, admit, check, generate, answer. A hang-up ends it anywhere."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from localspec.aio import AsyncStream
from localspec.config.validation import brief
from localspec.decode.result import Chunk
from localspec.server import body, errors
from localspec.server.call import Call, read_call
from localspec.server.metrics import Metrics
from localspec.server.pool import Pool, Served
from localspec.server.reply import Reply
from localspec.server.settings import ServerSettings
from localspec.server.shapes import Json

_HUNG_UP = 499  # nginx's status for it; never sent
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
Arrivals = asyncio.Queue[tuple[int, Chunk | Exception]]


@dataclass
class Service:
    """What the requests share."""

    settings: ServerSettings
    pool: Pool
    metrics: Metrics
    work: set["asyncio.Task[Any]"] = field(default_factory=set)
    stopping: bool = False

    async def stop(self) -> None:
        """Answer every open request with a 503, and free the models."""
        self.stopping = True
        for task in self.work:
            task.cancel()
        await self.pool.close()


@dataclass
class Endpoint:
    """A completion route, in plain ASGI: Starlette's responses notice a hang-up only while they stream."""

    service: Service
    chat: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = await _Exchange(self.service, self.chat, Request(scope, receive), send).run()
        self.service.metrics.add("responses", status=status)


class _Exchange:
    """One request and its response."""

    def __init__(self, service: Service, chat: bool, request: Request, send: Send) -> None:
        self._service, self._chat, self._request, self._send = service, chat, request, send
        self._names: dict[str, str] = {}
        self._unsent: list[Json] = []
        self._streaming = self._hung_up = False
        self._watcher: asyncio.Task[None] | None = None
        self._work = asyncio.create_task(self._answer())

    async def run(self) -> int:
        """Answer, and return the status.

        The last bytes go out once the request's place is free, so that its client's next one finds it.
        """
        self._service.work.add(self._work)
        try:
            status, headers, last = 200, None, await self._work
        except (asyncio.CancelledError, Exception) as error:
            if self._hung_up or isinstance(error, ClientDisconnect):
                return _HUNG_UP
            if self._service.stopping or not isinstance(error, Exception):
                failure = errors.shutting_down()
            else:
                failure = errors.explain(error, self._names)
            status, headers, last = failure.status, failure.headers, failure.body()
        finally:
            self._service.work.discard(self._work)
            if self._watcher:
                self._watcher.cancel()
            del self._work  # its traceback holds this object, and so the body, until the next collection
        if self._streaming:
            self._unsent += [last] if last else []
            await self._flush(final=True)
        else:
            await body.respond(last, status, headers)(self._request.scope, self._request.receive, self._send)
        return status

    async def _answer(self) -> Json | None:
        """The response, unless it is a stream."""
        service = self._service
        if service.stopping:
            raise errors.shutting_down()
        data = await body.read_body(self._request, service.settings.max_body_bytes)
        self._watcher = asyncio.create_task(self._watch(self._work))
        model, call = await asyncio.to_thread(self._read, data)
        self._names, reply = call.names, Reply(call, model.name)
        async with service.pool.lease(model, call.size) as runner, AsyncExitStack() as stack:
            streams = [
                await stack.enter_async_context(runner.stream(prompt, **options))
                for prompt, options in call.choices()
            ]
            try:
                if call.stream:
                    await self._send(
                        {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                    )
                    self._streaming, self._unsent = True, reply.opening()
                await self._generate(model, streams, reply)
            except BaseException as error:
                reason = "error" if isinstance(error, Exception) else "cancelled"
                service.metrics.add("choices", reply.unfinished, model=model.name, reason=reason)
                raise
        return None if call.stream else reply.whole()

    def _read(self, data: bytes) -> tuple[Served, Call]:
        given = body.parse(data)
        name = given.get("model")
        if not isinstance(name, str | None):
            raise errors.bad("model", f"must be a name from /v1/models, not {brief(name)}.")
        model = self._service.pool.find(name)
        return model, read_call(given, self._chat, model.settings.request)

    async def _generate(self, model: Served, streams: list[AsyncStream], reply: Reply) -> None:
        arrivals: Arrivals = asyncio.Queue()
        readers = [asyncio.create_task(_forward(at, stream, arrivals)) for at, stream in enumerate(streams)]
        try:
            while reply.unfinished:
                if self._unsent and arrivals.empty():  # the tokens of one round go out in one write
                    await self._flush()
                index, chunk = await arrivals.get()
                if isinstance(chunk, Exception):
                    raise chunk
                self._service.metrics.chunk(model.name, chunk)
                self._unsent += reply.add(index, chunk)
        finally:
            for reader in readers:
                reader.cancel()

    async def _flush(self, final: bool = False) -> None:
        events, self._unsent = [*map(body.encode, self._unsent), *["[DONE]"] * final], []
        data = "".join(f"data: {event}\n\n" for event in events).encode()
        await self._send({"type": "http.response.body", "body": data, "more_body": not final})

    async def _watch(self, work: "asyncio.Task[Any]") -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._hung_up = True
        work.cancel()


async def _forward(index: int, stream: AsyncStream, arrivals: Arrivals) -> None:
    try:
        async for chunk in stream:
            arrivals.put_nowait((index, chunk))
    except Exception as error:
        arrivals.put_nowait((index, error))
