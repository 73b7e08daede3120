"""Suffix decoding (arXiv 2411.04975): what most often followed this text, here or in earlier replies.

Unlike vLLM's, each token of a draft comes from the longest match at that point.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

from localspec.config.settings import SpeculativeSettings, SuffixSettings
from localspec.drafters.base import Drafter, Guess
from localspec.drafters.index import MAX_WIDTH, ContextIndex, Match, TextsIndex, match_confidence
from localspec.drafters.phrases import TokenText
from localspec.sampling.sampler import Sampler

MAX_CACHED_TOKENS = 200_000
_USUAL_WIDTH = 32  # when no depth is set


class Replies:
    """An index of earlier replies, which the drafters of all slots share."""

    def __init__(self, settings: SuffixSettings, max_tokens: int = MAX_CACHED_TOKENS) -> None:
        self._settings, self._max_tokens = settings, max_tokens
        depth = settings.max_tree_depth
        self.index = TextsIndex(_USUAL_WIDTH if depth is None else min(max(depth - 1, 1), MAX_WIDTH))

    def remember(self, replies: Iterable[Sequence[int]]) -> None:
        """Add replies, oldest first, and forget the oldest ones that exceed a limit."""
        fresh = [kept for reply in replies if len(kept := reply[-self._max_tokens :]) > 1]
        old, size, dropped = len(self.index.lengths), len(self.index) + sum(map(len, fresh)), 0
        for length in chain(self.index.lengths, map(len, fresh)):
            if size <= self._max_tokens and old + len(fresh) - dropped <= self._settings.max_cached_requests:
                break
            size, dropped = size - length, dropped + 1
        self.index.update(min(dropped, old), fresh[max(dropped - old, 0) :])

    def all(self) -> list[list[int]]:
        """The replies that are remembered, oldest first."""
        return self.index.texts()


class Suffix(Drafter):
    """Searches one index of the request and one of earlier replies. The longer match decides."""

    name = "suffix"

    def __init__(self, settings: SuffixSettings, replies: Replies | None = None) -> None:
        self._settings = settings
        self.replies = replies or Replies(settings)
        self._request = ContextIndex(self.replies.index.width)
        self._prompt_length = 0
        self._shares: dict[
            tuple[int, ...], float
        ] = {}  # this round's guesses by path: their part of the matches

    def begin(self, prompt: Sequence[int]) -> None:
        self._prompt_length = len(prompt)
        self._request = ContextIndex(self._request.width)
        self._request.follow(prompt)

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        if not pending:
            self._shares.clear()
        self._request.follow(tokens)
        length, occurrences = self._longest(self._request.query(tokens, pending))
        if not length or not self._may_extend(length, len(pending)):
            return None
        votes: dict[int, int] = {}
        for _, token in occurrences:
            votes[token] = votes.get(token, 0) + 1
        token, total = max(votes, key=votes.__getitem__), len(occurrences)
        if self._settings.min_token_prob and not self._likely(pending, token, votes[token] / total):
            return None
        others: tuple[tuple[int, float], ...] = ()
        if sampler.runners_up and len(votes) > 1:
            ranked = sorted(votes, key=votes.__getitem__, reverse=True)[1 : 1 + sampler.runners_up]
            others = tuple((other, match_confidence(length, votes[other], total)) for other in ranked)
        return Guess(token, match_confidence(length, votes[token], total), others)

    def finish(self, tokens: list[int]) -> None:
        self.replies.remember([tokens[self._prompt_length :]])

    def _longest(self, query: bytes) -> Match:
        """Over both indexes. The order breaks ties between tokens: this request first, then the latest."""
        length, occurrences = self._request.longest(query) or (0, [])
        occurrences.sort(reverse=True)
        if earlier := self.replies.index.longest(query, length or 1):
            earlier.occurrences.sort(reverse=True)
            if earlier.length > length:
                return earlier
            occurrences += earlier.occurrences
        return Match(length, occurrences)

    def _likely(self, pending: list[int], token: int, share: float) -> bool:
        """Whether the shares of our guesses in the draft, multiplied, stay at the least probability."""
        path = (*pending, token)
        self._shares[path] = share
        chance = math.prod(self._shares.get(path[: end + 1], 1.0) for end in range(len(path)))
        return chance >= self._settings.min_token_prob

    def _may_extend(self, length: int, drafted: int) -> bool:
        """`length` counts drafted tokens too; the limits are on the match that the draft started from."""
        depth, factor = self._settings.max_tree_depth, self._settings.max_spec_factor
        if depth is not None:
            length = depth - 1 if length == self._request.width else length
            if drafted + 1 >= depth:
                return False
        return factor is None or drafted + 1 <= factor * (length - drafted)


def for_slots(settings: SpeculativeSettings, slots: int, vocabulary: TokenText) -> list[Drafter]:
    replies = Replies(settings.suffix)
    return [Suffix(settings.suffix, replies) for _ in range(slots)]
