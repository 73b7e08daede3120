"""The routes."""

import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from localspec.config.validation import brief
from localspec.server.body import refuse, respond
from localspec.server.errors import ApiError, explain
from localspec.server.exchange import Endpoint, Service
from localspec.server.guard import Guard
from localspec.server.metrics import CONTENT_TYPE
from localspec.server.pool import Served
from localspec.server.shapes import Json


def build_app(service: Service) -> ASGIApp:
    started = int(time.time())

    def card(model: Served) -> Json:
        fixed = {"object": "model", "created": started, "owned_by": "localspec"}
        return {"id": model.name, **fixed, "loaded": model.runner is not None}

    async def models(_: Request) -> Response:
        return respond({"object": "list", "data": list(map(card, service.pool.models))})

    async def model(request: Request) -> Response:
        return respond(card(service.pool.find(request.path_params["name"])))

    async def health(_: Request) -> Response:
        return respond({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(service.metrics.render(), headers={"Content-Type": CONTENT_TYPE})

    routes = [
        Route("/v1/chat/completions", Endpoint(service, chat=True), methods=["POST"]),
        Route("/v1/completions", Endpoint(service, chat=False), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    handlers = dict.fromkeys((HTTPException, ApiError, Exception), _failed)
    return Guard(Starlette(routes=routes, exception_handlers=handlers), service.settings)


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {brief(request.scope['path'])}."
        if error.status_code == 404:
            message += (
                " The routes are /v1/chat/completions, /v1/completions, /v1/models, /health and /metrics."
            )
        error = ApiError(error.status_code, message, headers=error.headers)
    return refuse(explain(error, {}))
