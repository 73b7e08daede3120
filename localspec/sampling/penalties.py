"""Lowers the scores of tokens that have already appeared."""

import numpy as np

from localspec.config.request import RequestOptions
from localspec.sampling.ranking import Floats, Ids

REPEAT_WINDOW = 64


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
