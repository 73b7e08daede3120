"""Drafts with a small model that shares the target's tokenizer."""

import logging
from collections.abc import Sequence

from localspec.drafters.base import CostlyDrafter, Guess
from localspec.drafters.vocabulary import DraftVocabulary
from localspec.engine.protocol import Logits, Model, common_prefix
from localspec.errors import EngineError
from localspec.sampling.sampler import Sampler

log = logging.getLogger("localspec")


class DraftModel(CostlyDrafter):
    """Its cache trails the request and catches up in one pass, so rounds that skip it cost it nothing."""

    name = "draft_model"

    def __init__(
        self,
        model: Model,
        target_vocab: int,
        step_seconds: float,
        reuse: bool = True,
        vocabulary: DraftVocabulary | None = None,
    ) -> None:
        self.step_seconds = step_seconds
        self._model = model
        self._target_vocab = target_vocab
        self._reuse = reuse
        self._vocabulary = vocabulary
        self._settled = 0  # cached tokens that are known to be the request's own
        self._offered = 0  # the request's tokens that the vocabulary has been given
        self._failed = False

    def begin(self, prompt: Sequence[int]) -> None:
        self._failed, self._offered = False, 0
        self._settled = common_prefix(self._model.tokens, self._known(prompt[:-1])) if self._reuse else 0
        self._model.rollback(self._settled)

    def unread(self, tokens: list[int], pending: list[int]) -> int | None:
        length = len(tokens) + len(pending)
        if self._failed or length > self._model.context_length:
            return None
        return length - self._reusable(tokens, pending)

    def read(self, tokens: list[int]) -> None:
        self._advance(tokens, [], None)

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        return self._advance(tokens, pending, sampler)

    def observe(self, contexts: Sequence[tuple[int, int]], logits: Logits) -> None:
        if self._vocabulary:
            self._vocabulary.observe(logits)

    def _advance(self, tokens: list[int], pending: list[int], sampler: Sampler | None) -> Guess | None:
        if self.unread(tokens, pending) is None:
            return None
        try:
            if sampler is None:
                self._score(tokens, pending, 0)
                return None
            if self._vocabulary and (
                guess := self._trimmed_guess(self._vocabulary, tokens, pending, sampler)
            ):
                return guess
            return Guess(*sampler.guess(self._score(tokens, pending, 1)[0, : self._target_vocab], pending))
        except EngineError as error:
            log.warning("The draft model failed, so this reply goes on without it. %s", error)
            self._failed = True
            return None

    def _trimmed_guess(
        self, vocabulary: DraftVocabulary, tokens: list[int], pending: list[int], sampler: Sampler
    ) -> Guess | None:
        """None leaves the vocabulary set for a pass with the whole head."""
        vocabulary.add(tokens[self._offered :])
        self._offered = len(tokens)
        if not vocabulary.start_step():
            return None
        logits = self._score(tokens, pending, 1)[0]
        vocabulary.close_gaps(logits)
        guess = Guess(*sampler.guess(logits[: self._target_vocab], pending))
        if guess.token in vocabulary:
            return vocabulary.discount(guess)
        vocabulary.start_step(whole=True)  # the grammar allows none of the kept tokens
        return None

    def _score(self, tokens: list[int], pending: list[int], rows: int) -> Logits:
        self._model.rollback(self._reusable(tokens, pending))
        cached = len(self._model.tokens)
        fresh = tokens[cached:] + pending[max(0, cached - len(tokens)) :]
        logits = self._model.score(self._known(fresh), rows)
        self._settled = len(tokens) - 1
        return logits

    def _reusable(self, tokens: list[int], pending: list[int]) -> int:
        """The cached tokens to keep. The last token is always read again, because its logits are needed."""
        wanted = self._known(tokens[self._settled :] + pending)[:-1]
        return self._settled + common_prefix(self._model.tokens[self._settled :], wanted)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """The target's vocabulary may be padded past ours; such a token is read as token 0."""
        size = self._model.n_vocab
        return [token if token < size else 0 for token in tokens]
