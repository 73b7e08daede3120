"""The routes."""

import time
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from localspec.config.validation import brief
from localspec.server.api_errors import ApiError, explain
from localspec.server.apis import anthropic, completions, embeddings, infill, responses, tokens
from localspec.server.apis.responses_store import ResponseStore
from localspec.server.body import Json, refuse, respond
from localspec.server.exchange import Endpoint, Service
from localspec.server.guard import Guard
from localspec.server.metrics import CONTENT_TYPE
from localspec.server.pool import Served


def build_app(service: Service) -> ASGIApp:
    started, store = int(time.time()), ResponseStore()

    def card(model: Served) -> Json:
        fixed = {"object": "model", "created": started, "owned_by": "localspec"}
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started))
        anthropic = {"type": "model", "display_name": model.name, "created_at": date}
        return {"id": model.name, **fixed, **anthropic, "loaded": model.runner is not None}

    async def models(_: Request) -> Response:
        return respond({"object": "list", "data": list(map(card, service.pool.models)), "has_more": False})

    async def model(request: Request) -> Response:
        return respond(card(service.pool.find(request.path_params["name"])))

    async def stored(request: Request) -> Response:
        identity = request.path_params["id"]
        if request.method != "DELETE":
            return Response(store.response(identity), media_type="application/json")
        store.delete(identity)
        return respond({"id": identity, "object": "response", "deleted": True})

    async def health(_: Request) -> Response:
        return respond({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(service.metrics.render(), headers={"Content-Type": CONTENT_TYPE})

    endpoints = {
        "/v1/chat/completions": Endpoint(service, completions.read_chat),
        "/v1/completions": Endpoint(service, completions.read_text),
        "/v1/responses": Endpoint(service, partial(responses.read_response, store), hosted_names=True),
        "/v1/messages": Endpoint(service, anthropic.read_message, hosted_names=True),
        "/v1/messages/count_tokens": Endpoint(service, anthropic.read_count, hosted_names=True),
        "/v1/embeddings": Endpoint(service, embeddings.read_embeddings),
        "/infill": Endpoint(service, infill.read_infill),
        "/tokenize": Endpoint(service, tokens.read_tokenize),
        "/detokenize": Endpoint(service, tokens.read_detokenize),
    }
    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()),
        Route("/v1/responses/{id}", stored, methods=["GET", "DELETE"]),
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
            paths = (route.path for route in request.app.routes if "{" not in route.path)
            message += f" The routes are {', '.join(paths)}."
        error = ApiError(error.status_code, message, headers=error.headers)
    return refuse(explain(error, {}), request.scope["path"])
