"""The routes."""

import time
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from localspec.config.validation import brief
from localspec.server import cards
from localspec.server.api_errors import ApiError, explain
from localspec.server.apis import (
    anthropic,
    completions,
    embeddings,
    infill,
    ollama,
    rerank,
    responses,
    tokens,
)
from localspec.server.apis.responses_store import ResponseStore
from localspec.server.body import parse, read_body, refuse, respond
from localspec.server.exchange import Endpoint, Service
from localspec.server.guard import Guard
from localspec.server.metrics import CONTENT_TYPE

_FRONT_PAGE = """localspec is running. It speaks these APIs:
  OpenAI        /v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings, /v1/models
  Anthropic     /v1/messages
  Ollama        /api/chat, /api/generate, /api/embed, /api/tags
  llama-server  /v1/rerank, /infill, /tokenize, /props
"""


def build_app(service: Service) -> ASGIApp:
    started, store, pool = int(time.time()), ResponseStore(), service.pool

    # Starlette runs those that are not async on a thread.
    def models(_: Request) -> Response:
        listed = [cards.openai_card(model, started) for model in pool.models]
        return respond({"object": "list", "data": listed, "has_more": False})

    def model(request: Request) -> Response:
        return respond(cards.openai_card(pool.find(request.path_params["name"]), started))

    def props(request: Request) -> Response:
        return respond(cards.props(pool.find(request.query_params.get("model"))))

    def tags(_: Request) -> Response:
        return respond({"models": list(map(cards.ollama_card, pool.models))})

    def running(_: Request) -> Response:
        return respond(
            {"models": [cards.ollama_running(model, pool) for model in pool.models if model.runner]}
        )

    async def pull(request: Request) -> Response:
        return respond(ollama.pull(parse(await read_body(request, service.settings.max_body_bytes)), pool))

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
        **{path: Endpoint(service, rerank.read_rerank) for path in ("/v1/rerank", "/rerank")},
        "/api/chat": Endpoint(service, ollama.read_chat),
        "/api/generate": Endpoint(service, ollama.read_generate),
        "/api/embed": Endpoint(service, ollama.read_embed),
        "/api/embeddings": Endpoint(service, ollama.read_embedding),
        "/api/show": Endpoint(service, ollama.read_show, older_name=True),
        "/infill": Endpoint(service, infill.read_infill),
        "/tokenize": Endpoint(service, tokens.read_tokenize),
        "/detokenize": Endpoint(service, tokens.read_detokenize),
    }
    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()),
        Route("/v1/responses/{id}", stored, methods=["GET", "DELETE"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/api/tags", tags),
        Route("/api/ps", running),
        Route("/api/version", lambda _: respond({"version": ollama.VERSION})),
        Route("/api/pull", pull, methods=["POST"]),
        Route("/props", props),
        Route("/", lambda _: PlainTextResponse(_FRONT_PAGE)),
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
