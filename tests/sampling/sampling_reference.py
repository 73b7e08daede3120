"""The definition of the sampling options, written plainly, and logits to try them on."""

from collections import Counter

import numpy as np

from localspec.config.options import RequestOptions


def options(**values) -> RequestOptions:
    return RequestOptions(**{"temperature": 1.0, "top_p": 1.0, "seed": 1, **values})


def realistic_logits(size, seed=0):
    """A broad low tail with a few dozen plausible tokens above it."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2.5, size)
    logits[rng.choice(size, 40, replace=False)] = 16 - 2 * np.log(np.arange(1, 41))
    return logits.astype(np.float32)


def probabilities(logits, chosen: RequestOptions, prompt=(), reply=()):
    scores = logits.astype(np.float64)
    for token in set([*prompt, *reply][-64:]):
        scores[token] *= 1 / chosen.repeat_penalty if scores[token] > 0 else chosen.repeat_penalty
    for token, count in Counter(reply).items():
        scores[token] -= count * chosen.frequency_penalty + chosen.presence_penalty
    order = np.argsort(-scores, kind="stable")[: 1 if chosen.temperature == 0 else chosen.top_k or None]
    weights = np.exp((scores[order] - scores.max()) / (chosen.temperature or 1))
    if chosen.top_p < 1:
        weights[weights.cumsum() - weights >= chosen.top_p * weights.sum()] = 0
    weights[weights < chosen.min_p] = 0
    result = np.zeros(len(logits))
    result[order] = weights / weights.sum()
    return result
