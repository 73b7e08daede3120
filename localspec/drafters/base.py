"""The contract of a drafter. Whatever one does, it can cost time and can never change output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from localspec.engine.protocol import Logits
from localspec.sampling.sampler import Sampler


class Guess(NamedTuple):
    token: int
    confidence: float  # from 0 to 1; the planner learns how far to trust it


class Drafter(ABC):
    """Guesses one token at a time, so that the planner can continue one drafter's guess with another's.

    Within a request `tokens`, the prompt and the reply so far, only ever grows.
    """

    name: str

    @abstractmethod
    def begin(self, prompt: Sequence[int]) -> None:
        """A new request starts."""

    @abstractmethod
    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        """The token after `tokens` and then `pending`, the unverified draft so far."""

    def observe(self, scored: Sequence[int], logits: Logits) -> None:  # noqa: B027 (optional)
        """The target's logits, [len(scored), n_vocab], after each token of a pass."""

    def finish(self, tokens: list[int]) -> None:  # noqa: B027 (optional)
        """The request has ended."""


class CostlyDrafter(Drafter):
    """A drafter that takes long enough for the planner to weigh each call."""

    step_seconds: float  # a first estimate of one guess

    @abstractmethod
    def unread(self, tokens: list[int], pending: list[int]) -> int | None:
        """How many tokens the next guess must read, at least 1. None if it cannot guess here."""

    @abstractmethod
    def read(self, tokens: list[int]) -> None:
        """Read these tokens now, so that later guesses need not."""
