"""The bounds of the search, and the counts of the round under way."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from localspec.drafters.base import Guess
from localspec.planner.draft import Decoding


@dataclass
class Limits:
    """The bounds of the search, from the settings and the target."""

    max_draft: int = 16  # tokens for one request in one round
    adaptive: bool = True  # False: draft all that the limits allow
    max_depth: int | None = None
    max_length: int | None = None  # no drafting past this many tokens
    tree: frozenset[tuple[int, ...]] | None = None  # the only paths of ranks that may be drafted
    branches: int = 0  # side branches in one pass
    rows: int = 2**31  # of logits, in one pass
    context_length: int = 2**31
    busy: int | None = None  # no drafting with this many requests running
    threads: int = 1  # of a pass

    def depth(self, request: Decoding) -> int:
        """A pass also yields the token after its draft, so the draft stops one short of every limit."""
        depth = min(self.max_depth or self.max_draft, request.remaining - 1)
        return depth if self.max_length is None else min(depth, self.max_length - len(request.tokens) - 1)


@dataclass
class Round:
    requests: Mapping[int, Decoding] = field(default_factory=dict)  # that are decoding, by slot
    resting: bool = False  # under load
    cached: int = 0  # their mean length
    reading: int = 0  # tokens of prompts
    drafted: int = 0
    emitted: int = 0
    on_track: bool = False  # a reply is following its prediction
    planned: bool = False  # if not, the drafters neither guess nor observe
    planning: float = 0.0  # seconds in the search and in learning, outside any pass
    plain: float = 0.0  # seconds of the pass without drafts
    allowance: float = 0.0  # seconds that may be lost, less those of the rows so far
    speed: float = 0.0  # tokens a second
    prices: tuple[float, float] = (
        0.0,
        0.0,
    )  # in tokens: of the next row of the pass, and of the one after it
    answers: dict[tuple[int, ...], Guess | None] = field(default_factory=dict)  # by slot and path
    # For each slot, the path that the costly drafter has guessed so far, and its own belief in it.
    chains: dict[int, tuple[list[int], float]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return len(self.requests) + self.reading + self.drafted
