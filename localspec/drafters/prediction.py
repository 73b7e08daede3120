"""Drafts from a text that the caller expects the reply to resemble: OpenAI's predicted output."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from localspec.drafters.base import Drafter, Guess
from localspec.sampling.sampler import Sampler

_WINDOW = 8  # tokens compared when looking for the place again
_TRIED = 48  # occurrences of the last token that are compared, around the last sure place
_SURE = 4  # after a run of this many tokens, the place counts as known


class _Place(NamedTuple):
    at: int  # the index in the prediction of the token that should come next
    run: int  # how many tokens before it agree with the reply
    anchor: int  # `at`, when the run was last long enough to be sure


_START = _Place(0, _SURE, 0)


class Prediction(Drafter):
    """Follows the prediction token by token. After an edit it goes on from the best match nearby."""

    name = "prediction"

    def __init__(self) -> None:
        self.begin([])

    def begin(self, prompt: Sequence[int]) -> None:
        self._read = len(prompt)
        self._place = _START
        self._occurrences: dict[int, list[int]] = {}

    def is_on_track(self, tokens: list[int], sampler: Sampler) -> bool:
        return self.guess(tokens, [], sampler) is not None and self._place.run >= _SURE

    def guess(self, tokens: list[int], pending: list[int], sampler: Sampler) -> Guess | None:
        text = sampler.prediction
        if not text:
            return None
        if not self._occurrences:
            for at, token in enumerate(text):
                self._occurrences.setdefault(token, []).append(at)
        for end in range(self._read + 1, len(tokens) + 1):
            self._place = self._after(self._place, tokens[max(0, end - _WINDOW) : end], text)
        self._read = len(tokens)
        place, recent = self._place, tokens[-_WINDOW:]
        for token in pending:
            recent = [*recent[1 - _WINDOW :], token]
            place = self._after(place, recent, text)
        if place.at >= len(text):
            return None
        return Guess(text[place.at], 1 - 0.9 / (1 + 0.5 * place.run**1.5))

    def _after(self, place: _Place, recent: list[int], text: list[int]) -> _Place:
        """The place after one more token, the last of `recent`."""
        follows = text[place.at : place.at + 1] == recent[-1:]
        if follows and place.run + 1 >= _SURE:
            return _Place(place.at + 1, place.run + 1, place.at + 1)
        found = self._occurrences.get(recent[-1], [])
        first = max(0, bisect_left(found, place.anchor) - _TRIED // 4)
        matches = [(_agreeing(recent, text, at + 1), at + 1) for at in found[first : first + _TRIED]]
        if not matches:  # a new token: it may have replaced one
            return _Place(place.at + 1, 0, place.anchor)
        # The longest match wins, then the one in step with the reply, then the nearest one ahead.
        run, at = max(
            matches,
            key=lambda m: (m[0], m[1] == place.at + 1, m[1] > place.anchor, -abs(m[1] - place.anchor)),
        )
        return _Place(at, run, at if run >= _SURE else place.anchor)


def _agreeing(recent: list[int], text: list[int], end: int) -> int:
    most = min(len(recent), end)
    return next((back for back in range(most) if recent[-1 - back] != text[end - 1 - back]), most)
