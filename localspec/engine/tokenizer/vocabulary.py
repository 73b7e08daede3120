"""A loaded model's tokenizer."""

import ctypes
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby, islice, pairwise
from typing import Any

from localspec.engine.native import lib
from localspec.engine.tokenizer.splitter import CONTROL, Splitter

_SAMPLE = 32_768  # characters of a text that are worth tokenizing to see whether it can fit
_MARKER = re.compile(r"<\|.+>|<.+\|>|</?(think|tool_call|tool_response)>")
_TAG = re.compile(r"<.+>|\[.+\]")


class Vocabulary:
    """Valid while its model is loaded."""

    def __init__(self, model: Any) -> None:
        self.handle = lib.llama_model_get_vocab(model)
        self._splitter = Splitter(model)
        self._pieces: dict[int, bytes] = {}
        self.size: int = lib.llama_vocab_n_tokens(self.handle)
        self._bos: int = lib.llama_vocab_bos(self.handle)
        self.bos_text = self._text(self._bos)
        self.eos_text = self._text(lib.llama_vocab_eos(self.handle))
        template = lib.llama_model_chat_template(model, None)
        self.chat_template: str | None = template.decode(errors="replace") if template else None
        count = ctypes.c_int32()
        banned = lib.llama_vocab_get_suppress_tokens(self.handle, ctypes.byref(count))
        self.suppressed = [banned[i] for i in range(count.value) if 0 <= banned[i] < self.size]

    def _text(self, token: int) -> str:
        return lib.llama_vocab_get_text(self.handle, token).decode(errors="replace") if token >= 0 else ""

    @cached_property
    def _special(self) -> tuple[dict[str, int], dict[str, int]]:
        """The control tokens, and the user-defined tokens that act as markers, by their text.

        Other user-defined tokens, such as runs of spaces and HTML tags, are how a model spells plain text.
        """
        control, markers = {}, {}
        for raw, token, attributes in self._splitter.specials:
            text = raw.encode(errors="surrogateescape").decode(errors="replace")
            if attributes & CONTROL:
                control[text] = token
            elif _MARKER.fullmatch(text) or (_TAG.fullmatch(text) and text in (self.chat_template or "")):
                markers[text] = token
        return control, markers

    @property
    def control_ids(self) -> dict[str, int]:
        return self._special[0]

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Matches the text of any control token or marker."""
        return re.compile(_longest_of(sorted(self._special[0] | self._special[1])) or "(?!)")

    def encode(self, segments: Iterable[tuple[str, bool]]) -> list[int]:
        """A prompt from (text, trusted) parts, with one BOS if the model wants it.

        Only in a trusted part does the text of a control token or a marker become that token.
        """
        parts = list(segments)
        if all(trusted for _, trusted in parts):
            tokens = self._tokenize("".join(text for text, _ in parts), control=True)
        else:
            self._splitter.check("".join(text for text, _ in parts))
            tokens, plain, ids = [], "", self._special[0] | self._special[1]
            for text, trusted in parts:
                done = 0
                for match in self.special_pattern.finditer(text) if trusted else ():
                    tokens += self._as_text(plain + text[done : match.start()])
                    tokens.append(ids[match[0]])
                    plain, done = "", match.end()
                plain += text[done:]
            tokens += self._as_text(plain)
        if self._bos >= 0 and lib.llama_vocab_get_add_bos(self.handle) and tokens[:1] != [self._bos]:
            tokens.insert(0, self._bos)
        return tokens

    def plain(self, text: str) -> list[int]:
        """The tokens of a user's text, with none added."""
        self._splitter.check(text)
        return self._as_text(text)

    def around_a_text(self) -> tuple[list[int], list[int]]:
        """The tokens that llama.cpp would put before and after a whole text."""
        found = (lib.llama_token * 8)()
        tokens = found[: lib.llama_tokenize(self.handle, b"", 0, found, len(found), True, False)]
        opens = lib.llama_vocab_get_add_bos(self.handle) or len(tokens) > 1
        return tokens[:opens], tokens[opens:]

    def overflows(self, text: str, limit: int) -> bool:
        """Whether a quick look shows that a text has far more than `limit` tokens. False says nothing."""
        if len(text) > _SAMPLE and next(islice(self.special_pattern.finditer(text), 2 * limit, None), None):
            return True
        size = max(_SAMPLE, 8 * limit)
        while 2 * size < len(text):
            if len(self._tokenize(text[:size], control=True)) > 1.25 * limit + 64:
                return True
            size *= 2
        return False

    def continuation(self, text: str) -> list[int]:
        """The tokens of `text` in the middle of a reply: no BOS, no control token and no added space."""
        lead = self._tokenize("\n", control=False)  # takes the space that SentencePiece puts first
        if b"".join(map(self.piece, lead)) != b"\n":
            tokens = self._tokenize("\n" + text, control=False)
            if tokens[: len(lead)] == lead:
                return tokens[len(lead) :]
        return self._tokenize(text, control=False)

    def markup(self, text: str) -> list[int]:
        """As `continuation`, for text of our own, in which control tokens and markers count."""
        ids = self._special[0] | self._special[1]
        parts = filter(None, re.split(f"({self.special_pattern.pattern})", text))
        return [
            token for part in parts for token in ([ids[part]] if part in ids else self.continuation(part))
        ]

    def _as_text(self, text: str) -> list[int]:
        """llama.cpp always looks for user-defined tokens, so each marker is given to it in two parts."""
        markers = self._special[1]
        cuts = [match.start() + 1 for match in self.special_pattern.finditer(text) if match[0] in markers]
        first, *rest = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        return self._tokenize(first, control=False) + [t for part in rest for t in self.continuation(part)]

    def _tokenize(self, text: str, control: bool) -> list[int]:
        return self._splitter.tokens(text, control)

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds to the text. A control token adds none."""
        room = 64
        while token not in self._pieces:
            buffer = ctypes.create_string_buffer(room)
            length = lib.llama_token_to_piece(self.handle, token, buffer, room, 0, False)
            if length >= 0:
                self._pieces[token] = buffer.raw[:length]
            room = -length
        return self._pieces[token]

    def fill_in_tokens(self) -> list[int | None]:
        """Those for the prefix, suffix and middle, and for a repository and a file, where it has them."""
        names = ("pre", "suf", "mid", "rep", "sep")
        tokens = (getattr(lib, f"llama_vocab_fim_{name}")(self.handle) for name in names)
        return [token if token >= 0 else None for token in tokens]

    def is_end(self, token: int) -> bool:
        return bool(lib.llama_vocab_is_eog(self.handle, token))

    @cached_property
    def ends(self) -> list[int]:
        return list(filter(self.is_end, range(self.size)))


def _longest_of(texts: list[str], levels: int = 16) -> str:
    """A pattern for sorted texts that tries a shared start once: thousands can begin with "<"."""
    if len(texts) < 2 or not levels:
        return "|".join(map(re.escape, reversed(texts)))
    groups = [(first, [text[1:] for text in group]) for first, group in groupby(texts, lambda text: text[:1])]
    return "|".join(
        f"{re.escape(first)}(?:{_longest_of(rest, levels - 1)})" for first, rest in reversed(groups)
    )
