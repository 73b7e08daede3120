"""A reply's place in its grammar, and what the grammar says about drafts beyond that place."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from localspec.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = NDArray[np.bool_]


class Grammar:
    """Compiled for one vocabulary. Requests share it, and each advances a copy of `start`."""

    def __init__(self, tokenizer: "LLTokenizer", compile_it: Callable[[], "LLMatcher"]) -> None:
        self.tokenizer, self._compile = tokenizer, compile_it
        self.start = compile_it()

    def renew(self) -> None:
        """Copies of a matcher share a lexer that grows with use, and fails them all once it is full."""
        self.start = self._compile()


class Place:
    """The grammar's state after some tokens. It never moves: `after` makes another."""

    def __init__(self, matcher: "LLMatcher", tokenizer: "LLTokenizer") -> None:
        self.matcher, self._tokenizer = matcher, tokenizer
        self.ended = matcher.is_stopped()
        self.branches: dict[int, Place | None] = {}

    @cached_property
    def only(self) -> int | None:
        """The next token, if no other is allowed: forced text is spelt as the tokenizer spells it."""
        forced = [] if self.ended else self.matcher.compute_ff_tokens()
        return forced[0] if forced else None

    def likely(self) -> int | None:
        """The first token of forced text whose end a longer token could run past."""
        text = b"" if self.ended else self.matcher.compute_ff_bytes()
        tokens = self._tokenizer.tokenize_bytes(text) if text else []
        return tokens[0] if tokens and self.allows(tokens[0]) else None

    def allows(self, token: int) -> bool:
        """`mask()[token]`, at a fraction of its cost."""
        if self.only is not None:
            return token == self.only
        known = not self.ended and 0 <= token < self._tokenizer.vocab_size
        return known and self.matcher.validate_tokens([token]) == 1

    def mask(self) -> Mask:
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._tokenizer.vocab_size, bitorder="little").view(np.bool_)

    def after(self, token: int) -> "Place":
        matcher = self.matcher.deep_copy()
        matcher.consume_token(token)
        return Place(matcher, self._tokenizer)


class Cursor:
    """Only `advance` moves it. Drafts are followed on copies, which are dropped when it moves."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._tokens: list[int] = []
        self.place = Place(grammar.start.deep_copy(), grammar.tokenizer)

    def ahead(self, pending: Sequence[int]) -> Place | None:
        """The place after a draft, or None if the grammar does not allow it or fails on it."""
        place = self.place
        for token in pending:
            if token not in place.branches:
                place.branches[token] = place.after(token) if place.allows(token) else None
            if (following := place.branches[token]) is None or following.matcher.is_error():
                return None
            place = following
        return place

    def mask(self) -> Mask:
        mask = self.place.mask()
        if self.place.matcher.is_error():
            self._replay()
            mask = self.place.mask()
            self._check()
        return mask

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self.place.matcher.consume_token(token)
        self.place = Place(self.place.matcher, self._grammar.tokenizer)
        if self.place.matcher.is_error():
            self._replay()
            self._check()

    def _replay(self) -> None:
        """Start afresh, so that no reply fails for what drafts and other replies did to the lexer."""
        self._grammar.renew()
        matcher = self._grammar.start.deep_copy()
        matcher.consume_tokens(self._tokens)
        self.place = Place(matcher, self._grammar.tokenizer)

    def _check(self) -> None:
        if self.place.matcher.is_error():
            reason = self.place.matcher.get_error().strip().splitlines()[0][:200]
            if "NoExtension" in reason:
                reason = "no token of this model can continue it"
            raise InputError(
                f"The grammar could not be followed after {len(self._tokens)} tokens: {reason}. "
                "Simplify it, or make it less ambiguous."
            )
