"""The cost model: how long a pass takes, by its rows and its cached tokens."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Timing = tuple[int, int, float]  # rows, cached tokens, seconds

Experts = tuple[float, float]  # their share of what one row reads, and the share of them that it uses

# In units of a one-row pass, with spreads that are wide since CPUs and weight types differ. The first rows
# are priced low: a price that is too low corrects itself, and one that is too high is never paid.
_PRIOR, _PRIOR_SPREAD = np.array(
    [
        (1.0, 0.3),  # the base
        (0.25, 0.25),  # each extra row
        (-0.05, 0.07),  # what the second saves by overlapping with the wait for memory
        (-0.05, 0.06),  # and those up to the third,
        (-0.03, 0.06),  # the fourth,
        (0.0, 0.06),  # the fifth, which may start a second tile,
        (-0.02, 0.05),  # and the eighth
        (-0.03, 0.1),  # what each row past _BULK saves: those are a prompt's, and need no logits
        (0.1, 0.15),  # attention for each 1,000 cached tokens: once,
        (0.03, 0.04),  # and for each extra row
    ]
).T
TERMS = len(_PRIOR)
_BULK = 16
_NEW_EXPERTS = 0.5  # of those that rows would add if each chose alone: neighbours agree, and it errs low
_NOISE, _LEAST_NOISE, _NOISE_MEMORY = 0.08, 0.04, 32  # of one timing, relative to it; timings
_DRIFT = 0.01  # of the machine's speed from one pass to the next
_OUTLIER = 2.5  # standard deviations at which a timing is clipped: a stall says little about the next pass
_SHIFT = 3  # outliers in a row that mean a new speed, as when the threads or the machine's load have changed
_STORED_SPREAD = 0.4  # of the prior's, for the shape that an earlier process found


def _features(rows: int, cached: int) -> tuple[float, ...]:
    extra, length = rows - 1, (cached + (rows - 1) / 2) / 1000
    early = min(extra, 1), min(extra, 2), min(extra, 3), min(extra, 4), min(extra, 7)
    return 1.0, extra, *early, max(extra - _BULK, 0), length, extra * length


_BY_ROWS = np.array([_features(rows, 0)[:-2] for rows in range(1, _BULK + 3)])  # linear from there on


def _of_experts(share: float, used: float) -> NDArray[np.float64]:
    """The coefficients for the experts that further rows bring in, each of which must be read."""
    rows = np.arange(1, 2 * _BULK)
    added = _NEW_EXPERTS * share * ((1 - (1 - used) ** rows) / used - 1)
    fitted: NDArray[np.float64] = np.zeros(TERMS)
    features = np.array([_features(n, 0)[1:-2] for n in rows.tolist()])
    fitted[1:-2] = np.linalg.lstsq(features, added, rcond=None)[0]
    return fitted


class Costs:
    """A Kalman filter over a few coefficients, so that every timing informs every row count."""

    def __init__(
        self, one_row_seconds: float, timings: Iterable[Timing] = (), experts: Experts = (0, 1)
    ) -> None:
        self._start((_PRIOR + _of_experts(*experts)) * one_row_seconds, _PRIOR_SPREAD * one_row_seconds)
        self._noise = _NOISE**2  # a variance
        self._outliers = 0  # in a row; negative if they were too fast
        for timing in timings:
            self.observe(*timing)

    def _start(self, mean: NDArray[np.float64], spread: NDArray[np.float64]) -> None:
        self._mean = mean
        self._covariance = np.diag(spread**2) + np.outer(mean, mean) * _PRIOR_SPREAD[0] ** 2
        self._tabulate()

    def _tabulate(self) -> None:
        self._weights: list[float] = self._mean.tolist()
        self._by_rows: list[float] = (_BY_ROWS @ self._mean[:-2]).tolist()

    @property
    def shape(self) -> list[float]:
        """The coefficients after the base, as multiples of it."""
        return [weight / self.seconds(1, 0) for weight in self._weights[1:]]

    @property
    def surprised(self) -> bool:
        """Whether the last timing was an outlier."""
        return self._outliers != 0

    def restore(self, shape: Sequence[float]) -> None:
        """Start from an earlier process's shape, at the speed that this one has measured."""
        now = self.seconds(1, 0)
        self._start(np.array([1.0, *shape]) * now, _STORED_SPREAD * _PRIOR_SPREAD * now)

    def seconds(self, rows: int, cached: int) -> float:
        """Bounded below, since a price must stay positive however noisy the timings were."""
        table, weights, extra = self._by_rows, self._weights, rows - 1
        estimate = table[extra] if extra <= _BULK else table[-2] + (table[-1] - table[-2]) * (extra - _BULK)
        estimate += (cached + extra / 2) / 1000 * (weights[-2] + extra * weights[-1])
        return max(estimate, abs(weights[0]) / 4, 1e-9)

    def extra_row(self, rows: int, cached: int) -> float:
        """What one more row adds to a pass of `rows`. Never quite nothing."""
        now = self.seconds(rows, cached)
        return max(self.seconds(rows + 1, cached) - now, now / 100)

    def observe(self, rows: int, cached: int, seconds: float) -> None:
        x, expected, mean = np.array(_features(rows, cached)), self.seconds(rows, cached), self._mean
        error = seconds - float(x @ mean)
        covariance = self._covariance + _DRIFT**2 * np.outer(mean, mean)
        if abs(self._outliers) >= _SHIFT - 1:  # the speed may have changed, or the cost of a row
            change = min(abs(error) / expected, 1.0) ** 2
            covariance += change * np.outer(mean, mean)
            covariance[1, 1] += change * (mean[0] * _PRIOR_SPREAD[1]) ** 2
        covariance.flat[:: TERMS + 1] += _DRIFT**2 / 10 * mean**2
        gain = covariance @ x
        variance = float(x @ gain) + self._noise * expected**2
        limit = _OUTLIER * variance**0.5
        side = (error > limit) - (error < -limit)
        self._outliers = self._outliers + side if side * self._outliers > 0 else side
        error = min(max(error, -limit), limit)
        # Noise grows when errors exceed what the filter expected, and shrinks when they fall short of it.
        self._noise = max(self._noise * (1 + (error**2 / variance - 1) / _NOISE_MEMORY), _LEAST_NOISE**2)
        self._mean = mean + gain * (error / variance)
        self._covariance = covariance - np.outer(gain, gain / variance)
        self._tabulate()
