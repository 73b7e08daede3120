"""The best few tokens of each row of logits."""

import ctypes

import numpy as np

from localspec.engine.kernels.binding import library
from localspec.engine.protocol import Logits

Ranked = list[tuple[int, float]]  # tokens with their probabilities, likeliest first


def likeliest(logits: Logits, count: int, far: float) -> list[Ranked]:
    """Up to `count` tokens within `far` of each row's best logit, with probabilities among themselves.

    A row without a finite maximum has none.
    """
    logits = np.ascontiguousarray(logits, np.float32)
    rows, size = logits.shape
    ids, chances = (ctypes.c_int32 * (rows * count))(), (ctypes.c_float * (rows * count))()
    library().ls_likeliest(logits.ctypes.data, rows, size, count, far, ids, chances)
    pairs = list(zip(ids[:], chances[:], strict=True))
    return [[pair for pair in pairs[at : at + count] if pair[1]] for at in range(0, rows * count, count)]
