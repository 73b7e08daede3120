"""Who is answered. Any web page can send requests to loopback, so Host and Origin are checked."""

import hmac
import ipaddress
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from localspec.config.validation import brief
from localspec.server.api_errors import ApiError
from localspec.server.body import refuse
from localspec.server.catalog import ServerSettings, host_name


class Guard:
    """The middleware that checks Host and Origin, then CORS, then the key.

    In that order, because a preflight carries no key and a page may read a 401.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._settings = app, settings
        self._hosts = {"localhost", host_name(settings.host), *settings.allow_host}
        self._cors = CORSMiddleware(
            self._with_key,
            allow_origins=settings.allow_origin,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        app: ASGIApp = self._cors
        if not self._is_our_host(host_name(host), scope):
            message = f"The Host {brief(host)} is not allowed. Start the server with --allow-host."
            app = refuse(ApiError(403, message, code="host_not_allowed"), scope["path"])
        elif origin is not None and not self._is_allowed_origin(origin.lower(), host.lower()):
            message = f"The Origin {brief(origin)} is not allowed. Start the server with --allow-origin."
            app = refuse(ApiError(403, message, code="origin_not_allowed"), scope["path"])
        await app(scope, receive, send)

    def _is_our_host(self, name: str, scope: Scope) -> bool:
        own_address = (scope.get("server") or (None,))[0]
        return bool(self._hosts & {name, "*"}) or is_loopback(name) or name.strip("[]") == own_address

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        # Under --allow-host '*', a page that has pointed its own name at us would pass for our own origin.
        own = origin == f"http://{host}" and is_loopback(host_name(host))
        return own or not {origin, "*"}.isdisjoint(self._settings.allow_origin)

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, key = self._app, self._settings.api_key
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        needed = key if scope["path"] != "/health" else None
        if needed and not any(hmac.compare_digest(one.strip().encode(), needed.encode()) for one in offered):
            message = (
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key`."
            )
            error = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            app = refuse(error, scope["path"])
        await app(scope, receive, send)


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    return name == "localhost"
