"""The socket, and the server's life from the first load to a clean exit."""

import asyncio
import errno
import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from types import FrameType

import uvicorn

from localspec.errors import ConfigError, LocalSpecError
from localspec.models.long_jobs import Progress, silent
from localspec.server import connection
from localspec.server.access import logged
from localspec.server.api_errors import log
from localspec.server.catalog import Catalog, ServerSettings
from localspec.server.exchange import Service
from localspec.server.guard import is_loopback
from localspec.server.metrics import Metrics
from localspec.server.pool import Pool
from localspec.server.routes import build_app

GRACE_SECONDS = 2  # for open requests to finish after SIGTERM
_LAST_SECONDS = 2  # then, for their clients to take the error


class Server(uvicorn.Server):
    """The HTTP server. It holds its port once made; `run` serves until a signal or `should_exit`.

    `on_request` gets a line for each request. With `stored`, nothing is downloaded once it is ready.
    """

    def __init__(
        self,
        catalog: Catalog,
        settings: ServerSettings,
        progress: Progress = silent,
        on_ready: Callable[[], None] = lambda: None,
        on_request: Callable[[str], None] = lambda _: None,
        stored: bool = False,
    ) -> None:
        pool = Pool(catalog, settings, progress)
        self.service = Service(settings, pool, Metrics(pool.models))
        self.interrupted = False
        self._on_ready, self._stored = on_ready, stored
        self._accepting: asyncio.Task[None] | None = None
        config = uvicorn.Config(
            logged(build_app(self.service), on_request),
            http=connection.Connection,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            workers=1,
            timeout_keep_alive=connection.KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._socket = _bind(settings.host, settings.port)
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        if not is_loopback(address) and not settings.api_key:
            log.warning("Anyone who can reach %s can use this server. Consider --api-key.", self.url)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watches = self.service.pool.watch(), connection.drop_late(self.server_state.connections)
        watchers = [asyncio.create_task(watch) for watch in watches]
        try:
            await super().serve([])
        finally:
            for watcher in watchers:
                watcher.cancel()
            await self._stop_listening()
            await self.service.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start serving. A lone model loads first, while clients wait, so that a bad one ends the command."""
        pool = self.service.pool
        if len(pool.models) == 1 or self._stored:
            loading = asyncio.create_task(pool.load(pool.models[0]))
            while not loading.done() and not self.should_exit:
                await asyncio.wait([loading], timeout=0.1)
            if loading.cancel():
                return
            try:
                loading.result()
            except LocalSpecError as error:
                if len(pool.models) == 1:
                    raise
                log.warning("The default model, %s, is not loaded. %s", pool.models[0].name, error)
        pool.may_download = not self._stored
        await super().startup(sockets)
        state = self.server_state
        make = partial(connection.Connection, self.config, state, {})
        self._accepting = asyncio.create_task(connection.accept(self._socket, make, state.connections))
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._stop_listening()
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=0 if self.interrupted else GRACE_SECONDS)
        await self.service.stop()
        await asyncio.wait([closing], timeout=_LAST_SECONDS)
        for stalled in list(self.server_state.connections):
            stalled.transport.abort()
        await closing

    async def _stop_listening(self) -> None:
        if self._accepting:
            self._accepting.cancel()
            await asyncio.wait([self._accepting])
        self._socket.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to stop. uvicorn's own handler raises the signal again, so a clean exit looks like a kill."""
        self.interrupted |= sig == signal.SIGINT
        if self.should_exit:  # the next one kills
            signal.signal(sig, signal.SIG_DFL)
        self.should_exit = True


def _bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            raise ConfigError(f"Port {port} of {host} is in use. Choose another with --port.") from None
        reason = os.strerror(number) if number > 0 else "Unknown address"
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {reason}. Check --host and --port."
        ) from None
    # asyncio turns off Nagle's delay only on sockets that name their protocol.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())
