"""Log-probabilities of the model itself, before penalties, temperature and filters."""

import math

import numpy as np

from localspec.sampling.filters import weigh
from localspec.sampling.ranking import Floats, best_id, top_ids


def top_logprobs(logits: Floats, token: int, n: int) -> tuple[float, list[tuple[int, float]]]:
    """The log-probability of `token`, and up to `n` possible tokens with theirs, likeliest first."""
    top = float(logits[best_id(logits)])
    if top == math.inf:  # the infinite logits share all the probability
        return top_logprobs(np.where(logits == top, 0, -np.inf).astype(np.float32), token, n)
    log_total = math.log(weigh(logits, top).sum())
    ids = top_ids(logits, min(n, len(logits))).tolist() if n > 0 else []
    best = [(i, float(logits[i]) - top - log_total) for i in ids if logits[i] > -math.inf]
    return float(logits[token]) - top - log_total, sorted(best, key=lambda pair: -pair[1])
