"""OpenAI's embeddings."""

from base64 import b64encode
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

from localspec.aio import AsyncRunner
from localspec.config.validation import brief
from localspec.server.api_errors import bad
from localspec.server.body import Json
from localspec.server.fields import HARMLESS, section
from localspec.server.objects import Fields
from localspec.server.pool import Served
from localspec.server.token_prompts import token_ids
from localspec.session.embedding import EmbeddingSession
from localspec.session.session import Session

MAX_INPUTS = 2048  # OpenAI's own limit


def read_embeddings(given: Json, model: Served) -> Callable[[AsyncRunner], Awaitable[Json]]:
    body = Fields(
        section(given, "", ("model", "input", "encoding_format", "dimensions", "truncate", *HARMLESS))
    )
    value = body.required("input", (str, list))
    items = [value] if isinstance(value, str) or (value and isinstance(value[0], int)) else value
    if not 0 < len(items) <= MAX_INPUTS:
        raise bad("input", f"must have 1 to {MAX_INPUTS} entries, not {len(items)}.")
    texts = [item if isinstance(item, str) else token_ids(item, "input") for item in items]
    packed = body.has("encoding_format") and body.one_of("encoding_format", ("float", "base64")) == "base64"
    truncate, width = body.get("truncate", bool, False), body.given.get("dimensions")
    if width is not None and (type(width) is not int or width < 1):
        raise bad("dimensions", f"must be a whole number of at least 1, not {brief(width)}.")

    async def embed(runner: AsyncRunner) -> Json:
        await runner.with_session(partial(_require_own_ids, texts))
        result = await runner.embed(texts, truncate=truncate)
        vectors, full = result.vectors, result.vectors.shape[1]
        if width and width > full:
            raise bad("dimensions", f"must be at most {full} for this model, not {brief(width)}.")
        if width and width < full:
            kept = vectors[:, :width]
            vectors = kept / np.linalg.norm(kept, axis=1, keepdims=True).clip(min=1e-12)
        rows = (
            b64encode(row.astype("<f4").tobytes()).decode() if packed else row.tolist() for row in vectors
        )
        data = [{"object": "embedding", "index": at, "embedding": row} for at, row in enumerate(rows)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.prompt_tokens)
        return {"object": "list", "data": data, "model": model.name, "usage": usage}

    return embed


def _require_own_ids(texts: list[str | list[int]], session: Session) -> None:
    """Ids carry no sign of their tokenizer, but for those that this model puts around every text."""
    if not isinstance(session, EmbeddingSession):
        return
    first, last = session.reader.opening, session.reader.closing
    for ids in (text for text in texts if isinstance(text, list)):
        if not (first or last) or ids[: len(first)] != first or ids[len(ids) - len(last) :] != last:
            own = f" Its own have the form {[*first, '...', *last]}." if first or last else ""
            raise bad(
                "input",
                f"has token ids that may not be this model's.{own} Send text: in LangChain's "
                "OpenAIEmbeddings, set check_embedding_ctx_length=False.",
            )
