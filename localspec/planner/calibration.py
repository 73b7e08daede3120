"""The acceptance model: the chance that a guess is accepted, given every drafter's confidence."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from localspec.drafters.base import Guess

# A weight's key is a drafter's name, its role, and one of six terms. They are a constant and the log-odds of
# a confidence: when it backs the token, when it backs another, and when the token is one of its runners-up.
Key = tuple[str, str, int]
Features = dict[Key, float]

# The priors of a drafter that has none of its own, by role.
ROLE_PRIORS = {
    "free": (0.3, 1.25, -2.5, -0.6, -0.5, 0.6),
    "free beside costly": (0.3, 0.9, -0.85, -0.35, 0.0, 0.3),
    "costly": (0.35, 0.95, -2.3, -0.45, -0.3, 0.7),
    "grammar": (1.0, 1.0, -1.5, -1.0, 0.0, 0.0),
    "runner-up": (-0.2, 1.0, 0.0, 0.0, 0.0, 0.0),
}
# From `benchmarks/replay fit`, by drafter and role.
_FITTED: dict[tuple[str, str], tuple[float, ...]] = {
    ("ngram", "free"): (0.44, 1.13, -2.79, -0.56, -0.5, 0.6),
    ("recycle", "free"): (0.36, 1.37, -2.21, -0.71, -0.65, 0.69),
    ("recycle", "runner-up"): (-0.12, 1.0, 0.0, 0.0, 0.0, 0.0),
    ("suffix", "free"): (0.27, 1.25, -2.56, -0.64, -0.47, 0.6),
    ("suffix", "runner-up"): (-1.28, 0.95, 0.0, 0.0, 0.0, 0.0),
}
PRIOR_VARIANCE = (3.0, 0.1, 0.5, 0.1, 0.5, 0.1)  # a new drafter's bias is far less certain than its slope
_FITTED_VARIANCE = 0.25  # of that, for a fitted prior
_LEAST_VARIANCE = 0.01  # of the prior's: weights keep following a change of subject
_STORED_VARIANCE = 0.1  # of the prior's, added to a stored one
_LEAST_CURVATURE = 0.05  # bounds the step after a near-certain guess turns out wrong
_SURE_ODDS = 2.0  # log-odds of a confidence of 0.88: trust is read where a guess would be drafted


class Candidate(NamedTuple):
    """A token that some drafter guessed."""

    token: int
    chance: float  # of being accepted, if every token before it is
    drafter: str  # its most confident backer
    features: Features


def log_odds(probability: float) -> float:
    """Bounded, so that a drafter that claims certainty can still be outvoted."""
    bounded = min(max(probability, 0.005), 0.995)
    return math.log(bounded / (1 - bounded))


def sigmoid(odds: float) -> float:
    return 1 / (1 + math.exp(-min(max(odds, -30), 30)))


def prior(key: Key) -> float:
    return _FITTED.get(key[:2], ROLE_PRIORS[key[1]])[key[2]]


def _prior_variance(key: Key) -> float:
    return PRIOR_VARIANCE[key[2]] * (_FITTED_VARIANCE if key[:2] in _FITTED else 1.0)


class Calibration:
    """An online logistic regression. Each weight has a variance, so it moves fast until it is well known."""

    def __init__(self) -> None:
        self.weights: Features = {}
        self.variances: Features = {}

    def restore(self, key: Key, weight: float, variance: float) -> None:
        """What an earlier process learned. Its subjects were others, so some doubt returns."""
        if key[1] in ROLE_PRIORS:
            most = _prior_variance(key)
            self.weights[key], self.variances[key] = weight, min(variance + _STORED_VARIANCE * most, most)

    def candidates(self, guesses: Mapping[str, Guess], costly: str | None = None) -> list[Candidate]:
        """Each token that some drafter guessed, likeliest first. `costly` names the one that ran a model.

        The free drafters see much the same evidence, so they share one vote.
        """
        voters = len(guesses) - bool(costly) - ("grammar" in guesses)
        free = "free beside costly" if costly else "free", 1 / max(voters, 1)
        roles = {"grammar": ("grammar", 1.0), costly: ("costly", 1.0)}
        odds = {name: log_odds(guess.confidence) for name, guess in guesses.items()}
        found: dict[int, Candidate] = {}
        for backer in sorted(odds, key=odds.__getitem__, reverse=True):
            token = guesses[backer].token
            if token in found:
                continue
            features: Features = {}
            for name, guess in guesses.items():
                role, share = roles.get(name, free)
                term, x = 0 if guess.token == token else 2, odds[name]
                for other, confidence in guess.others:
                    if other == token:
                        term, x = 4, log_odds(confidence)
                features[name, role, term], features[name, role, term + 1] = share, share * x
            found[token] = Candidate(token, self._chance(features), backer, features)
        left = max(1 - sum(candidate.chance for candidate in found.values()), 0.01)
        for name in sorted(guesses, key=lambda name: name != costly):
            guess = guesses[name]
            for token, confidence in guess.others:
                if token not in found:  # it gets its share of what the first guesses leave
                    share = min(confidence / max(1 - guess.confidence, 1e-6), 1.0)
                    features = {(name, "runner-up", 0): 1.0, (name, "runner-up", 1): log_odds(left * share)}
                    found[token] = Candidate(token, self._chance(features), name, features)
        return sorted(found.values(), key=lambda candidate: -candidate.chance)

    def learn(self, candidates: Iterable[Candidate], truth: int) -> None:
        weights, variances = self.weights, self.variances
        for token, _, _, features in candidates:
            chance = self._chance(features)
            curvature = chance * (1 - chance)
            spread = sum([variances[key] * x * x for key, x in features.items()])
            step = ((token == truth) - chance) / (1 + max(curvature, _LEAST_CURVATURE) * spread)
            shrink = curvature / (1 + curvature * spread)
            for key, x in features.items():
                variance = variances[key]
                weights[key] += variance * x * step
                shrunk = variance * (1 - variance * shrink * x * x)
                variances[key] = max(shrunk, _LEAST_VARIANCE * PRIOR_VARIANCE[key[2]])

    def _chance(self, features: Features) -> float:
        weights, odds = self.weights, 0.0
        for key, x in features.items():
            if key not in weights:
                weights[key], self.variances[key] = prior(key), _prior_variance(key)
            odds += weights[key] * x
        return sigmoid(odds)

    def trust(self, costly: str) -> float:
        """The log-odds by which a fairly sure guess of this drafter has proved better than was assumed."""
        keys = {(costly, "costly", 0): 1.0, (costly, "costly", 1): _SURE_ODDS}
        return sum((self.weights[key] - prior(key)) * x for key, x in keys.items() if key in self.weights)
