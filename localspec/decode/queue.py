"""Lets any number of threads share one decoder, first come, first served."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from localspec.decode.loop import Decoder
from localspec.decode.request import Request
from localspec.decode.result import Chunk
from localspec.engine.worker import on_engine_thread
from localspec.errors import CancelledError


@dataclass(eq=False)
class Ticket:
    request: Request
    error: BaseException | None = None


class RequestQueue:
    """Whoever waits for a chunk runs the rounds of the oldest request, even if that is another reader's.

    So nothing runs while nobody reads, and a reader that has paused or gone cannot block the others.
    `interrupt(on)` makes the models' passes end early.
    """

    def __init__(self, decoder: Decoder, interrupt: Callable[[bool], None]) -> None:
        self._decoder, self._interrupt = decoder, interrupt
        self._lock = threading.RLock()  # taken directly: Ctrl-C can split the entry of a Condition
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Ticket] = deque()
        self._running: Ticket | None = None
        self._closed = False

    def next_chunk(self, ticket: Ticket) -> Chunk | None:
        """The request's next chunk, or None after its last. It joins the queue at the first call."""
        request = ticket.request
        while True:
            with self._lock:
                if self._closed and not request.finish_reason:
                    ticket.error = ticket.error or CancelledError("The runner was closed.")
                if ticket.error:
                    raise ticket.error
                if self._running is not ticket and (request.chunks or request.finish_reason):
                    return request.chunks.popleft() if request.chunks else None
                if ticket not in self._waiting:
                    self._waiting.append(ticket)
                if self._running:
                    self._changed.wait()
                    continue
            on_engine_thread(self._advance, lambda: self.cancel(ticket))

    def _advance(self) -> None:
        """One round of the oldest request. On the engine's thread, Ctrl-C cannot split its bookkeeping."""
        with self._lock:
            if self._closed or self._running or not self._waiting:
                return
            ticket = self._running = self._waiting[0]
            self._interrupt(False)
        try:
            self._decoder.advance(ticket.request)
        except Exception as error:
            ticket.error = ticket.error or error
        finally:
            with self._lock:
                self._running = None
                if (ticket.error or ticket.request.finish_reason) and ticket in self._waiting:
                    self._waiting.remove(ticket)
                self._changed.notify_all()

    def cancel(self, ticket: Ticket) -> None:
        """Stop the request's work, even in the middle of a pass."""
        with self._lock:
            ticket.error = ticket.error or CancelledError("The request was cancelled.")
            if ticket in self._waiting:
                self._waiting.remove(ticket)
            if self._running is ticket:
                self._interrupt(True)
            self._changed.notify_all()

    def close(self) -> None:
        """Cancel every request, and return once the models are idle."""
        with self._lock:
            self._closed = True
            self._interrupt(True)
            if self._running:
                self._running.error = CancelledError("The runner was closed.")
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._running is None)
