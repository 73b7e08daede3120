"""Drafts the text that a grammar leaves no choice about, such as the keys of a JSON object."""

from collections.abc import Sequence

from localspec.drafters.base import Drafter, Guess
from localspec.sampling.sampler import Sampler

_LIKELY = 0.7  # the text is forced, but a longer token could start with it


class Forced(Drafter):
    name = "grammar"

    def begin(self, prompt: Sequence[int]) -> None:
        """The request's sampler holds all the state."""

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        token = sampler.forced(pending)
        return None if token is None else Guess(token, 1.0 if sampler.certain(pending) else _LIKELY)
