"""Drafts with a small model that shares the target's tokenizer."""

import logging
from collections.abc import Sequence

from localspec.drafters.base import CostlyDrafter, Guess
from localspec.drafters.draft_reader import DraftReader
from localspec.drafters.trimmed import DraftVocabulary
from localspec.engine.protocol import Logits, Model
from localspec.errors import EngineError
from localspec.sampling.sampler import Sampler

log = logging.getLogger("localspec")


class DraftModel(CostlyDrafter):
    """Guesses the token that the request's sampler would pick from the draft model's logits."""

    name = "draft_model"
    can_skip = True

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
        self._reader = DraftReader(model, reuse)
        self._vocabulary = vocabulary
        self._offered = 0  # the request's tokens that the vocabulary has been given
        self._failed = False

    def begin(self, prompt: Sequence[int]) -> None:
        self._failed, self._offered = False, 0
        self._reader.begin(list(prompt))

    def unread(self, tokens: list[int], pending: list[int]) -> int | None:
        if self._failed or self._reader.length(tokens, pending) > self._model.context_length:
            return None
        return self._reader.unread(tokens, pending)

    def skip(self, tokens: list[int], keep: int) -> None:
        self._reader.skip(tokens, keep)

    def read(self, tokens: list[int]) -> None:
        self._advance(tokens, [], None)

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        return self._advance(tokens, pending, sampler)

    def observe(self, contexts: Sequence[tuple[int, ...]], logits: Logits) -> None:
        if self._vocabulary:
            self._vocabulary.observe(logits)

    def _advance(self, tokens: list[int], pending: list[int], sampler: Sampler | None) -> Guess | None:
        if self.unread(tokens, pending) is None:
            return None
        try:
            if sampler is None:
                self._reader.score(tokens, pending, 0)
                return None
            if self._vocabulary and (
                guess := self._trimmed_guess(self._vocabulary, tokens, pending, sampler)
            ):
                return guess
            return Guess(
                *sampler.guess(self._reader.score(tokens, pending, 1)[0, : self._target_vocab], pending)
            )
        except EngineError as error:
            log.warning("The draft model failed, so this reply goes on without it. %s", error)
            self._failed = True
            return None

    def _trimmed_guess(
        self, vocabulary: DraftVocabulary, tokens: list[int], pending: list[int], sampler: Sampler
    ) -> Guess | None:
        """None leaves the vocabulary set for a pass with the whole matrix."""
        vocabulary.add(tokens[self._offered :])
        self._offered = len(tokens)
        if not vocabulary.start_step():
            return None
        logits = self._reader.score(tokens, pending, 1)[0]
        vocabulary.close_gaps(logits)
        guess = Guess(*sampler.guess(logits[: self._target_vocab], pending))
        if guess.token in vocabulary:
            return vocabulary.discount(guess)
        vocabulary.start_step(whole=True)  # the grammar allows none of the kept tokens
        return None
