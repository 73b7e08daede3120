"""A loaded embedding model, and the checks on the texts that it is given."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NoReturn, TypeVar

import numpy as np

from localspec.decode.loop import Decoder
from localspec.decode.result import Embeddings
from localspec.engine import EmbeddingModel, on_engine_thread
from localspec.errors import CancelledError, PromptError, brief
from localspec.gguf_header import read_header
from localspec.models import gate
from localspec.models.own_settings import metadata_of
from localspec.session.defaults import Defaults
from localspec.session.embedding_text import TextReader
from localspec.session.fitting import estimate
from localspec.session.plan import Plan
from localspec.session.session import Session, describe_model
from localspec.session.shared import SharedSession

log = logging.getLogger("localspec")

T = TypeVar("T")
Texts = str | Sequence[str | Sequence[int]]


class EmbeddingSession(Session):
    """The session of a plan that embeds or reranks. It has no drafters, and refuses to generate."""

    target: EmbeddingModel  # type: ignore[assignment]

    def __init__(self, plan: Plan) -> None:
        self.plan, self.settings, self.methods = plan, plan.settings, ()
        self.speculator = self.draft = None
        self.slots = 1
        self.name = plan.settings.target.ref.name
        if plan.settings.prompt_cache_dir:
            log.warning("%s is an embedding model, so it keeps no prompts on disk.", self.name)
        in_pieces = gate.embeds_in_pieces(read_header(plan.path))
        self.reranks = gate.reranks(read_header(plan.path))
        self.target = EmbeddingModel(
            plan.path, plan.settings.target.knobs, in_pieces, plan.repack, self.reranks
        )
        self.files, self.defaults = self.target.files, Defaults(plan.settings, None)
        try:
            metadata = metadata_of(plan.settings.target.ref, self.target.header)
            self.reader = TextReader(metadata, self.target.vocabulary, self.target.context_length, self.name)
        except BaseException:
            self.close()
            raise
        self._memory = estimate(plan, 0)

    def tokens_of(self, index: int, text: object, truncate: bool) -> list[int]:
        """The checked tokens of the text at `index`. Token ids are taken as they are."""
        target = self.target
        if isinstance(text, str):
            if len(text) > self.reader.most_characters and not truncate:
                raise self._too_long(index, f"{len(text)} characters")
            tokens = self.reader.tokens(text, truncate=truncate)
        elif isinstance(text, list | tuple) and all(_is_id(token, target.n_vocab) for token in text):
            tokens = list(text[: target.context_length] if truncate else text)
        else:
            raise PromptError(
                f"Text {index} must be a string or a list of token ids below {target.n_vocab}, "
                f"not {brief(text)}."
            )
        if not tokens:
            raise PromptError(f"Text {index} is empty.")
        if len(tokens) > target.context_length:
            about = "at least " * (len(tokens) >= 2 * target.context_length)
            raise self._too_long(index, f"{about}{len(tokens)} tokens")
        return tokens

    def _too_long(self, index: int, size: str) -> PromptError:
        return PromptError(
            f"Text {index} has {size}, and {self.name} embeds at most {self.target.context_length} tokens. "
            "Split it, or ask for it to be truncated."
        )

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        kind, use = ("a reranker", "rerank") if self.reranks else ("an embedding model", "embed")
        raise PromptError(f"{self.name} is {kind}, which cannot generate text. Use it to {use}.")

    request = count = fit = decoder = _refuse

    def lasting_decoder(self) -> Decoder:
        """One that stays idle, for the queue that tracks closing and forks."""
        return Decoder(self.target, None)  # type: ignore[arg-type]

    def close(self) -> None:
        self.target.close()

    def describe(self) -> dict[str, Any]:
        absent = dict.fromkeys(
            ("exact", "numerics", "portable", "prompt_cache_dir", "tuned", "draft", "head", "defaults")
        )
        plain = {
            "method": "none",
            "drafters": [],
            "n_parallel": 1,
            "n_draft": 0,
            "adaptive": False,
            "trees": False,
        }
        target = describe_model(self.target, self.name)
        return {
            **plain,
            **absent,
            "dimensions": self.target.width,
            "target": target,
            "memory": self._memory.describe(),
        }


def in_turn(
    shared: SharedSession, stop: threading.Event | None, work: Callable[..., T], *arguments: object
) -> T:
    if stop and stop.is_set():
        raise CancelledError("The request was cancelled.")
    return shared.use(lambda _: work(*arguments))


def embed(
    shared: SharedSession, texts: Texts, truncate: bool, stop: threading.Event | None = None
) -> Embeddings:
    """Check every text, then embed them. Other threads, closing and `stop` come in between two batches."""
    step = partial(in_turn, shared, stop)
    session = shared.use(lambda session: session)
    if not isinstance(session, EmbeddingSession) or session.reranks:
        name = session.settings.target.ref.name
        raise PromptError(f"{name} is not an embedding model. Use one, such as all_minilm_l6_v2.")
    listed = [texts] if isinstance(texts, str) else texts
    if not isinstance(listed, list | tuple) or not listed:
        raise PromptError(f"embed takes a string or a list of one or more texts, not {brief(texts)}.")
    tokens = [step(session.tokens_of, index, text, truncate) for index, text in enumerate(listed)]
    model = session.target
    vectors = [step(on_engine_thread, partial(model.embed, batch)) for batch in model.batches(tokens)]
    return Embeddings(np.concatenate(vectors), sum(map(len, tokens)))


def _is_id(token: object, n_vocab: int) -> bool:
    return isinstance(token, Integral) and not isinstance(token, bool) and 0 <= int(token) < n_vocab
