"""Prompt lookup: what followed the last few tokens earlier in this request will follow them again."""

from collections.abc import Sequence

from localspec.config.settings import SpeculativeSettings
from localspec.drafters.base import Drafter, Guess
from localspec.drafters.index import MAX_WIDTH, ContextIndex, match_confidence
from localspec.drafters.phrases import TokenText
from localspec.sampling.sampler import Sampler


class Ngram(Drafter):
    """Copies from the latest of the longest matches, of `shortest` to `longest` tokens."""

    name = "ngram"

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest = shortest
        self._index = ContextIndex(min(longest, MAX_WIDTH))

    def begin(self, prompt: Sequence[int]) -> None:
        self._index = ContextIndex(self._index.width)
        self._index.follow(prompt)

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        index, shortest = self._index, self._shortest
        index.follow(tokens)
        match = index.longest(index.query(tokens, pending), min(shortest, index.width))
        if match is None:
            return None
        found = match.occurrences
        if shortest > index.width:  # the index has compared only the end of the window
            window = (tokens[-shortest:] + pending)[-shortest:]
            found = [(at, token) for at, token in found if tokens[max(0, at - shortest) : at] == window]
            if not found:
                return None
        token = max(found)[1]
        agreeing = [after for _, after in found].count(token)
        return Guess(token, match_confidence(match.length, agreeing, len(found)))


def for_slots(settings: SpeculativeSettings, slots: int, vocabulary: TokenText) -> list[Drafter]:
    return [Ngram(settings.prompt_lookup_min, settings.prompt_lookup_max) for _ in range(slots)]
