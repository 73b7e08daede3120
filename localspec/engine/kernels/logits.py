"""Ranking logits, and the sampler's exp, log and sums. NumPy's round differently from CPU to CPU."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from localspec.engine.kernels.binding import library
from localspec.engine.protocol import Logits

Ranked = list[tuple[int, float]]  # tokens with their probabilities, likeliest first


def likeliest(logits: Logits, count: int, far: float, of_all: bool = False) -> list[Ranked]:
    """Up to `count` tokens within `far` of each row's best logit, with probabilities among themselves.

    of_all: among all tokens that near. A row without a finite maximum has none.
    """
    logits = np.ascontiguousarray(logits, np.float32)
    rows, size = logits.shape
    ids, chances = (ctypes.c_int32 * (rows * count))(), (ctypes.c_float * (rows * count))()
    library().ls_likeliest(logits.ctypes.data, rows, size, count, far, of_all, ids, chances)
    pairs = list(zip(ids[:], chances[:], strict=True))
    return [[pair for pair in pairs[at : at + count] if pair[1]] for at in range(0, rows * count, count)]


def exponentials(scores: Logits, top: float, factor: float) -> Logits:
    """exp((scores - top) * factor), or 0 below e^-60. `top` is the highest score."""
    scores = np.ascontiguousarray(scores, np.float32)
    weights = np.empty_like(scores)
    library().ls_weigh(scores.ctypes.data, scores.size, top, factor, weights.ctypes.data)
    return weights


def sums(values: Logits, width: int) -> NDArray[np.float64]:
    """Of each `width` values, and of any that are left."""
    values, found = np.ascontiguousarray(values, np.float32), np.empty(-(-len(values) // width))
    library().ls_sums(values.ctypes.data, values.size, width, found.ctypes.data)
    return found


def total(values: Logits) -> float:
    return float(sums(values, len(values))[0])


def logarithms(values: NDArray[np.float64] | list[float]) -> NDArray[np.float64]:
    """Of positive numbers."""
    found = np.array(values, np.float64)
    library().ls_logs(found.ctypes.data, found.size)
    return found
