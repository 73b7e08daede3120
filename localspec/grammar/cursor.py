"""A compiled grammar, a reply's place in it, and the places of drafts beyond that."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from localspec.engine import GrammarTokens
from localspec.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Bytes of forced text looked at. llguidance's own search for it has no limit, so a grammar such as
# `start: "a" start` would never return.
_HORIZON = 48
_PROBES = b'ea12 ",]}tf'  # most places that force nothing allow two of these

Answer = TypeVar("Answer")


class _Forced(NamedTuple):
    text: bytes
    beyond: "LLMatcher"  # after the text
    whole: bool = False  # the text is not cut at the horizon
    token: int | None = None  # the only one that can follow the text, if the grammar names it


class Place:
    """One state of a grammar: the tokens that it allows, and the text that it forces.

    It never moves: `after` makes another. Its answers depend only on the tokens that led to it.
    """

    def __init__(self, matcher: "LLMatcher", tokens: GrammarTokens, known: _Forced | None = None) -> None:
        self.matcher, self._tokens = matcher, tokens
        self.ended = matcher.is_stopped()
        self.branches: dict[int, Place | None] = {}
        self._known = known or _Forced(b"", matcher)

    @property
    def failed(self) -> bool:
        """Whether llguidance ran into one of its limits, here or in the forced text."""
        return self.matcher.is_error() or self._known.beyond.is_error()

    @cached_property
    def only(self) -> int | None:
        """The next token, if no other is allowed: forced text is spelt as the tokenizer spells it.

        The end of that text is left open, because the model may want a token that goes on past it.
        """
        text, beyond, _, token = self._forced()
        if not text:
            return token
        tokenizer = self._tokens.tokenizer
        closed = beyond.is_stopped() or token is not None
        spelt = tokenizer.tokenize_bytes(text) if closed else tokenizer.tokenize_partial(text)[0]
        return spelt[0] if spelt and self._takes(spelt[0]) else None

    @cached_property
    def likely(self) -> int | None:
        """The first token of the forced text, open or not."""
        if self.only is not None or not self._known.text:
            return self.only
        spelt = self._tokens.tokenizer.tokenize_bytes(self._known.text)
        return spelt[0] if spelt and self._takes(spelt[0]) else None

    def allows(self, token: int) -> bool:
        """Whether `allowed` has this token, at a fraction of its cost."""
        return self._takes(token) if self.only is None else token == self.only

    def allowed(self) -> NDArray[np.intp]:
        """In order of id. Once the grammar has ended, these are the end tokens."""
        if self.only is not None:
            return np.array([self.only], np.intp)
        mask, special = _mask(self.matcher), self._tokens.special
        if not self.ended and not self.failed:  # a lexeme negated with ~ puts special tokens in the mask
            for token in special[mask[special]].tolist():
                mask[token] = self._takes(token)
        return np.flatnonzero(mask)

    def after(self, token: int) -> "Place":
        matcher, known = self.matcher.deep_copy(), self._known
        matcher.consume_token(token)
        piece = self._tokens.pieces[token]
        rest = known._replace(text=known.text[len(piece) :]) if known.text.startswith(piece) else None
        return Place(matcher, self._tokens, rest)

    def _takes(self, token: int) -> bool:
        known = not self.ended and 0 <= token < len(self._tokens.pieces)
        return known and self.matcher.validate_tokens([token]) == 1

    def _forced(self) -> _Forced:
        """Follows the grammar a byte at a time for as long as every allowed token starts alike."""
        text, matcher, whole, token = self._known
        tokens = self._tokens
        while not whole and len(text) < _HORIZON:
            if matcher.is_stopped() or self._has_choice(matcher):
                whole = True
                break
            if matcher is self._known.beyond:
                matcher = matcher.deep_copy()
            allowed = np.flatnonzero(_mask(matcher))
            first = tokens.first_bytes[allowed]
            byte = tokens.of_byte.get(first.item(0)) if len(first) and (first == first[0]).all() else None
            if byte is None or byte not in allowed:
                whole, token = True, allowed.item(0) if len(allowed) == 1 else None
            else:
                text += tokens.pieces[byte]
                matcher.consume_token(byte)
        self._known = _Forced(text, matcher, whole, None if matcher.is_error() else token)
        return self._known

    def _has_choice(self, matcher: "LLMatcher") -> bool:
        """A quick test that saves most masks. False says nothing."""
        found = 0
        for byte in _PROBES:
            token = self._tokens.of_byte.get(byte)
            found += token is not None and matcher.validate_tokens([token])
            if found == 2:
                return True
        return False


def _mask(matcher: "LLMatcher") -> NDArray[np.bool_]:
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    return bits.view(np.bool_)


class Grammar:
    """A grammar compiled for one vocabulary. Requests share it, and each advances copies of `start`."""

    def __init__(self, tokens: GrammarTokens, compile_it: Callable[[], "LLMatcher"]) -> None:
        self.tokens, self._compile = tokens, compile_it
        self.start = compile_it()

    def renew(self) -> None:
        """Copies of a matcher share a lexer that grows with use, and fails them all once it is full."""
        self.start = self._compile()


class Cursor:
    """A reply's way through a grammar. Only `advance` moves it: drafts are followed on copies."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._emitted: list[int] = []
        self.place = Place(grammar.start.deep_copy(), grammar.tokens)

    def ahead(self, pending: Sequence[int]) -> Place | None:
        """The place after a draft, or None if the grammar does not allow it or fails on it."""
        place = self.place
        for token in pending:
            if token not in place.branches:
                place.branches[token] = place.after(token) if place.allows(token) else None
            if (following := place.branches[token]) is None or following.failed:
                return None
            place = following
        return place

    def ask(self, question: Callable[[Place], Answer]) -> Answer:
        """The answer at the reply's own place, where a failure cannot be shrugged off."""
        answer = question(self.place)
        if self.place.failed:
            # Start afresh, so that no reply fails for what drafts and other replies did to the lexer.
            self._grammar.renew()
            matcher = self._grammar.start.deep_copy()
            matcher.consume_tokens(self._emitted)
            self.place = Place(matcher, self._grammar.tokens)
            answer = question(self.place)
        if self.place.matcher.is_error():
            reason = self.place.matcher.get_error().strip().splitlines()[0][:200]
            if "NoExtension" in reason:
                reason = "no token of this model can continue it"
            raise InputError(
                f"The grammar could not be followed after {len(self._emitted)} tokens: {reason}. "
                "Simplify it, or make it less ambiguous."
            )
        return answer

    def advance(self, token: int) -> None:
        self._emitted.append(token)
        self.place = self.place.branches.get(token) or self.place.after(token)
        self.ask(lambda place: None)
