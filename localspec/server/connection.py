"""Connections: taking them, and dropping those of idle and slow clients.

uvicorn has no time limit for reading a request or writing a response, and tells an app nothing of either.
So this extends its protocol class, which tests/server/test_server_connections.py holds to its behaviour.
"""

import asyncio
import errno
import socket
import time
from collections.abc import Callable, Collection
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from localspec.server.api_errors import log

CLIENT_SECONDS = 30.0  # to send a request, or to take more of a response
KEEP_ALIVE_SECONDS = 75  # between requests: longer than clients keep a connection, so they close it
BYTES_PER_SECOND = 1000  # a request that comes at least this fast is never late
_CROWDED_SECONDS = 1.0  # in place of both, while descriptors are short
_QUIET_SECONDS = 60  # a shortage after this long without one is logged again
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Connection(H11Protocol):
    """uvicorn's HTTP connection, which also knows how long its client has kept it waiting."""

    _since = 0.0
    _between_requests = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._since = time.monotonic()
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        earned = now if self._between_requests else self._since + len(data) / BYTES_PER_SECOND
        self._since, self._between_requests = min(now, earned), False
        super().data_received(data)

    def resume_writing(self) -> None:
        self._since = time.monotonic()
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._since, self._between_requests = time.monotonic(), True
        super().on_response_complete()

    def drop_if_late(self, crowded: bool = False) -> None:
        cycle, now = self.cycle, time.monotonic()
        answering = cycle and not cycle.response_complete and not cycle.more_body
        limit = KEEP_ALIVE_SECONDS if self._between_requests else CLIENT_SECONDS
        if answering and not self.flow.write_paused:
            self._since = now
        elif now - self._since > (_CROWDED_SECONDS if crowded and not answering else limit):
            self.transport.abort()


async def accept(listener: socket.socket, make: Callable[[], Connection], held: Collection[Any]) -> None:
    """Take connections until cancelled. asyncio's own loop logs a traceback for each that it cannot take."""
    loop, last_short = asyncio.get_running_loop(), -float("inf")
    listener.setblocking(False)
    while True:
        try:
            client, _ = await loop.sock_accept(listener)
            await loop.connect_accepted_socket(make, client)
        except OSError as error:
            if error.errno in _SHORTAGES:  # any other is the fault of one connection
                if time.monotonic() - last_short > _QUIET_SECONDS:
                    log.warning("%s: idle connections are dropped. Raise `ulimit -n`.", error.strerror)
                last_short = time.monotonic()
                for connection in list(held):
                    connection.drop_if_late(crowded=True)
            await asyncio.sleep(0.05)


async def drop_late(held: Collection[Any]) -> None:
    """Drop the connections of late clients, until cancelled."""
    while True:
        await asyncio.sleep(min(1.0, CLIENT_SECONDS / 4))
        for connection in list(held):
            connection.drop_if_late()
