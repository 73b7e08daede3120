"""Common English phrases: what usually follows a few words, for a drafter that has yet to see them.

The table is model-written text, so it serves any tokenizer. `benchmarks/replay phrases` makes it.
"""

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Protocol

from localspec.engine import Ranked

FILE = Path(__file__).with_name("phrases.json")

Seen = tuple[int, Ranked]  # how often a context was met, and what came next


class TokenText(Protocol):
    """What turns the target's tokens into text, and back."""

    def piece(self, token: int) -> bytes: ...
    def continuation(self, text: str) -> list[int]: ...


@cache
def _table() -> dict[str, list[Any]]:
    """For each text: its count, and then each continuation followed by its chance in percent."""
    phrases: dict[str, list[Any]] = json.loads(FILE.read_bytes())["phrases"]
    return phrases


class Phrases:
    """The table in one target's tokens. An entry is tokenized when it is first needed."""

    def __init__(self, vocabulary: TokenText) -> None:
        self._piece, self._tokens = vocabulary.piece, lru_cache(None)(vocabulary.continuation)
        self._table = _table()
        self._tokenized: dict[str, Seen] = {}

    def after(self, context: Sequence[int]) -> Seen | None:
        pieces = list(map(self._piece, context))
        text = b"".join(pieces).decode(errors="replace")
        if text not in self._table or not all(pieces):  # a control token has no text
            return None
        if text not in self._tokenized:
            count, *rest = self._table[text]
            chances: dict[int, float] = {}
            for following, percent in zip(rest[::2], rest[1::2], strict=True):
                for token in self._tokens(following)[:1]:
                    chances[token] = chances.get(token, 0.0) + percent / 100
            self._tokenized[text] = count, list(chances.items())
        return self._tokenized[text]
