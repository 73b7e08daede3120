"""A model's vocabulary in the form that llguidance reads."""

from contextlib import suppress
from functools import lru_cache
from typing import Protocol

import numpy as np

from localspec.errors import PromptError

_SPECIAL = b"\xff"  # llguidance's mark for a token that is no text. UTF-8 never has this byte.
_SHORT = 512  # bytes of a text whose tokens are worth remembering


class Spelling(Protocol):
    """The part of `Vocabulary` that grammars need."""

    size: int

    def piece(self, token: int) -> bytes: ...
    def is_end(self, token: int) -> bool: ...
    def continuation(self, text: str) -> list[int]: ...
    def _text(self, token: int) -> str: ...


class GrammarTokens:
    """Making one reads every token, so keep it. It is valid while the vocabulary is."""

    def __init__(self, vocabulary: Spelling) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        tokens = _Tokens(vocabulary)
        self.tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.ends or None)
        self.pieces, self.of_byte = tokens.tokens, tokens.of_byte
        # One more, for the end token that llguidance adds to a vocabulary without any.
        self.first_bytes = np.frombuffer(bytes(piece[0] for piece in self.pieces) + _SPECIAL, np.uint8)
        self.special = np.flatnonzero(self.first_bytes[:-1] == _SPECIAL[0])


class _Tokens:
    """For `TokenizerWrapper`. No text matches a control, end or padding token, but a grammar can name one."""

    bos_token_id = None

    def __init__(self, vocabulary: Spelling) -> None:
        self._vocabulary = vocabulary
        self.ends = [token for token in range(vocabulary.size) if vocabulary.is_end(token)]
        self.eos_token_id = self.ends[0] if self.ends else None
        self.tokens = [vocabulary.piece(token) for token in range(vocabulary.size)]
        for token, piece in enumerate(self.tokens):
            if not piece or _SPECIAL in piece or token in self.ends:
                self.tokens[token] = _SPECIAL + (vocabulary._text(token) or f"<{token}>").encode()
        self.of_byte = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        self._remembered = lru_cache(1024)(self._spell)

    def __call__(self, text: bytes) -> list[int]:
        return self._remembered(text) if len(text) <= _SHORT else self._spell(text)

    def _spell(self, text: bytes) -> list[int]:
        """The tokenizer's tokens for `text` in the middle of a reply. They add up to just those bytes."""
        with suppress(PromptError):
            tokens = self._vocabulary.continuation(text.decode(errors="replace"))
            if b"".join(self.tokens[token] for token in tokens) == text:
                return tokens
        # The tokenizer refuses or rewrites this text, as SentencePiece does with a literal U+2581.
        spelt = [self.of_byte.get(byte, -1) for byte in text]
        return [] if -1 in spelt else spelt
