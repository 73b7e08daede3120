"""A model's vocabulary in the form that llguidance reads."""

from functools import lru_cache
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_SPECIAL = b"\xff"  # llguidance's mark for a token that is no text. UTF-8 never has this byte.
_SEPARATOR = b"\x02"  # no tokenizer merges it with what follows
_SHORT = 512  # bytes of a text whose tokens are worth remembering


class Spelling(Protocol):
    """The part of `Vocabulary` that grammars need."""

    size: int

    def piece(self, token: int) -> bytes: ...
    def is_end(self, token: int) -> bool: ...
    def _text(self, token: int) -> str: ...
    def _tokenize(self, text: str, control: bool) -> list[int]: ...


def grammar_tokenizer(vocabulary: Spelling) -> "LLTokenizer":
    """Reads every token, so keep the result. It is valid while the vocabulary is."""
    from llguidance import LLTokenizer, TokenizerWrapper

    tokens = _Tokens(vocabulary)
    return LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.ends or None)


class _Tokens:
    """Control, end and padding tokens are marked special: a grammar can name them, and no text matches them."""

    bos_token_id = None

    def __init__(self, vocabulary: Spelling) -> None:
        self._vocabulary = vocabulary
        self.ends = [token for token in range(vocabulary.size) if vocabulary.is_end(token)]
        self.eos_token_id = self.ends[0] if self.ends else None
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]
        for token, piece in enumerate(self.tokens):
            if not piece or _SPECIAL in piece or token in self.ends:
                self.tokens[token] = _SPECIAL + (vocabulary._text(token) or f"<{token}>").encode()
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        self._remembered = lru_cache(1024)(self._spell)

    def __call__(self, text: bytes) -> list[int]:
        return self._remembered(text) if len(text) <= _SHORT else self._spell(text)

    def _spell(self, text: bytes) -> list[int]:
        """The tokenizer's tokens for `text` in the middle of a reply. They add up to just those bytes."""
        for prefix in (b"", _SEPARATOR):  # SentencePiece puts a space before the start of a text
            tokens = self._vocabulary._tokenize((prefix + text).decode(errors="replace"), control=False)
            start, length = len(tokens), 0
            while start and length < len(text):
                start -= 1
                length += len(self.tokens[tokens[start]])
            if (prefix or not start) and b"".join(self.tokens[token] for token in tokens[start:]) == text:
                return tokens[start:]
        # The tokenizer rewrites this text, as SentencePiece does with a literal U+2581.
        spelt = [self._bytes.get(byte, -1) for byte in text]
        return [] if -1 in spelt else spelt
