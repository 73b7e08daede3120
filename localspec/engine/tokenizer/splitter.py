"""The one call of llama.cpp's tokenizer, with what keeps any text from crashing or stalling it."""

import ctypes
import re
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from localspec.engine import ggml
from localspec.engine.kernels.binding import library
from localspec.engine.native import lib
from localspec.engine.tokenizer.long_runs import check_runs, with_stack
from localspec.errors import ModelFileError, PromptError, brief

CONTROL = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN

_WHOLE = 2048  # characters that are never cut
_REMEMBERED = 256  # characters. llama.cpp compiles its expressions anew for each text, in about 1 ms.
_SPECIALS_PER_PART = 256
_UNKNOWN_PER_PART = 1024
# Text has no surrogates, so they can cover what llama.cpp takes out of it.
_FIRST, _REST, _STRIPPED = "\ud800", "\ud801", "\ud802"
_BLANK = r"[\t-\r ]"


class Special(NamedTuple):
    text: str
    token: int
    attributes: int


class Splitter:
    """A model's way from text to tokens. It is valid while the model is loaded. Threads may share one."""

    def __init__(self, model: Any) -> None:
        self._vocab = lib.llama_model_get_vocab(model)
        self._type = lib.llama_vocab_type(self._vocab)
        self._pre = _metadata(model, b"tokenizer.ggml.pre") if self._type == lib.LLAMA_VOCAB_TYPE_BPE else ""
        self._keeps_blanks = self._pre == "whitespace" != _metadata(model, b"tokenizer.ggml.model")
        self._remembered = lru_cache(4096)(self._tokens)

    @cached_property
    def specials(self) -> list[Special]:
        """The tokens that llama.cpp looks for before it splits the rest, in order of id."""
        attributes = np.empty(lib.llama_vocab_n_tokens(self._vocab), np.int32)
        fact = ggml.address(ggml.function("llama_vocab_get_attr"))
        library().ls_each_token(fact, self._vocab, len(attributes), attributes.ctypes.data)
        tokens = np.flatnonzero(attributes & (CONTROL | lib.LLAMA_TOKEN_ATTR_USER_DEFINED)).tolist()
        return [
            Special(text, token, int(attributes[token])) for token in tokens if (text := self._text(token))
        ]

    def check(self, text: str) -> None:
        """Refuse a text past the limits. For one that is tokenized in parts, they hold for the whole."""
        check_runs(text, self._pre)

    def tokens(self, text: str, control: bool) -> list[int]:
        """llama.cpp's tokens for the text, with none added. `control` lets it name control tokens."""
        return (
            list(self._remembered(text, control)) if len(text) <= _REMEMBERED else self._tokens(text, control)
        )

    def _tokens(self, text: str, control: bool) -> list[int]:
        self._check_spelling(text)
        depth, work = check_runs(text, self._pre), partial(self._in_parts, text, control)
        return with_stack(depth, work) if depth and self._type == lib.LLAMA_VOCAB_TYPE_BPE else work()

    def _check_spelling(self, text: str) -> None:
        """llama.cpp aborts on each of these."""
        if self._type == lib.LLAMA_VOCAB_TYPE_NONE:
            raise ModelFileError("The model file has no tokenizer. Use one that was converted with it.")
        if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
            raise PromptError(f"The text has the lone surrogate {brief(half[0])}. Give valid Unicode text.")
        if self._keeps_blanks and re.search(r" \s|\s ", text):
            raise PromptError("This model's tokenizer cannot read two blanks in a row. Give single ones.")
        if self._type == lib.LLAMA_VOCAB_TYPE_SPM and text and self._missing_bytes:
            for character in {"▁", *text} - {" "} - self._texts:
                if not self._missing_bytes.isdisjoint(character.encode()):
                    raise PromptError(f"This model has no token for {brief(character)}. Leave it out.")

    def _in_parts(self, text: str, control: bool) -> list[int]:
        """Each part starts with the anchor that ended the one before, and so sees the same text around it."""
        tokens: list[int] = []
        start = done = 0
        for anchor, end in [*self._anchors(text, control), (len(text), len(text))]:
            lead, part = self._native(text[start:done], control), self._native(text[start:end], control)
            # Two special tokens of one length can overlap, and llama.cpp may then prefer the other.
            tokens += (
                part[len(lead) :] if part[: len(lead)] == lead else self._native(text[done:end], control)
            )
            start, done = anchor, end
        return tokens

    def _anchors(self, text: str, control: bool) -> list[tuple[int, int]]:
        """Spans that no token crosses, to cut at where llama.cpp's time would grow with a square.

        It does so with the count of special tokens, and with a run of characters that SentencePiece lacks.
        """
        if len(text) <= _WHOLE:
            return []
        covered = text
        for special in self._longest_first:
            if (control or not special.attributes & CONTROL) and special.text in covered:
                covered = _cover(covered, special)
        found = islice(
            re.finditer(f"{_FIRST}{_REST}*", covered), _SPECIALS_PER_PART, None, _SPECIALS_PER_PART
        )
        spans = [match.span() for match in found]
        if self._type == lib.LLAMA_VOCAB_TYPE_SPM and max(map(len, text.split(" "))) > _UNKNOWN_PER_PART:
            unknown = set(text) - self._alphabet
            places = (place for place, character in enumerate(covered) if character in unknown)
            spans += [(at, at + 1) for at in islice(places, _UNKNOWN_PER_PART, None, _UNKNOWN_PER_PART)]
        return sorted(spans)

    def _native(self, text: str, control: bool) -> list[int]:
        if not text:
            return []
        data = text.encode()
        count = -len(data) - 8
        while count < 0:
            tokens = np.empty(-count, np.int32)
            pointer = tokens.ctypes.data_as(lib.llama_token_p)
            try:
                count = lib.llama_tokenize(self._vocab, data, len(data), pointer, len(tokens), False, control)
            except OSError:  # a C++ exception on Windows, where MSVC's regex gives up on a long match
                raise PromptError("The text has too long a run for this tokenizer. Break it up.") from None
        if (tokens[:count] < 0).any():  # the id of an unknown token that the model does not have
            raise PromptError("This model has no token for some character of the text. Leave that out.")
        found: list[int] = tokens[:count].tolist()
        return found

    def _text(self, token: int) -> str:
        text: str = lib.llama_vocab_get_text(self._vocab, token).decode(errors="surrogateescape")
        return text

    @cached_property
    def _longest_first(self) -> list[Special]:
        return sorted(self.specials, key=lambda special: -len(special.text.encode(errors="surrogateescape")))

    @cached_property
    def _texts(self) -> set[str]:
        return set(map(self._text, range(lib.llama_vocab_n_tokens(self._vocab))))

    @cached_property
    def _alphabet(self) -> set[str]:
        """The characters that can be part of a token, other than as bytes."""
        return {" ", *"".join(self._texts)}

    @cached_property
    def _missing_bytes(self) -> set[int]:
        missing = {f"<0x{byte:02X}>": byte for byte in range(256)}
        for token in range(lib.llama_vocab_n_tokens(self._vocab)):
            missing.pop(self._text(token), None)
            if not missing:
                break
        return set(missing.values())


def _cover(text: str, special: Special) -> str:
    """`text` with the token covered where llama.cpp finds it, and the blanks that the token swallows."""
    cover = _FIRST + _REST * (len(special.text) - 1)
    before = special.attributes & lib.LLAMA_TOKEN_ATTR_LSTRIP
    after = f"({_BLANK}*)" if special.attributes & lib.LLAMA_TOKEN_ATTR_RSTRIP else "()"
    between = re.split(re.escape(special.text) + after, text)  # text, blanks, text, ...
    for at in range(1, len(between), 2):
        if before:
            between[at - 1] = between[at - 1].rstrip("\t\n\v\f\r ").ljust(len(between[at - 1]), _STRIPPED)
        between[at] = cover + _STRIPPED * len(between[at])
    return "".join(between)


def _metadata(model: Any, key: bytes) -> str:
    value = ctypes.create_string_buffer(64)
    lib.llama_model_meta_val_str(model, key, value, len(value))
    return value.value.decode(errors="replace")
