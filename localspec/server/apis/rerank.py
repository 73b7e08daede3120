"""llama-server's /v1/rerank, which has the shapes of Jina's and Cohere's."""

from localspec.aio import AsyncRunner
from localspec.config.validation import brief
from localspec.server.api_errors import bad
from localspec.server.apis.job import Job
from localspec.server.body import Json
from localspec.server.fields import HARMLESS, section
from localspec.server.objects import Fields
from localspec.server.pool import Served
from localspec.session.reranking import MAX_DOCUMENTS

_FIELDS = ("model", "query", "documents", "top_n", "return_documents", "truncate", *HARMLESS)


def read_rerank(given: Json, model: Served) -> Job:
    body = Fields(section(given, "", _FIELDS))
    query, listed = body.required("query", str), body.required("documents", list)
    texts = [each.get("text") if isinstance(each, dict) else each for each in listed]
    if not 0 < len(texts) <= MAX_DOCUMENTS or not all(isinstance(text, str) for text in texts):
        raise bad("documents", f"must be a list of 1 to {MAX_DOCUMENTS} texts.")
    top = body.given.get("top_n", len(texts))
    if type(top) is not int or top < 1:
        raise bad("top_n", f"must be a whole number of at least 1, not {brief(top)}.")
    truncate, echo = body.get("truncate", bool, False), body.get("return_documents", bool, False)

    async def rerank(runner: AsyncRunner) -> Json:
        scores, tokens = await runner._ranking(query, list(map(str, texts)), truncate)
        results = [
            {"index": at, "relevance_score": scores[at]} | ({"document": {"text": texts[at]}} if echo else {})
            for at in sorted(range(len(texts)), key=lambda at: -scores[at])[:top]
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens)
        return {"model": model.name, "object": "list", "usage": usage, "results": results}

    return rerank
