"""The life of one request to a model: read, admit, check, generate, answer. A hang-up ends it anywhere."""

import asyncio
import re
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from localspec.aio import AsyncRunner, AsyncStream
from localspec.config.validation import brief
from localspec.decode.result import Chunk
from localspec.server import access, api_errors, body
from localspec.server.apis.job import Generation, Job, Reader, Reply
from localspec.server.body import Json
from localspec.server.catalog import ServerSettings
from localspec.server.metrics import Metrics
from localspec.server.pool import Pool, Served

KEEP_ALIVE_SECONDS = 5.0  # a stream that is silent for this long, or at most twice as long, sends one
_HOSTED = re.compile(r"gpt-\d|o\d|codex-|claude-")
_HUNG_UP = 499  # nginx's status for it; never sent
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
Arrivals = asyncio.Queue[tuple[int, Chunk | Exception | None]]  # a choice and its news, or a tick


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
    """A route that needs a model, in plain ASGI: Starlette notices a hang-up only while it streams."""

    service: Service
    read: Reader
    hosted_names: bool = False  # whether its clients name a hosted model unless they are told otherwise
    older_name: bool = False  # whether `name` may stand for `model`

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[access.STATUS] = status = await _Exchange(self, Request(scope, receive), send).run()
        self.service.metrics.add("responses", status=status)


class _Exchange:
    """One request and its response."""

    def __init__(self, endpoint: Endpoint, request: Request, send: Send) -> None:
        self._endpoint, self._service, self._request, self._send = endpoint, endpoint.service, request, send
        self._facts: list[str] = request.scope.get(access.FACTS, [])
        self._names: dict[str, str] = {}
        self._unsent: list[Json] = []
        self._streaming: Reply | None = None
        self._hung_up = False
        self._watcher: asyncio.Task[None] | None = None
        self._work = asyncio.create_task(self._answer())

    async def run(self) -> int:
        """Answer, and return the status.

        The last bytes go out once the request's place is free, so that its client's next one finds it.
        """
        self._service.work.add(self._work)
        scope, status = self._request.scope, 200
        try:
            response = await self._work
        except (asyncio.CancelledError, Exception) as error:
            if self._hung_up or isinstance(error, ClientDisconnect):
                return _HUNG_UP
            if self._service.stopping or not isinstance(error, Exception):
                failure = api_errors.shutting_down()
            else:
                failure = api_errors.explain(error, self._names)
            status, response = failure.status, body.refuse(failure, scope["path"])
            self._facts += [failure.code] if failure.code else []
            self._unsent += self._streaming.failure(failure) if self._streaming else []
            del failure  # it may be the error, whose traceback holds this frame
        finally:
            self._service.work.discard(self._work)
            if self._watcher:
                self._watcher.cancel()
            del self._work  # its traceback holds this object, and so the body, until the next collection
        if self._streaming:
            await self._flush(self._streaming, final=True)
        elif response:
            await response(scope, self._request.receive, self._send)
        return status

    async def _answer(self) -> Response | None:
        """The response, unless it is a stream."""
        service = self._service
        if service.stopping:
            raise api_errors.shutting_down()
        data = await body.read_body(self._request, service.settings.max_body_bytes)
        self._watcher = asyncio.create_task(self._watch(self._work))
        model, job = await asyncio.to_thread(self._read, data)
        self._facts.append(f"model={model.name}")
        response = await self._do(model, job)
        if model.keep_alive == 0:
            await service.pool.unload_idle()
        return response

    async def _do(self, model: Served, job: Job) -> Response | None:
        service = self._service
        if isinstance(job, dict):
            return body.respond(job)
        if not isinstance(job, Generation):
            async with service.pool.lease(model, 1) as runner:
                return await asyncio.to_thread(body.respond, await job(runner))
        self._names = job.call.names
        async with service.pool.lease(model, job.call.size) as runner:
            reply = job.reply(await job.call.tokenized(runner), model.name)
            await self._generate(model, runner, reply)
        for name in ("prompt", "cached", "completion"):
            count = sum(getattr(result.stats, f"{name}_tokens") for result in reply.results.values())
            self._facts.append(f"{name}={count}")
        return None if self._streaming else await asyncio.to_thread(lambda: body.respond(reply.whole()))

    def _read(self, data: bytes) -> tuple[Served, Job]:
        given, pool = body.parse(data), self._service.pool
        if self._endpoint.older_name and not given.get("model") and "name" in given:
            given["model"] = given.pop("name")
        name = given.get("model")
        if not isinstance(name, str | None):
            raise api_errors.bad("model", f"must be a name from /v1/models, not {brief(name)}.")
        if name and self._endpoint.hosted_names and _HOSTED.match(name) and not pool.named(name):
            api_errors.notice(f"Requests for {brief(name)} are answered by {pool.models[0].name}.")
            name = None
        model = pool.find(name)
        return model, self._endpoint.read(given, model)

    async def _generate(self, model: Served, runner: AsyncRunner, reply: Reply) -> None:
        async with AsyncExitStack() as stack:
            streams = [
                await stack.enter_async_context(runner.stream(prompt, **options))
                for prompt, options in reply.call.choices()
            ]
            try:
                if reply.call.stream:
                    headers = [(b"content-type", reply.stream_type.encode()), *_STREAM_HEADERS]
                    await self._send({"type": "http.response.start", "status": 200, "headers": headers})
                    self._streaming, self._unsent = reply, reply.opening(streams[0]._prompt_tokens)
                await self._relay(model, streams, reply)
            except BaseException as error:
                reason = "error" if isinstance(error, Exception) else "cancelled"
                self._service.metrics.add("choices", reply.unfinished, model=model.name, reason=reason)
                raise

    async def _relay(self, model: Served, streams: list[AsyncStream], reply: Reply) -> None:
        arrivals: Arrivals = asyncio.Queue()
        tasks = [asyncio.create_task(_forward(at, stream, arrivals)) for at, stream in enumerate(streams)]
        tasks += [asyncio.create_task(_tick(arrivals))] if self._streaming else []
        silent = True  # since the last tick
        try:
            while reply.unfinished:
                if self._unsent and arrivals.empty():  # the tokens of one round go out in one write
                    await self._flush(reply)
                    silent = False
                index, chunk = await arrivals.get()
                if isinstance(chunk, Exception):
                    raise chunk
                if chunk is None:
                    if silent and not self._unsent:
                        await self._write(reply.keep_alive())
                    silent = True
                    continue
                self._service.metrics.chunk(model.name, chunk)
                if chunk.result:
                    reply.results[index] = chunk.result
                events = reply.add(index, chunk)
                self._unsent += events if self._streaming else []
        finally:
            for task in tasks:
                task.cancel()

    async def _flush(self, reply: Reply, final: bool = False) -> None:
        text, self._unsent = "".join(map(reply.frame, self._unsent)), []
        await self._write(text + reply.end_of_stream * final, final)

    async def _write(self, text: str, final: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not final})

    async def _watch(self, work: "asyncio.Task[Any]") -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._hung_up = True
        work.cancel()


async def _tick(arrivals: Arrivals) -> None:
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        arrivals.put_nowait((0, None))


async def _forward(index: int, stream: AsyncStream, arrivals: Arrivals) -> None:
    try:
        async for chunk in stream:
            arrivals.put_nowait((index, chunk))
    except Exception as error:
        arrivals.put_nowait((index, error))
