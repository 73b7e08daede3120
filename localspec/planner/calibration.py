"""The acceptance model: the chance that a guess is accepted, given every drafter's confidence."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from localspec.drafters.base import Guess

# A weight's key is a drafter's name, its role, and one of four terms: a constant and the log-odds of its
# confidence when it backs the token, and the same two when it backs another.
Features = dict[tuple[str, str, int], float]

# The prior of each role's four weights, fitted to SmolLM2's greedy replies to the built-in prompts.
_PRIOR = {
    "free": (0.3, 1.25, -2.5, -0.6),
    "free beside costly": (0.3, 0.9, -0.85, -0.35),
    "costly": (0.35, 0.95, -2.3, -0.45),
    "grammar": (1.0, 1.0, -1.5, -1.0),
    "runner-up": (-0.2, 1.0, 0.0, 0.0),
}
_PRIOR_VARIANCE = (3.0, 0.1, 0.5, 0.1)  # a new drafter's bias is far less certain than its slope
_LEAST_VARIANCE = 0.01  # of the prior's: weights keep following a change of subject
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


class Calibration:
    """An online logistic regression. Each weight has a variance, so it moves fast until it is well known."""

    def __init__(self) -> None:
        self._weights: Features = {}
        self._variances: Features = {}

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
                term = 0 if guess.token == token else 2
                features[name, role, term], features[name, role, term + 1] = share, share * odds[name]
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
        for candidate in candidates:
            chance = self._chance(candidate.features)
            curvature = chance * (1 - chance)
            variances = {key: self._variances.get(key, _PRIOR_VARIANCE[key[2]]) for key in candidate.features}
            spread = sum(variances[key] * x * x for key, x in candidate.features.items())
            step = ((candidate.token == truth) - chance) / (1 + max(curvature, _LEAST_CURVATURE) * spread)
            for key, x in candidate.features.items():
                self._weights[key] = self._weight(key) + variances[key] * x * step
                shrunk = variances[key] * (1 - variances[key] * curvature * x * x / (1 + curvature * spread))
                self._variances[key] = max(shrunk, _LEAST_VARIANCE * _PRIOR_VARIANCE[key[2]])

    def _weight(self, key: tuple[str, str, int]) -> float:
        return self._weights.get(key, _PRIOR[key[1]][key[2]])

    def _chance(self, features: Features) -> float:
        return sigmoid(sum(self._weight(key) * x for key, x in features.items()))

    def trust(self, costly: str) -> float:
        """The log-odds by which a fairly sure guess of this drafter has proved better than was assumed."""
        changes = (self._weight((costly, "costly", term)) - _PRIOR["costly"][term] for term in (0, 1))
        return sum(change * x for change, x in zip(changes, (1.0, _SURE_ODDS), strict=True))
