"""How an embedding model's text becomes tokens: by its checkpoint's own tokenizer, if it has that."""

import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from localspec.encoding import well_formed
from localspec.engine import Vocabulary
from localspec.errors import ModelFileError
from localspec.models.converted import READING_KEY, TOKENIZER_KEY

_LONGEST_TOKEN = 256  # characters, as for a prompt. No more of a text is looked at.


class TextReader:
    """For texts of at most `limit` tokens. The text of a control token stays text."""

    def __init__(self, metadata: dict[str, Any], vocabulary: Vocabulary, limit: int, name: str) -> None:
        self.most_characters = _LONGEST_TOKEN * limit
        self._metadata, self._vocabulary, self._limit = metadata, vocabulary, limit
        self._split: Callable[[str], list[int]] = self._split_as_llama
        try:
            reading = json.loads(metadata.get(READING_KEY, "{}"))
            self._prompt, self._lowercase = str(reading.get("prompt", "")), reading.get("lowercase")
            self.opening, self.closing = map(list, reading.get("ends") or vocabulary.around_a_text())
            if "ends" in reading:
                self._split = _splitter(metadata[TOKENIZER_KEY], vocabulary.size)
            if not all(token in range(vocabulary.size) for token in self.opening + self.closing):
                raise ValueError("it adds a token that the model lacks")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = str(error)[:200]
            raise ModelFileError(f"The tokenizer of {name} is damaged ({cause}). Convert it again.") from None

    def tokens(self, text: str, *, truncate: bool) -> list[int]:
        """With those around it. Of a text that is far too long, only enough to show that."""
        tokens = self.opening + self.bare(text)
        return (tokens[: max(self._limit - len(self.closing), 1)] if truncate else tokens) + self.closing

    def bare(self, text: str) -> list[int]:
        """As `tokens`, without those around it."""
        text = self._prompt + well_formed(text[: self.most_characters])
        text, size = text.lower() if self._lowercase else text, max(16 * self._limit, 32_768)
        while len(tokens := self._split(text[:size])) < 2 * self._limit and size < len(text):
            size *= 2
        return tokens

    def _split_as_llama(self, text: str) -> list[int]:
        kind, strips, lowercase = (
            self._metadata.get(f"tokenizer.ggml.{key}")
            for key in ("model", "normalizer.strip_accents", "normalizer.lowercase")
        )
        if kind == "bert" and (lowercase if strips is None else strips) is not False:
            # llama.cpp's own decomposition drops most of each Korean syllable.
            text = re.sub("[\uac00-\ud7a3]+", lambda found: unicodedata.normalize("NFD", found[0]), text)
        return self._vocabulary.plain(text)


def _splitter(document: str, n_vocab: int) -> Callable[[str], list[int]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(document).compile()

    def split(text: str) -> list[int]:
        tokens = list(
            map(int, tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=True).ids)
        )
        if max(tokens, default=0) >= n_vocab:
            raise ModelFileError("The model's tokenizer gives a token that it lacks. Convert it again.")
        return tokens

    return split
