"""Learns the chance that a guess is accepted, from the confidence of every drafter that was asked."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from localspec.drafters.base import Guess

Features = dict[tuple[str, str], float]

# First weights for a drafter that backs a token ("for") or another one ("against"), and for its confidence.
_PRIOR = {"for": 0.0, "for_by": 0.8, "against": -0.7, "against_by": -0.3}
_PRIOR_VARIANCE = {"for": 1.0, "for_by": 0.15, "against": 0.5, "against_by": 0.1}
_LEAST_VARIANCE = 0.01  # of the prior's: weights keep following a change of subject


class Candidate(NamedTuple):
    token: int
    chance: float  # of being accepted, if every token before it is
    drafter: str  # its most confident backer
    features: Features


def _log_odds(probability: float) -> float:
    bounded = min(max(probability, 0.005), 0.995)
    return math.log(bounded / (1 - bounded))


class Calibration:
    """An online logistic regression. Each weight has a variance, so it moves fast until it is well known."""

    def __init__(self) -> None:
        self._weights: Features = {}
        self._variances: Features = {}

    def candidates(self, guesses: Mapping[str, Guess]) -> list[Candidate]:
        """Each token that some drafter guessed, likeliest first."""
        odds = {name: _log_odds(guess.confidence) for name, guess in guesses.items()}
        found: dict[int, Candidate] = {}
        for backer in sorted(odds, key=odds.__getitem__, reverse=True):
            token = guesses[backer].token
            if token in found:
                continue
            features: Features = {}
            for name, guess in guesses.items():
                side = "for" if guess.token == token else "against"
                features[name, side], features[name, side + "_by"] = 1.0, odds[name]
            found[token] = Candidate(token, self._chance(features), backer, features)
        return sorted(found.values(), key=lambda candidate: -candidate.chance)

    def learn(self, candidates: Iterable[Candidate], truth: int) -> None:
        for candidate in candidates:
            chance = self._chance(candidate.features)
            curvature = chance * (1 - chance)
            variances = {key: self._variances.get(key, _PRIOR_VARIANCE[key[1]]) for key in candidate.features}
            spread = sum(variances[key] * x * x for key, x in candidate.features.items())
            step = ((candidate.token == truth) - chance) / (1 + max(curvature, 0.05) * spread)
            for key, x in candidate.features.items():
                self._weights[key] = self._weights.get(key, _PRIOR[key[1]]) + variances[key] * x * step
                shrunk = variances[key] * (1 - variances[key] * curvature * x * x / (1 + curvature * spread))
                self._variances[key] = max(shrunk, _LEAST_VARIANCE * _PRIOR_VARIANCE[key[1]])

    def _chance(self, features: Features) -> float:
        score = sum(self._weights.get(key, _PRIOR[key[1]]) * x for key, x in features.items())
        return 1 / (1 + math.exp(-min(max(score, -30), 30)))
