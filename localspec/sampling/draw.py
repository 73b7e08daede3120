"""Draws a token with random numbers that depend on a key and on nothing else.

Each entrant's weight is divided by its own exponential random number and the largest result wins. That is
the Gumbel-max trick: the winner follows the weights, and two models with similar weights and the same key
usually have the same winner. One race among buckets of ids, then one inside the winning bucket, need about
850 random numbers for 150,000 tokens.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from localspec.sampling.filters import NEGLIGIBLE, Candidates

BUCKET = 256  # changing this changes every seeded reply

Doubles = NDArray[np.float64]


class Draw(NamedTuple):
    token: int
    races: tuple[Doubles, Doubles]

    def lead(self, temperature: float) -> float:
        """How clearly the token won, from 0 to 1: its softmax share of logit + temperature * Gumbel."""
        share = 1.0
        for race in self.races:
            with np.errstate(under="ignore"):
                share /= float(((race[race > 0] / race.max()) ** temperature).sum())
        return share


def draw(candidates: Candidates, key: str) -> Draw:
    weights, ids = candidates
    if ids is None:
        buckets = _race(np.add.reduceat(weights, np.arange(0, len(weights), BUCKET)), key)
        first = int(buckets.argmax()) * BUCKET
        inside = weights[first : first + BUCKET]
    else:
        buckets = _race(np.bincount(ids // BUCKET, weights), key)
        first = int(buckets.argmax()) * BUCKET
        start, end = ids.searchsorted((first, first + BUCKET))
        inside = np.zeros(BUCKET, np.float32)
        inside[ids[start:end] - first] = weights[start:end]
    tokens = _race(inside, f"{key}/{first}")
    return Draw(first + int(tokens.argmax()), (buckets, tokens))


def draw_among(weights: dict[int, float], key: str) -> tuple[int, float]:
    """`draw` for a handful of tokens, at a fraction of its cost, and the winner's share of both races."""
    buckets: dict[int, float] = {}
    for token, weight in weights.items():
        buckets[token // BUCKET] = buckets.get(token // BUCKET, 0.0) + weight
    bucket, lead = _small_race(buckets, key)
    first = bucket * BUCKET
    inside = {token - first: weight for token, weight in weights.items() if token // BUCKET == bucket}
    offset, inner_lead = _small_race(inside, f"{key}/{first}")
    return first + offset, lead * inner_lead


def _small_race(weights: dict[int, float], key: str) -> tuple[int, float]:
    if len(weights) == 1:
        return next(iter(weights)), 1.0
    bits = hashlib.shake_128(key.encode()).digest(8 * max(weights) + 8)
    speeds = {}
    for at, weight in weights.items():
        uniform = ((int.from_bytes(bits[8 * at : 8 * at + 8], "little") >> 12) + 0.5) * 2.0**-52
        speeds[at] = weight / -math.log(uniform)
    winner = max(speeds, key=speeds.__getitem__)
    return winner, speeds[winner] / sum(speeds.values())


def _race(weights: NDArray[np.generic], key: str) -> Doubles:
    # A longer SHAKE digest extends a shorter one, so vocabularies of different sizes share their numbers.
    bits = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * len(weights)), "<u8")
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    speeds = weights.astype(np.float64)
    speeds[speeds < NEGLIGIBLE] = 0
    speeds /= -np.log(uniform)
    return speeds
