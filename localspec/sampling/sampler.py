"""One request's choice of tokens: a pure function of the logits, the seed and the tokens so far."""

import secrets
from array import array
from collections.abc import Sequence

import numpy as np

from localspec.config.request import RequestOptions
from localspec.sampling.draw import draw, draw_among
from localspec.sampling.filters import NEGLIGIBLE, candidates
from localspec.sampling.penalties import REPEAT_WINDOW, has_penalties, penalise
from localspec.sampling.ranking import Floats, best_id

_NEAR = 12.0  # a confidence ignores tokens that are e^12 times less likely than the best


class Sampler:
    """Only `commit` changes state, so looking at a position, however often, uses up no randomness."""

    def __init__(self, options: RequestOptions, prompt: Sequence[int]) -> None:
        self.seed: int = secrets.randbits(32) if options.seed is None else options.seed
        self.runners_up = 0  # how many of them a drafter should name; the planner sets it for trees
        self._options = options
        self._history = array("q", prompt[-REPEAT_WINDOW:])
        self._reply_start = len(self._history)

    def pick(self, logits: Floats) -> int:
        """The token for the next position."""
        scores = self._scores(logits, ())
        best = best_id(scores)
        top = float(scores[best])
        if self._options.temperature == 0 or top == np.inf:
            return best
        return draw(candidates(scores, top, self._options), self._key(0)).token

    def commit(self, token: int) -> None:
        """Add a token to the reply."""
        self._history.append(token)

    def guess(self, logits: Floats, pending: Sequence[int]) -> tuple[int, float]:
        """What `pick` would return after committing `pending`, and the chance that a similar model agrees.

        The chance is the model's own probability of the tokens that the options allow, times the
        winner's lead among them. When greedy, that is the softmax probability of the token.
        """
        scores = self._scores(logits, pending)
        best = best_id(scores)
        top = float(scores[best])
        if top == np.inf:
            return best, 1.0
        if self._options.temperature == 0:
            return best, _mass_of_best(scores, top, 1)
        allowed = candidates(scores, top, self._options)
        result = draw(allowed, self._key(len(pending)))
        count = int(np.count_nonzero(allowed.weights > NEGLIGIBLE))
        return result.token, result.lead(self._options.temperature) * _mass_of_best(scores, top, count)

    def guess_among(self, ranked: Sequence[tuple[int, float]], ahead: int) -> tuple[int, float]:
        """Like `guess`, `ahead` positions on, from a few (token, probability), likeliest first.

        It ignores penalties.
        """
        options, (best, top) = self._options, ranked[0]
        if options.temperature == 0:
            return best, top
        ranked = ranked[: options.top_k] if options.top_k > 0 else ranked
        tempered = [(chance / top) ** (1 / options.temperature) for _, chance in ranked]
        weights, mass, room = {}, 0.0, options.top_p * sum(tempered)
        for (token, chance), weight in zip(ranked, tempered, strict=True):
            weights[token], mass, room = weight, mass + chance, room - weight
            if room <= 0:
                break
        kept = {token: weight for token, weight in weights.items() if weight >= options.min_p}
        token, lead = draw_among(kept, self._key(ahead))
        return token, min(lead * mass, 1.0)

    def _key(self, ahead: int) -> str:
        return f"{self.seed:x}/{len(self._history) - self._reply_start + ahead}"

    def _scores(self, logits: Floats, pending: Sequence[int]) -> Floats:
        if not has_penalties(self._options):
            return logits
        history = np.array(self._history + array("q", pending), np.intp)
        return penalise(logits, history[-REPEAT_WINDOW:], history[self._reply_start :], self._options)


def _mass_of_best(scores: Floats, top: float, count: int) -> float:
    """The softmax probability of the `count` highest scores together."""
    near = scores >= np.float32(top - _NEAR)
    if count >= np.count_nonzero(near):
        return 1.0
    weights = np.exp(scores.compress(near) - np.float32(top))
    kept = 1.0 if count == 1 else float(np.partition(weights, -count)[-count:].sum())
    return min(kept / float(weights.sum()), 1.0)
