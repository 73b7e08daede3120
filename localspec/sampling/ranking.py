"""Finds the highest scores of a whole vocabulary without sorting it. The lower id wins a tie."""

import numpy as np
from numpy.typing import NDArray

from localspec.errors import EngineError

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

_GROUPS = 2048


def best_id(scores: Floats) -> int:
    """The id of the highest score, after checking that the scores can be used."""
    best = int(scores.argmax())  # the first NaN, if there is one
    if np.isnan(scores[best]):
        raise EngineError("The model's logits contain NaN. Its file may be damaged, or its settings wrong.")
    if scores[best] == -np.inf:
        raise EngineError("No token can come next: every logit is minus infinity.")
    return best


def top_ids(scores: Floats, count: int) -> Ids:
    """The ids of the `count` highest scores, in order of id. `count` is between 1 and the size."""
    if 4 * count <= _GROUPS < len(scores):
        # At least `count` scores reach the count-th highest maximum of some groups, and few others do.
        maxima = scores[: len(scores) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
        ids = np.flatnonzero(scores >= np.partition(maxima, -count)[-count])
        return ids[top_mask(scores[ids], count)]
    return np.flatnonzero(top_mask(scores, count))


def top_mask(scores: Floats, count: int) -> NDArray[np.bool_]:
    """True at the `count` highest scores."""
    lowest = np.partition(scores, -count)[-count]
    keep: NDArray[np.bool_] = scores >= lowest
    if surplus := np.count_nonzero(keep) - count:
        keep[np.flatnonzero(scores == lowest)[-surplus:]] = False
    return keep
