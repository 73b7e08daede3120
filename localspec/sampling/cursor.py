"""A reply's place in its grammar, and what the grammar says about drafts beyond that place."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from localspec.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = NDArray[np.bool_]


class Grammar(NamedTuple):
    """Compiled for one vocabulary. Requests share it, and each advances a copy of `start`."""

    start: "LLMatcher"
    tokenizer: "LLTokenizer"


class Cursor:
    """Sees only emitted tokens, so its answers, and its use of llguidance's limits, are plain decoding's."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.matcher = grammar.start.deep_copy()
        self.tokens: list[int] = []
        self.ended = False

    def only(self) -> int | None:
        """The next token, if the mask has no other: forced text is spelt as the tokenizer spells it."""
        forced = self.matcher.compute_ff_tokens()
        return forced[0] if forced else None

    def allows(self, token: int) -> bool:
        """Whether the mask has `token`, given that `only` is None."""
        return _takes(self.grammar, self.matcher, token)

    def mask(self) -> Mask:
        mask = _mask(self.grammar, self.matcher)
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._check()
        self.tokens.append(token)
        self.ended = self.matcher.is_stopped()

    def _check(self) -> None:
        if self.matcher.is_error():
            reason = self.matcher.get_error().strip().splitlines()[0][:200]
            raise InputError(
                f"The grammar could not be followed after {len(self.tokens)} tokens: {reason}. "
                "Simplify it, or make it less ambiguous."
            )


class Lookahead:
    """Walks a matcher of its own up and down the branches of a draft. Its failures only cost speed."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._matcher: LLMatcher | None = None
        self._settled = 0  # emitted tokens that the matcher has read
        self._branch: list[int] = []  # and what it has read after them
        self._forced: list[int] | None = None  # at the matcher's place, once known

    def ends(self, pending: Sequence[int]) -> bool:
        matcher = self._at(pending)
        return matcher is not None and matcher.is_stopped()

    def allows(self, pending: Sequence[int], token: int) -> bool:
        matcher = self._at(pending)
        if matcher is None or matcher.is_stopped():
            return False
        forced = self._forced_tokens(matcher)
        return token == forced[0] if forced else _takes(self._cursor.grammar, matcher, token)

    def mask(self, pending: Sequence[int]) -> Mask | None:
        """None if the grammar does not allow `pending` itself."""
        matcher = self._at(pending)
        return None if matcher is None else _mask(self._cursor.grammar, matcher)

    def forced(self, pending: Sequence[int]) -> tuple[int, bool] | None:
        """The first token of the forced text, and whether it is certain.

        The end of that text is not: the model may choose a longer token that goes on past it.
        """
        matcher = self._at(pending)
        if matcher is None or matcher.is_stopped():
            return None
        if forced := self._forced_tokens(matcher):
            return forced[0], True
        text = matcher.compute_ff_bytes()
        likely = self._cursor.grammar.tokenizer.tokenize_bytes(text) if text else []
        return (likely[0], False) if likely and _takes(self._cursor.grammar, matcher, likely[0]) else None

    def _forced_tokens(self, matcher: "LLMatcher") -> list[int]:
        if self._forced is None:
            self._forced = matcher.compute_ff_tokens()
        return self._forced

    def _at(self, pending: Sequence[int]) -> "LLMatcher | None":
        """The matcher after the emitted tokens and `pending`, or None if it cannot get there."""
        emitted, matcher, branch = self._cursor.tokens, self._matcher, self._branch
        wanted = [*emitted[self._settled :], *pending]
        shared = 0
        while shared < min(len(branch), len(wanted)) and branch[shared] == wanted[shared]:
            shared += 1
        if shared < max(len(branch), len(wanted)):
            self._forced = None
        if matcher is None or matcher.is_error() or not _undo(matcher, len(branch) - shared):
            matcher = self._matcher = self._cursor.matcher.deep_copy()
            shared, self._forced = len(wanted) - len(pending), None
        reached = shared
        while reached < len(wanted) and _takes(self._cursor.grammar, matcher, wanted[reached]):
            matcher.consume_token(wanted[reached])
            reached += 1
        settled = min(reached, len(wanted) - len(pending))
        self._settled, self._branch = self._settled + settled, wanted[settled:reached]
        return matcher if reached == len(wanted) and not matcher.is_error() else None


def _undo(matcher: "LLMatcher", count: int) -> bool:
    return not count or matcher.rollback(count)


def _takes(grammar: Grammar, matcher: "LLMatcher", token: int) -> bool:
    return 0 <= token < grammar.tokenizer.vocab_size and matcher.validate_tokens([token]) == 1


def _mask(grammar: Grammar, matcher: "LLMatcher") -> Mask:
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.unpackbits(bits, count=grammar.tokenizer.vocab_size, bitorder="little").view(np.bool_)
