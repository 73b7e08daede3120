"""Failures in OpenAI's shape. What went wrong on this machine goes to the log, never to the client."""

import logging
from collections.abc import Mapping
from typing import Any

from localspec.config.validation import SettingError
from localspec.errors import InputError, LocalSpecError

log = logging.getLogger("localspec")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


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
    if isinstance(error, InputError):
        if "context_length" in str(error):
            return ApiError(400, str(error), param=names.get("prompt"), code="context_length_exceeded")
        return ApiError(400, str(error))
    return internal("The request failed", error)


def internal(what: str, error: Exception, code: str = "internal_error") -> ApiError:
    log.error("%s. %s", what, error if isinstance(error, LocalSpecError) else repr(error))
    return ApiError(
        500, f"{what}. The server's log says why.", code=code, headers={"x-should-retry": "false"}
    )
