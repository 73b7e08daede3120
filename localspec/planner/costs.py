"""The cost model: how long a pass takes, by its rows and its cached tokens."""

from collections.abc import Iterable
from operator import mul

import numpy as np
from numpy.typing import NDArray

Timing = tuple[int, int, float]  # rows, cached tokens, seconds

# In units of a one-row pass: the base, each extra row, what rows up to the second, fourth and sixth save by
# overlapping with the wait for memory, and attention for each 1,000 cached tokens: once, and for each row.
_PRIOR = np.array([1.0, 0.25, -0.07, -0.04, -0.03, 0.1, 0.03])
_PRIOR_SPREAD = np.array([0.3, 0.2, 0.1, 0.06, 0.05, 0.15, 0.04])  # wide, since CPUs and weight types differ
_NOISE = 0.08  # of one timing, relative to it
_DRIFT = 0.01  # of the machine's speed from one pass to the next
_OUTLIER = 3  # standard deviations at which a timing is clipped: a stall says little about the next pass


def _features(rows: int, cached: int) -> tuple[float, ...]:
    extra, length = rows - 1, (cached + (rows - 1) / 2) / 1000
    return 1.0, extra, min(extra, 1), min(extra, 3), min(extra, 5), length, extra * length


class Costs:
    """A Kalman filter over a few coefficients, so that every timing informs every row count."""

    def __init__(self, one_row_seconds: float, timings: Iterable[Timing] = ()) -> None:
        self._mean: NDArray[np.float64] = _PRIOR * one_row_seconds
        self._covariance = np.diag((_PRIOR_SPREAD * one_row_seconds) ** 2)
        self._weights: list[float] = self._mean.tolist()
        for timing in timings:
            self.observe(*timing)

    def seconds(self, rows: int, cached: int) -> float:
        """Bounded below, since a price must stay positive however noisy the timings were."""
        estimate: float = sum(map(mul, self._weights, _features(rows, cached)))
        return max(estimate, abs(self._weights[0]) / 4, 1e-9)

    def extra_row(self, rows: int, cached: int) -> float:
        """What one more row adds to a pass of `rows`. Never quite nothing."""
        now = self.seconds(rows, cached)
        return max(self.seconds(rows + 1, cached) - now, now / 100)

    def observe(self, rows: int, cached: int, seconds: float) -> None:
        x, expected = np.array(_features(rows, cached)), self.seconds(rows, cached)
        mean = self._mean
        covariance = self._covariance + _DRIFT**2 * (np.outer(mean, mean) + np.diag(mean**2) / 10)
        gain = covariance @ x
        variance = x @ gain + (_NOISE * expected) ** 2
        limit = _OUTLIER * variance**0.5
        self._mean = mean + gain * min(max(seconds - x @ mean, -limit), limit) / variance
        self._covariance = covariance - np.outer(gain, gain) / variance
        self._weights = self._mean.tolist()
