"""llama-server's /tokenize and /detokenize."""

from localspec.aio import AsyncRunner
from localspec.server.api_errors import bad
from localspec.server.apis.job import Job
from localspec.server.body import Encoded, Json, encode
from localspec.server.fields import section
from localspec.server.objects import Fields
from localspec.server.pool import Served
from localspec.server.token_prompts import from_ids, spelled, split, token_ids
from localspec.session.session import Session

MAX_BYTES = 1 << 20  # llama.cpp takes over a hundred times a text's size to split it


def read_tokenize(given: Json, _: Served) -> Job:
    body = Fields(section(given, "", ("model", "content", "add_special", "parse_special", "with_pieces")))
    text = body.required("content", str)
    add_bos, control = body.get("add_special", bool, False), body.get("parse_special", bool, True)
    with_pieces = body.get("with_pieces", bool, False)

    if (size := len(text.encode())) > MAX_BYTES:
        raise bad("content", f"has {size} bytes, and the limit is {MAX_BYTES}. Send it in parts.")

    def tokenize(session: Session) -> Json:
        vocabulary = session.target.vocabulary
        tokens = vocabulary.encode([(text, control)]) if add_bos else split(vocabulary, text, control)
        if not with_pieces:
            return {"tokens": tokens}
        distinct = list(set(tokens))
        entries = {
            token: encode({"id": token, "piece": _readable(piece)})
            for token, piece in zip(distinct, spelled(vocabulary, distinct), strict=True)
        }
        return {"tokens": Encoded(f"[{','.join(map(entries.__getitem__, tokens))}]")}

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
