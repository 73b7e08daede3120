"""The log of requests: a line for each, without its text."""

import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

FACTS = "localspec.facts"  # a scope's list of words for its line
STATUS = "localspec.status"  # in place of the status that was sent: a stream may fail after its 200
_LONGEST_PATH = 80


def logged(app: ASGIApp, write: Callable[[str], None]) -> ASGIApp:
    async def with_line(scope: Scope, receive: Receive, send: Send) -> None:
        started, facts = time.monotonic(), scope.setdefault(FACTS, [])

        async def note_status(message: Message) -> None:
            if "status" in message:
                scope.setdefault(STATUS, message["status"])
            await send(message)

        try:
            await app(scope, receive, note_status)
        finally:
            path = scope["raw_path"][:_LONGEST_PATH].decode("ascii", "replace")  # still percent-encoded
            words = [time.strftime("%H:%M:%S"), scope["method"][:16], path, scope.get(STATUS, 500), *facts]
            write(" ".join(map(str, words)) + f" {time.monotonic() - started:.2f}s")

    return with_line
