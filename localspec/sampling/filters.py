"""From logits to weights: penalties, temperature, top-k, top-p and min-p, in that order, and logprobs."""

import math
from typing import NamedTuple

import numpy as np

from localspec.config.options import RequestOptions
from localspec.engine import exponentials, logarithms, total
from localspec.sampling.ranking import Floats, Ids, best_id, top_ids, top_mask

REPEAT_WINDOW = 64

# Weights under e^-60 are 0. No draw is lucky enough to lift one to a win.
NEGLIGIBLE = 1e-30

_SPARSE = 16  # top-k lists its ids when it keeps at most a 16th of them, and otherwise zeroes the rest
_STRIDE = 61  # top-p estimates its cut from every 61st score,
_MARGIN = 40  # and sorts the scores within this many samples of the estimate


def has_penalties(options: RequestOptions) -> bool:
    return bool(options.repeat_penalty != 1 or options.frequency_penalty or options.presence_penalty)


def penalise(logits: Floats, recent: Ids, reply: Ids, options: RequestOptions) -> Floats:
    """A copy of `logits` with the penalties applied. Ids beyond a draft's smaller vocabulary are skipped."""
    scores = logits.copy()
    if options.repeat_penalty != 1:
        ids = recent[recent < len(scores)]
        seen = scores[ids].astype(np.float64)
        with np.errstate(over="ignore", under="ignore"):
            scores[ids] = np.where(seen > 0, seen / options.repeat_penalty, seen * options.repeat_penalty)
    if options.frequency_penalty or options.presence_penalty:
        ids, counts = np.unique(reply[reply < len(scores)], return_counts=True)
        scores[ids] -= counts * options.frequency_penalty + options.presence_penalty
    return scores


class Candidates(NamedTuple):
    """Probabilities relative to the best token's. Without `ids` there is one weight for every id."""

    weights: Floats
    ids: Ids | None


def weigh(scores: Floats, top: float, temperature: float = 1.0) -> Floats:
    """exp((scores - top) / temperature), as a new array."""
    return exponentials(scores, top, min(max(1 / temperature, 1e-30), 1e30))


def candidates(scores: Floats, top: float, options: RequestOptions) -> Candidates:
    """Apply the options to `scores`, whose highest value is `top`."""
    ids = None
    if 0 < options.top_k <= len(scores) // _SPARSE:
        ids = top_ids(scores, options.top_k)
        scores = scores[ids]
    weights = weigh(scores, top, options.temperature)
    if 0 < options.top_k < len(scores):
        weights *= top_mask(scores, options.top_k)
    if options.top_p < 1:
        weights, kept = _nucleus(scores, weights, top, options)
        if kept is not None:
            ids = kept if ids is None else ids[kept]
    if options.min_p > 0:
        weights *= weights >= np.float32(options.min_p)
    return Candidates(weights, ids)


def _nucleus(scores: Floats, weights: Floats, top: float, options: RequestOptions) -> Candidates:
    """Keep the fewest weights, from the best score down, that reach `top_p` of the total."""
    whole = total(weights)
    needed = max(options.top_p * whole, NEGLIGIBLE)
    for low, high in (_bracket(scores, weights, whole - needed), (-np.inf, np.inf)):
        between = scores >= low
        certain = None
        if high < top:
            above = scores > high
            certain = weights * above
            between ^= above
        start = 0.0 if certain is None else total(certain)
        ids = np.flatnonzero(between)
        doubtful = scores[ids]
        reached = weigh(np.sort(doubtful)[::-1], top, options.temperature).cumsum(dtype=np.float64)
        if 0 < needed - start <= reached[-1]:
            break
    ids = ids[top_mask(doubtful, min(int(reached.searchsorted(needed - start)) + 1, len(ids)))]
    if certain is None:
        return Candidates(weights[ids], ids)
    certain[ids] = weights[ids]
    return Candidates(certain, None)


def _bracket(scores: Floats, weights: Floats, spare: float) -> tuple[float, float]:
    """Two scores that very likely enclose the one below which the weights add up to `spare`."""
    sample = np.sort(scores[::_STRIDE])
    rank = int(np.sort(weights[::_STRIDE]).cumsum().searchsorted(spare / _STRIDE))
    low = float(sample[rank - _MARGIN]) if rank >= _MARGIN else -np.inf
    high = float(sample[rank + _MARGIN]) if rank + _MARGIN < len(sample) else np.inf
    return low, high


def top_logprobs(logits: Floats, token: int, n: int) -> tuple[float, list[tuple[int, float]]]:
    """The log-probability of `token`, and up to `n` possible tokens with theirs, likeliest first.

    They are the model's own, before penalties, temperature and filters.
    """
    top = float(logits[best_id(logits)])
    if top == math.inf:  # the infinite logits share all the probability
        return top_logprobs(np.where(logits == top, 0, -np.inf).astype(np.float32), token, n)
    log_total = logarithms([total(weigh(logits, top))]).item()
    ids = top_ids(logits, min(n, len(logits))).tolist() if n > 0 else []
    best = [(i, float(logits[i]) - top - log_total) for i in ids if logits[i] > -math.inf]
    return float(logits[token]) - top - log_total, sorted(best, key=lambda pair: -pair[1])
