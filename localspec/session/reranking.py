"""Scores documents for a query with a cross-encoder, which reads each pair as one text."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from localspec.engine import on_engine_thread
from localspec.errors import PromptError, brief
from localspec.session.embedding import EmbeddingSession, in_turn
from localspec.session.shared import SharedSession

MAX_DOCUMENTS = 2048


class Ranking(NamedTuple):
    scores: list[float]
    prompt_tokens: int


def rerank(
    shared: SharedSession,
    query: str,
    documents: Sequence[str],
    truncate: bool,
    stop: threading.Event | None = None,
) -> Ranking:
    """Every pair is checked before any is scored."""
    step, session = partial(in_turn, shared, stop), shared.use(lambda session: session)
    if not (isinstance(session, EmbeddingSession) and session.reranks):
        name = session.settings.target.ref.name
        raise PromptError(f"{name} is not a reranker. Use one, such as ms_marco_minilm_l6_v2.")
    if not isinstance(query, str) or not query.strip():
        raise PromptError(f"The query must be a text that is not empty, not {brief(query)}.")
    if not isinstance(documents, list | tuple) or not all(isinstance(each, str) for each in documents):
        raise PromptError(f"The documents must be a list of texts, not {brief(documents)}.")
    if len(documents) > MAX_DOCUMENTS:
        raise PromptError(
            f"There are {len(documents)} documents, and the limit is {MAX_DOCUMENTS}. Send them in parts."
        )
    first = step(_first_part, session, query, truncate)
    pairs = [
        first + step(_second_part, session, first, at, text, truncate) for at, text in enumerate(documents)
    ]
    model = session.target
    scored = (
        step(on_engine_thread, partial(model.rank, batch, len(first)))
        for batch in model.batches(pairs)
        if batch
    )
    return Ranking([score for scores in scored for score in scores], sum(map(len, pairs)))


def _first_part(session: EmbeddingSession, query: str, truncate: bool) -> list[int]:
    reader, context = session.reader, session.target.context_length
    # RoBERTa and its like repeat their closing token between the two texts.
    twice = reader.closing == [session.target.vocabulary.control_ids.get("</s>")]
    tokens = (
        reader.opening
        + reader.bare(query)[: context // 2 if truncate else None]
        + reader.closing * (1 + twice)
    )
    if len(tokens) + len(reader.closing) >= context or (len(query) > reader.most_characters and not truncate):
        raise PromptError(
            f"The query is too long: {session.name} reads {context} tokens with a document. Shorten it."
        )
    return tokens


def _second_part(
    session: EmbeddingSession, first: list[int], index: int, text: str, truncate: bool
) -> list[int]:
    reader = session.reader
    room, tokens = session.target.context_length - len(first) - len(reader.closing), reader.bare(text)
    if not truncate and (len(tokens) > room or len(text) > reader.most_characters):
        raise PromptError(
            f"Document {index} is too long: beside this query, {session.name} reads {room} tokens. "
            "Split it, or ask for it to be truncated."
        )
    return tokens[:room] + reader.closing
