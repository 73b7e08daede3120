"""llama-server's /tokenize and /detokenize."""

from localspec.aio import AsyncRunner
from localspec.server.apis.base import Job
from localspec.server.body import Json
from localspec.server.fields import section
from localspec.server.objects import Fields
from localspec.server.pool import Served
from localspec.server.prompts import from_ids, spelled, split, token_ids
from localspec.session.session import Session
from localspec.text.messages import check_text


def read_tokenize(given: Json, _: Served) -> Job:
    body = Fields(section(given, "", ("model", "content", "add_special", "parse_special", "with_pieces")))
    text = check_text(body.required("content", str), "content")
    add_bos, control = body.get("add_special", bool, False), body.get("parse_special", bool, True)
    with_pieces = body.get("with_pieces", bool, False)

    def tokenize(session: Session) -> Json:
        vocabulary = session.target.vocabulary
        tokens = vocabulary.encode([(text, control)]) if add_bos else split(vocabulary, text, control)
        if not with_pieces:
            return {"tokens": tokens}
        pieces = map(_readable, spelled(vocabulary, tokens))
        return {
            "tokens": [{"id": token, "piece": piece} for token, piece in zip(tokens, pieces, strict=True)]
        }

    return lambda runner: runner.with_session(tokenize)


def read_detokenize(given: Json, _: Served) -> Job:
    tokens = token_ids(section(given, "", ("model", "tokens")).get("tokens"), "tokens")

    async def detokenize(runner: AsyncRunner) -> Json:
        return {"content": await runner.with_session(lambda session: from_ids(tokens, "tokens", session))}

    return detokenize


def _readable(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
