"""A reply's place in its grammar, and the places of drafts beyond it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from localspec.engine.grammar_tokens import GrammarTokens
from localspec.errors import InputError
from localspec.grammar.place import Place

if TYPE_CHECKING:
    from llguidance import LLMatcher

Answer = TypeVar("Answer")


class Grammar:
    """Compiled for one vocabulary. Requests share it, and each advances copies of `start`."""

    def __init__(self, tokens: GrammarTokens, compile_it: Callable[[], "LLMatcher"]) -> None:
        self.tokens, self._compile = tokens, compile_it
        self.start = compile_it()

    def renew(self) -> None:
        """Copies of a matcher share a lexer that grows with use, and fails them all once it is full."""
        self.start = self._compile()


class Cursor:
    """Only `advance` moves it. Drafts are followed on copies, so none can leave a trace."""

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
