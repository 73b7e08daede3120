"""The contract of a drafter. Whatever one does, it can cost time and can never change output."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from localspec.config.options import RequestOptions
from localspec.engine.protocol import Logits, States
from localspec.sampling.sampler import Sampler


class Guess(NamedTuple):
    token: int
    confidence: float  # from 0 to 1; the planner learns how far to trust it
    others: tuple[tuple[int, float], ...] = ()  # runners-up with their confidences, likeliest first


class Conversation(NamedTuple):
    """A request as it was made, before the target's template and tokenizer."""

    prompt: str | Sequence[Mapping[str, Any]]
    options: RequestOptions


class Drafter(ABC):
    """Guesses one token at a time, so that the planner can continue one drafter's guess with another's.

    It serves one request at a time. Within a request `tokens`, the prompt and the reply so far, only grows.
    """

    name: str

    def introduce(self, conversation: Conversation | None) -> None:  # noqa: B027 (optional)
        """What the prompt of the next `begin` was made from."""

    @abstractmethod
    def begin(self, prompt: Sequence[int]) -> None:
        """A new request starts. The target has yet to read its prompt."""

    @abstractmethod
    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        """The token after `tokens` and then `pending`, one unverified branch of the draft.

        Within a round the branches come in any order, each after those that it extends.
        """

    def is_on_track(self, tokens: list[int], sampler: Sampler) -> bool:
        """Whether the reply is following a text that the caller gave. The planner does not rest then."""
        return False

    def observe(self, contexts: Sequence[tuple[int, ...]], logits: Logits) -> None:  # noqa: B027 (optional)
        """The target's logits, [len(contexts), n_vocab], for every row of a round, after these few tokens.

        Rounds that the planner leaves plain may be skipped, and so may those in which this drafter rests.
        """

    def absorb(self, start: int, states: States) -> None:  # noqa: B027 (optional)
        """The target's hidden states at verified positions from `start` on, if it has a `Tap`.

        When `guess` is called, the last state given is that of position `len(tokens) - 2`. Positions that the
        target reused from an earlier request are never given. The array is the drafter's to keep.
        """

    def finish(self, tokens: list[int]) -> None:  # noqa: B027 (optional)
        """The request has ended."""


class Question(NamedTuple):
    """A slot's drafter, and the arguments of its `guess`."""

    drafter: "CostlyDrafter"
    tokens: list[int]
    pending: list[int]
    sampler: Sampler


class CostlyDrafter(Drafter):
    """A drafter that takes long enough for the planner to weigh each call."""

    step_seconds: float  # a first estimate of one guess
    can_skip = False
    shares_steps = False  # whether `together` is much quicker than each `guess` in turn

    @abstractmethod
    def unread(self, tokens: list[int], pending: list[int]) -> int | None:
        """How many tokens the next guess must read, at least 1. None if it cannot guess here."""

    @abstractmethod
    def read(self, tokens: list[int]) -> None:
        """Read these tokens now, so that later guesses need not."""

    def skip(self, tokens: list[int], keep: int) -> None:
        """If it `can_skip`: leave out the middle of what is unread, so that about `keep` tokens remain."""

    def together(self, questions: Sequence[Question]) -> list[Guess | None]:
        """The guesses of the drafters of several slots, of which this is one."""
        return [each.drafter.guess(each.tokens, each.pending, each.sampler) for each in questions]
