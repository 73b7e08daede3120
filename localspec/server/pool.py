"""The pool of models: it admits requests, loads on demand, and unloads what nobody holds."""

import asyncio
import math
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from localspec.aio import AsyncRunner, in_thread
from localspec.config.layer import normal_key
from localspec.config.options import RequestOptions
from localspec.config.settings import RunnerSettings
from localspec.config.validation import brief
from localspec.engine import has_gpu
from localspec.errors import CancelledError, ModelFileError
from localspec.gguf_header import read_header
from localspec.machine import free_bytes, memory_bytes
from localspec.models.fetch import local_path
from localspec.models.foreign_names import key_of
from localspec.models.long_jobs import Progress, silent
from localspec.server.api_errors import ApiError, internal, log
from localspec.server.catalog import Catalog, ServerSettings
from localspec.session.defaults import Defaults
from localspec.session.fetching import fetched
from localspec.session.fitting import estimate
from localspec.session.plan import Plan

_CHECK_SECONDS = 5.0
_BUDGET_SHARE = 0.8  # of the machine's memory, for all models together
_RESERVE_SHARE = 0.05  # with less than this available, memory is short


def spare_bytes() -> int:
    """What the system can still give, less the reserve. Negative when memory is short."""
    return int(free_bytes() - _RESERVE_SHARE * memory_bytes())


@dataclass(eq=False)
class Served:
    """One model of the catalog, with its runner if it is loaded, and its requests."""

    name: str
    settings: RunnerSettings
    runner: AsyncRunner | None = None
    admitted: int = 0  # choices that are running or waiting
    holders: int = 0  # those of them that have the runner
    size: int = 0  # estimated bytes
    loads: int = 0
    last_used: float = 0.0
    keep_alive: float | None = None  # seconds that it may stay idle, if its last request said so
    pace: float = 1.0  # recent seconds for a request, waiting included
    abilities: dict[str, list[str]] = field(default_factory=dict)  # by the digest of its header
    fetching: "asyncio.Future[Plan] | None" = None

    @property
    def defaults(self) -> RequestOptions:
        """With the model's own, if its file is here. It may read that, so keep it off the loop."""
        with suppress(ModelFileError):  # loading will report it
            if path := local_path(self.settings.target.ref):
                return Defaults(self.settings, read_header(path), quiet=True).options
        return self.settings.request

    @property
    def running(self) -> int:
        return min(self.holders, self.settings.n_parallel)


class Pool:
    """The served models, of which as many stay loaded as the memory allows."""

    def __init__(self, catalog: Catalog, settings: ServerSettings, progress: Progress = silent) -> None:
        self._settings, self._progress = settings, progress
        self._budget = settings.max_memory * 1e9 if settings.max_memory else _BUDGET_SHARE * memory_bytes()
        room = {"agent_memory": int(self._budget)}
        self.models = [Served(name, model.model_copy(update=room)) for name, model in catalog.items()]
        if any(model.wants_gpu for model in catalog.values()):
            has_gpu()
        self._changing = asyncio.Lock()  # held to load or unload
        self._released = asyncio.Event()
        self._crowded = False  # a model waits for room, so the loaded ones take no new holders
        self._opening: AsyncRunner | None = None
        self._closed = False
        self.may_download = True

    def named(self, name: str) -> Served | None:
        """By our name, or as Ollama's clients spell it."""
        by_name = {normal_key(model.name): model for model in reversed(self.models)}
        short = name.lower().removesuffix(":latest")
        spellings = name, f"ollama:{name}", f"ollama:{short}:latest", f"ollama:{short}", short
        found = next((by_name[key] for key in map(normal_key, spellings) if key in by_name), None)
        return found or by_name.get(key_of(name[:200]) or "")

    def find(self, name: str | None) -> Served:
        if model := self.named(name or ""):
            return model
        if name in (None, "", "default"):
            return self.models[0]
        names = ", ".join(model.name for model in self.models)
        message = f"The model {brief(name)} is not served here. Use one of: {names}."
        raise ApiError(404, message, param="model", code="model_not_found")

    @asynccontextmanager
    async def lease(self, model: Served, choices: int) -> AsyncIterator[AsyncRunner]:
        """The model's runner, which stays loaded for the length of the block."""
        places = model.settings.n_parallel + self._settings.max_queue
        if model.admitted >= places:
            wait = {"Retry-After": str(min(60, math.ceil(model.pace / places) or 1))}
            message = f"The queue of {model.name} is full. Try again, or raise --max-queue."
            raise ApiError(429, message, code="queue_full", headers=wait)
        started, held = time.monotonic(), 0
        model.admitted += choices
        try:
            try:
                runner = await self.load(model)
            except Exception as error:
                raise internal(f"{model.name} could not be loaded", error, "model_not_loaded") from None
            model.holders += (held := choices)
            yield runner
        finally:
            model.admitted -= choices
            model.holders -= held
            model.last_used = time.monotonic()
            model.pace += (model.last_used - started - model.pace) / 4
            self._released.set()

    async def load(self, model: Served) -> AsyncRunner:
        if model.runner and model.runner._file_changed:
            async with self._changing:
                if model.runner and model.runner._file_changed:  # all of its requests fail anyway
                    await self._unload(model)
        if model.runner and not self._crowded:
            return model.runner
        plan = None
        if not model.runner and (len(self.models) > 1 or not self.may_download):  # else it needs no plan yet
            plan = await self._fetch(model)
        async with self._changing:
            if not model.runner:
                await self._make_room(model)
                await _to_the_end(self._open(model, plan))
            assert model.runner
            return model.runner

    async def watch(self) -> None:
        """Unload idle models, until cancelled."""
        while True:
            limits = (self._idle_limit(model) for model in self.models if self._idle_limit(model))
            await asyncio.sleep(max(0.05, min([4 * _CHECK_SECONDS, *limits]) / 4))
            await self.unload_idle()

    async def unload_idle(self) -> None:
        async with self._changing:
            for model in self._unheld():
                expired = time.monotonic() - model.last_used >= self._idle_limit(model)
                if not model.admitted and (expired or spare_bytes() < 0):
                    await self._unload(model)

    def seconds_left(self, model: Served) -> float:
        """Until it is unloaded for being idle."""
        return self._idle_limit(model) - (0 if model.admitted else time.monotonic() - model.last_used)

    def _idle_limit(self, model: Served) -> float:
        return (self._settings.idle_seconds or math.inf) if model.keep_alive is None else model.keep_alive

    async def close(self) -> None:
        """Unload every model. A download or a load that is under way fails at its next progress report."""
        self._closed = True
        if self._opening:
            await self._opening.close()
        async with self._changing:
            for model in self.models:
                await self._unload(model)

    async def _fetch(self, model: Served) -> Plan:
        """The model's fetched plan. A download is shared by all who wait, and may outlast them all."""

        def fetch() -> Plan:
            plan = Plan.of(model.settings)
            if not self.may_download and not plan.present:
                if not local_path(model.settings.target.ref):
                    raise ModelFileError(f"It is not on this machine. Run: localspec pull {model.name}")
                plan = replace(plan, draft=None)
            plan = fetched(plan, self._report)
            model.size = estimate(plan, sys.maxsize).total
            return plan

        if not model.fetching or model.fetching.done():
            model.fetching = asyncio.wrap_future(in_thread(fetch))
            model.fetching.add_done_callback(_retrieve)
        return await asyncio.shield(model.fetching)

    def _report(self, what: str, done: int, total: int | None) -> None:
        if self._closed:
            raise CancelledError("The server is shutting down.")
        self._progress(what, done, total)

    def _report_downloads(self, what: str, done: int, total: int | None) -> None:
        if what not in ("load", "prefill"):
            self._progress(what, done, total)

    async def _make_room(self, wanted: Served) -> None:
        """Unload others until it fits, waiting for those in use. A model that is alone is always tried."""
        try:
            while loaded := [model for model in self.models if model.runner]:
                if wanted.size <= min(self._budget - sum(m.size for m in loaded), spare_bytes()):
                    return
                self._crowded = True
                if unheld := self._unheld():
                    await self._unload(unheld[0])
                else:
                    self._released.clear()
                    await self._released.wait()
        finally:
            self._crowded = False

    def _unheld(self) -> list[Served]:
        """The loaded models that nobody holds, the least recently used first."""
        return sorted((m for m in self.models if m.runner and not m.holders), key=lambda m: m.last_used)

    async def _open(self, model: Served, plan: Plan | None) -> None:
        report = self._report_downloads
        self._opening = AsyncRunner.from_plan(lambda: plan or Plan.of(model.settings), report)
        try:
            model.runner = await self._opening.open()
        finally:
            self._opening = None
        model.loads += 1
        model.last_used = time.monotonic()

    async def _unload(self, model: Served) -> None:
        runner, model.runner = model.runner, None
        try:
            if runner:
                await _to_the_end(runner.close())
        except Exception as error:
            log.warning("While unloading %s: %s", model.name, error)


async def _to_the_end(work: Awaitable[None]) -> None:
    """Let `work` finish even if the caller is cancelled, so that the count of memory stays true."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(_retrieve)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


def _retrieve(future: "asyncio.Future[Any]") -> None:
    """Keeps asyncio from logging a failure whose waiters have all left."""
    if not future.cancelled():
        future.exception()
