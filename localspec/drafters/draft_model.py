"""Drafts with a small model that shares the target's tokenizer."""

import logging
from collections.abc import Sequence
from typing import cast

from localspec.drafters.base import CostlyDrafter, Guess, Question
from localspec.drafters.draft_reader import DraftReader
from localspec.drafters.trimmed import DraftVocabulary
from localspec.engine.protocol import Logits, Slot
from localspec.errors import EngineError
from localspec.sampling.sampler import Sampler

log = logging.getLogger("localspec")


class DraftModel(CostlyDrafter):
    """Guesses the token that the request's sampler would pick from the draft model's logits."""

    name = "draft_model"
    can_skip = shares_steps = True

    def __init__(
        self,
        model: Slot,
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
        try:
            if self.unread(tokens, []) is not None:
                self._reader.score(tokens, [], 0)
        except EngineError as error:
            self._fail(error)

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        if self.unread(tokens, pending) is None:
            return None
        return self.together([Question(self, tokens, pending, sampler)])[0]

    def together(self, questions: Sequence[Question]) -> list[Guess | None]:
        try:
            # Without a result, a grammar allows none of the kept tokens.
            return self._step(questions, whole=False) or self._step(questions, whole=True)
        except EngineError as error:
            self._fail(error)
            return [None] * len(questions)

    def observe(self, contexts: Sequence[tuple[int, ...]], logits: Logits) -> None:
        if self._vocabulary:
            self._vocabulary.observe(logits)

    def _step(self, questions: Sequence[Question], whole: bool) -> list[Guess | None]:
        vocabulary, slots, fresh = self._vocabulary, [], []
        for drafter, tokens, pending, _ in questions:
            own = cast(DraftModel, drafter)
            if vocabulary:
                vocabulary.add(tokens[own._offered :])
                own._offered = len(tokens)
            slots.append(own._model)
            fresh.append(own._reader.rewind(tokens, pending, 1))
        trimmed = vocabulary if vocabulary and vocabulary.start_step(whole) else None
        guesses: list[Guess | None] = []
        for question, logits in zip(questions, self._model.score_with(slots, fresh), strict=True):
            if trimmed:
                trimmed.close_gaps(logits)
            guess = Guess(*question.sampler.guess(logits[: self._target_vocab], question.pending))
            if trimmed and guess.token not in trimmed:
                return []
            guesses.append(trimmed.discount(guess) if trimmed else guess)
        return guesses

    def _fail(self, error: EngineError) -> None:
        log.warning("The draft model failed, so this reply goes on without it. %s", error)
        self._failed = True
