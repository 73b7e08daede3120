"""Suffix decoding (arXiv 2411.04975): what most often followed this text, here or in earlier replies."""

from collections import deque
from collections.abc import Iterable, Sequence

from localspec.config.settings import SuffixSettings
from localspec.drafters.base import Drafter, Guess
from localspec.drafters.index import MAX_WIDTH, ContextIndex, Match, match_confidence
from localspec.sampling.sampler import Sampler

MAX_CACHED_TOKENS = 200_000
_USUAL_WIDTH = 32  # when no depth is set


class Suffix(Drafter):
    """Keeps one index of the request and one of earlier replies. The longer match decides."""

    name = "suffix"

    def __init__(self, settings: SuffixSettings, max_tokens: int = MAX_CACHED_TOKENS) -> None:
        self._settings, self._max_tokens = settings, max_tokens
        depth = settings.max_tree_depth
        width = _USUAL_WIDTH if depth is None else min(max(depth - 1, 1), MAX_WIDTH)
        self._request, self._earlier = ContextIndex(width), ContextIndex(width)
        self._replies: deque[tuple[Sequence[int], int]] = deque()  # each with its first position
        self._next_position = 0
        self._prompt_length = 0
        self._path: list[Guess] = []  # this round's guesses, each with its share of the matches

    def begin(self, prompt: Sequence[int]) -> None:
        self._prompt_length = len(prompt)
        self._request = ContextIndex(self._request.width)
        self._request.follow(prompt)

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        del self._path[len(pending) :]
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
        return Guess(token, match_confidence(length, votes[token], total))

    def finish(self, tokens: list[int]) -> None:
        self.remember([tokens[self._prompt_length :]])

    def remember(self, replies: Iterable[Sequence[int]]) -> None:
        """Add replies, oldest first, and forget the oldest ones that exceed a limit."""
        fresh: deque[tuple[Sequence[int], int]] = deque()
        size = len(self._earlier)
        for reply in replies:
            if len(kept := reply[-self._max_tokens :]) > 1:
                fresh.append((kept, self._next_position))
                self._next_position += len(kept)
                size += len(kept)
        stale = []
        while size > self._max_tokens or len(self._replies) + len(fresh) > self._settings.max_cached_requests:
            if self._replies:
                stale.append(self._replies.popleft())
                size -= len(stale[-1][0])
            else:
                size -= len(fresh.popleft()[0])
        self._earlier.remove(stale)
        self._earlier.add(fresh)
        self._replies += fresh

    def replies(self) -> list[Sequence[int]]:
        """The replies that are remembered, oldest first."""
        return [reply for reply, _ in self._replies]

    def _longest(self, query: bytes) -> Match:
        """Over both indexes. The order breaks ties between tokens: this request first, then the latest."""
        length, occurrences = self._request.longest(query) or (0, [])
        occurrences.sort(reverse=True)
        if earlier := self._earlier.longest(query, length or 1):
            earlier.occurrences.sort(reverse=True)
            if earlier.length > length:
                return earlier
            occurrences += earlier.occurrences
        return Match(length, occurrences)

    def _likely(self, pending: list[int], token: int, share: float) -> bool:
        """Whether the shares of our guesses in the draft, multiplied, stay at the least probability."""
        chance = share
        for guessed, drafted in zip(self._path, pending, strict=False):
            chance *= guessed.confidence if guessed.token == drafted else 1.0
        self._path += [Guess(-1, 1.0)] * (len(pending) - len(self._path)) + [Guess(token, share)]
        return chance >= self._settings.min_token_prob

    def _may_extend(self, length: int, drafted: int) -> bool:
        """`length` counts drafted tokens too; the limits are on the match that the draft started from."""
        depth, factor = self._settings.max_tree_depth, self._settings.max_spec_factor
        if depth is not None:
            length = depth - 1 if length == self._request.width else length
            if drafted + 1 >= depth:
                return False
        return factor is None or drafted + 1 <= factor * (length - drafted)
