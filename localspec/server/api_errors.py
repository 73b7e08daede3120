"""Failures in the APIs' shapes. What went wrong on this machine goes to the log, never to the client."""

import logging
from collections.abc import Mapping
from typing import Any

from localspec.config.validation import SettingError
from localspec.errors import ContextFullError, InputError, LocalSpecError, ModelFileError

log = logging.getLogger("localspec")

NO_THREADS = "thread_unsupported_request"
noticed: set[str] = set()
_MOST_NOTICES = 1024
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    """A failure as the client will see it."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def ollama_body(self) -> dict[str, Any]:
        return {"error": str(self)}

    def anthropic_body(self) -> dict[str, Any]:
        kind = (_TYPES | _ANTHROPIC_TYPES).get(self.status, "invalid_request_error")
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": str(self), **details}}


class _ContextFull(ApiError):
    """A prompt that does not fit. Agents know it by each API's wording, and then shorten their history."""

    def __init__(self, error: ContextFullError, param: str | None) -> None:
        fix = "Shorten it, or start the server with a larger --context-length."
        tokens = error.tokens or f"more than {error.limit}"
        message = (
            f"This model's maximum context length is {error.limit} tokens. However, your "
            f"{'messages' if param == 'messages' else 'prompt'} resulted in {tokens} tokens. {fix}"
        )
        super().__init__(400, message, param=param, code="context_length_exceeded")
        self._anthropic = f"prompt is too long: {tokens} tokens > {error.limit - 1} maximum. {fix}"

    def anthropic_body(self) -> dict[str, Any]:
        return ApiError(self.status, self._anthropic, code=self.code).anthropic_body()


def notice(message: str) -> None:
    """Log what an agent may cause with every request, once. Clients choose some of the words."""
    if message not in noticed and len(noticed) < _MOST_NOTICES:
        noticed.add(message)
        log.warning("%s", message)


def bad(param: str, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, f"{param} {problem}", param=param, code=code)


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")


def explain(error: Exception, names: Mapping[str, str]) -> ApiError:
    """Any error as an `ApiError`. `names` gives the client's word for each option, and for "prompt"."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, SettingError):
        return bad(names.get(error.key, error.key), error.problem)
    if isinstance(error, ContextFullError):
        return _ContextFull(error, names.get("prompt"))
    if isinstance(error, InputError) and not isinstance(error, ModelFileError):  # that one is the server's
        return ApiError(400, str(error))
    return internal("The request failed", error)


def internal(what: str, error: Exception, code: str = "internal_error") -> ApiError:
    log.error("%s. %s", what, error if isinstance(error, LocalSpecError) else repr(error))
    return ApiError(
        500, f"{what}. The server's log says why.", code=code, headers={"x-should-retry": "false"}
    )
