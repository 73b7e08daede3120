"""Draws a token with random numbers that depend on a key and on nothing else.

Each entrant's weight is divided by its own exponential random number and the largest result wins. That is
the Gumbel-max trick: the winner follows the weights, and two models with similar weights and the same key
usually have the same winner. One race among buckets of ids, then one inside the winning bucket, need about
850 random numbers for 150,000 tokens.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from localspec.engine import logarithms, sums
from localspec.sampling.filters import NEGLIGIBLE, Candidates

BUCKET = 256  # changing this changes every seeded reply

Doubles = NDArray[np.float64]
Ranked = list[tuple[int, float]]  # tokens with their chances, likeliest first


def draw(candidates: Candidates, key: str) -> int:
    first = int(_race(_bucket_weights(candidates), key).argmax()) * BUCKET
    return first + int(_race_inside(candidates, first, key).argmax())


def standings(candidates: Candidates, key: str, temperature: float, count: int) -> Ranked:
    """The token that `draw` returns and its nearest rivals, up to `count` in all.

    Each comes with how well it ran, from 0 to 1: its softmax share of logit + temperature * Gumbel.
    """
    found: Ranked = []
    for bucket, share in _leaders(_race(_bucket_weights(candidates), key), temperature, count):
        if len(found) >= count and share <= sorted(chance for _, chance in found)[-count]:
            break
        inside = _leaders(_race_inside(candidates, bucket * BUCKET, key), temperature, count)
        found += [(bucket * BUCKET + offset, share * inner) for offset, inner in inside]
    return _winner_first(found, count)


def standings_among(weights: dict[int, float], key: str, count: int) -> Ranked:
    """`standings` for a handful of tokens, at a fraction of its cost, with their shares of both races."""
    buckets: dict[int, float] = {}
    for token, weight in weights.items():
        buckets[token // BUCKET] = buckets.get(token // BUCKET, 0.0) + weight
    found: Ranked = []
    for bucket, share in _small_race(buckets, key)[:count]:
        first = bucket * BUCKET
        inside = {token - first: weight for token, weight in weights.items() if token // BUCKET == bucket}
        found += [(first + offset, share * inner) for offset, inner in _small_race(inside, f"{key}/{first}")]
    return _winner_first(found, count)


def _winner_first(found: Ranked, count: int) -> Ranked:
    """A narrow winner inside its bucket can have a smaller share than a rival that had a bucket to itself."""
    rivals = sorted(found[1:], key=lambda pair: -pair[1])[: count - 1]
    return [found[0], *((token, min(share, found[0][1])) for token, share in rivals)]


def _leaders(speeds: Doubles, temperature: float, count: int) -> Ranked:
    running = (speeds > 0).nonzero()[0]
    if len(running) == 1:
        return [(running.item(0), 1.0)]
    speeds = speeds[running]
    with np.errstate(under="ignore"):
        shares = (speeds / speeds.max()) ** temperature
    total = float(shares.sum())
    order = [speeds.argmax()] if count == 1 else np.argsort(-speeds, kind="stable")[:count]
    return [(running.item(at), shares.item(at) / total) for at in order]


def _bucket_weights(candidates: Candidates) -> NDArray[np.generic]:
    weights, ids = candidates
    if ids is None:
        return sums(weights, BUCKET)
    return np.bincount(ids // BUCKET, weights)


def _race_inside(candidates: Candidates, first: int, key: str) -> Doubles:
    weights, ids = candidates
    if ids is None:
        inside = weights[first : first + BUCKET]
    else:
        start, end = ids.searchsorted((first, first + BUCKET))
        inside = np.zeros(BUCKET, np.float32)
        inside[ids[start:end] - first] = weights[start:end]
        if end - start == 1:  # no race to run
            return inside.astype(np.float64)
    return _race(inside, f"{key}/{first}")


def _small_race(weights: dict[int, float], key: str) -> Ranked:
    if len(weights) == 1:
        return [(next(iter(weights)), 1.0)]
    bits = hashlib.shake_128(key.encode()).digest(8 * max(weights) + 8)
    speeds = {}
    for at, weight in weights.items():
        uniform = ((int.from_bytes(bits[8 * at : 8 * at + 8], "little") >> 12) + 0.5) * 2.0**-52
        speeds[at] = weight / -math.log(uniform)
    total = sum(speeds.values())
    return [(at, speeds[at] / total) for at in sorted(speeds, key=speeds.__getitem__, reverse=True)]


def _race(weights: NDArray[np.generic], key: str) -> Doubles:
    # A longer SHAKE digest extends a shorter one, so vocabularies of different sizes share their numbers.
    bits = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * len(weights)), "<u8")
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    speeds = weights.astype(np.float64)
    speeds[speeds < NEGLIGIBLE] = 0
    speeds /= -logarithms(uniform)
    return speeds
