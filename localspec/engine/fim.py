"""A vocabulary's fill-in-the-middle tokens."""

from typing import NamedTuple

from localspec.engine.native import lib
from localspec.engine.vocabulary import Vocabulary


class FimTokens(NamedTuple):
    prefix: int
    suffix: int
    middle: int
    repository: int | None
    file: int | None


def fim_tokens(vocabulary: Vocabulary) -> FimTokens | None:
    """Those that the file names, or that llama.cpp knows by their text. None if it lacks a needed one."""
    names = ("pre", "suf", "mid", "rep", "sep")
    prefix, suffix, middle, *rest = (getattr(lib, f"llama_vocab_fim_{n}")(vocabulary.handle) for n in names)
    repository, file = (token if token >= 0 else None for token in rest)
    return FimTokens(prefix, suffix, middle, repository, file) if min(prefix, suffix, middle) >= 0 else None
