"""The request queue, through which any number of threads share one decoder: first come, first served."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from localspec.decode.loop import Decoder
from localspec.decode.request import Request
from localspec.decode.result import Chunk
from localspec.engine import WAKE_SECONDS, Watch, end_if_exiting, is_engine_thread, on_engine_thread
from localspec.errors import CancelledError, LocalSpecError


@dataclass(eq=False)
class Ticket:
    """A request's place in the queue, and what its reader has yet to take."""

    request: Request
    chunks: deque[Chunk] = field(default_factory=deque)  # of finished rounds, not yet read
    progress: deque[int] = field(default_factory=deque)  # tokens of the prompt read, not yet reported
    finished: bool = False
    error: BaseException | None = None


class RequestQueue:
    """A queue with no thread of its own: whoever waits for a chunk runs the rounds of the oldest requests.

    So nothing runs while nobody reads, and a reader that has paused or gone cannot block the others.
    `interrupt(on)` makes the models' passes end early.
    """

    def __init__(self, decoder: Decoder, interrupt: Callable[[bool], None], files: Watch) -> None:
        self._decoder, self._interrupt, self._files = decoder, interrupt, files
        self._lock = threading.RLock()  # taken directly: Ctrl-C can split the entry of a Condition
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Ticket] = deque()
        self._running: list[Ticket] = []
        self._closed = False
        self.torn = False  # by a fork in the middle of its work

    def next_chunk(self, ticket: Ticket, progress: Callable[[int, int], None] | None = None) -> Chunk | None:
        """The request's next chunk, or None after its last. It joins the queue at the first call.

        `progress(done, total)` follows its prompt. It runs on the caller's thread with nothing held, so it
        may block, raise or use the runner.
        """
        while True:
            self.require_usable()
            with self._lock:
                if self._closed and not ticket.finished:
                    ticket.error = ticket.error or CancelledError("The runner was closed.")
                if ticket.error:
                    end_if_exiting()
                    raise ticket.error
                done = ticket.progress.popleft() if ticket.progress else None
                if done is None:
                    if ticket.chunks or ticket.finished:
                        return ticket.chunks.popleft() if ticket.chunks else None
                    if ticket not in self._waiting:
                        self._waiting.append(ticket)
                    if self._running:
                        self._changed.wait(WAKE_SECONDS)
                        continue
            if done is None:
                on_engine_thread(lambda: self._advance(ticket), lambda: self.cancel(ticket))
            elif progress:
                progress(done, ticket.request.stats.prompt_tokens)

    def _advance(self, reader: Ticket) -> None:
        """One round of the oldest requests. On the engine's thread, Ctrl-C cannot split its bookkeeping."""
        with self._lock:
            if self._closed or self._running or reader.chunks or reader not in self._waiting:
                return
            running = self._running = list(islice(self._waiting, self._decoder.slots))
            self._interrupt(False)
        failures: Mapping[Request, Exception] = {}
        try:
            with self._files.reading():  # drafters read weights outside the target's passes too
                failures = self._decoder.advance(*(ticket.request for ticket in running))
        except Exception as error:
            failures = {ticket.request: error for ticket in running}
        finally:
            with self._lock:
                self._running = []
                for ticket in running:
                    self._hand_over(ticket, failures.get(ticket.request))
                self._changed.notify_all()

    def _hand_over(self, ticket: Ticket, error: Exception | None) -> None:
        request = ticket.request
        ticket.chunks += request.chunks
        ticket.progress += request.progress
        request.chunks.clear()
        request.progress.clear()
        ticket.error, ticket.finished = ticket.error or error, bool(request.finish_reason)
        if (ticket.error or ticket.finished) and ticket in self._waiting:
            self._waiting.remove(ticket)

    def cancel(self, ticket: Ticket) -> None:
        """Stop the request's work: even in the middle of a pass, unless another request shares that."""
        if self.torn:
            return
        with self._lock:
            ticket.error = ticket.error or CancelledError("The request was cancelled.")
            if ticket in self._waiting:
                self._waiting.remove(ticket)
            if self._running and all(other.error for other in self._running):
                self._interrupt(True)
            self._changed.notify_all()

    def close(self) -> None:
        """Cancel every request, and end the round that is under way. No other starts."""
        with self._lock:
            if self._running:
                self._interrupt(True)
            self._closed = True
            for ticket in self._running:
                ticket.error = CancelledError("The runner was closed.")
            self._changed.notify_all()

    @property
    def held_here(self) -> bool:
        """Whether the caller has interrupted the queue's own work, as a signal handler or a finaliser can."""
        return is_engine_thread() or self._lock._is_owned()  # type: ignore[attr-defined]

    def after_fork(self, *, in_use: bool) -> None:
        """In the child, whose other threads are gone: what they had begun will never be finished."""
        if locked := self._lock.acquire(blocking=False):
            self._lock.release()
        self.torn |= in_use or not locked or bool(self._running or self._waiting)

    def require_usable(self) -> None:
        if self.torn:
            raise LocalSpecError(
                "This runner was in use when the process forked, so it works only in the parent. "
                "Make a new one here."
            )
