"""Closes a thought at its budget. That depends only on the reply's own tokens, so no draft can change it."""

from collections import deque
from collections.abc import Callable

from localspec.text.reply import ReplyParser

_CHARACTER = 3  # tokens past the budget, at most, that finish a character


class ThoughtBudget:
    """`tokenize` gives the tokens of a block's closing text."""

    def __init__(self, tokens: int, parser: ReplyParser, tokenize: Callable[[str], list[int]]) -> None:
        self._left, self._parser, self._tokenize = tokens, parser, tokenize
        self._closing: deque[int] = deque()

    def wanted(self) -> int | None:
        """The token that must come next if the grammar allows it. Follow with `spend`."""
        parser = self._parser
        due = self._left <= (-_CHARACTER if parser.inside_character else 0)
        if parser.is_thinking and due and not self._closing:
            self._closing += self._tokenize(parser.closing())
        return self._closing[0] if self._closing else None

    def spend(self, token: int) -> None:
        """Count the reply's next token, before the parser reads it."""
        self._left -= self._parser.is_thinking
        if self._closing and self._closing.popleft() != token:
            self._closing.clear()
