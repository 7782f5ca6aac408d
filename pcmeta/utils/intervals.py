"""95% confidence intervals of a median or a mean. NaN values, as of diverged seeds, are dropped."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.stats
from numpy.typing import ArrayLike

# The range of 5 values contains the median with probability 1 - 2**-4, which is under 95%.
MIN_SAMPLE_SIZE = 6
MEDIANS_CAPTION = (
    f"Medians over seeds, with 95% confidence intervals for {MIN_SAMPLE_SIZE} or more seeds."
)
_TAIL_PROBABILITY = 0.025
# A small sample often misses the tail of its population, so that its own skewness is too low or
# has the wrong sign. Each limit of a mean allows for this much more. It is the smallest
# integer that gives 95% coverage on a lognormal with sigma = 1, at every sample size.
_SKEWNESS_MARGIN = 3


class Estimate(NamedTuple):
    """A statistic, with the limits of its 95% confidence interval. What is unknown is NaN."""

    value: float
    low: float
    high: float

    def format_with_interval(self, format_spec: str) -> str:
        """Format each number by `format_spec`, as in `0.99 [0.98, 1.00]`, omitting NaN values."""
        if np.isnan(self.value):
            return "–"
        value, low, high = (format(number, format_spec) for number in self)
        return value if np.isnan(self.low) else f"{value} [{low}, {high}]"


def drop_nonfinite(values: ArrayLike) -> np.ndarray:
    """Return the finite entries of `values`, as a flat float array."""
    values = np.asarray(values, float)
    return values[np.isfinite(values)]


def drop_nan(values: ArrayLike) -> np.ndarray:
    """Return the entries of `values` that are not NaN, as a flat float array."""
    values = np.asarray(values, float)
    return values[~np.isnan(values)]


def estimate_statistic(values: ArrayLike, statistic: Callable = np.mean) -> Estimate:
    """Return `statistic` of `values`, with its 95% confidence interval.

    Args:
        values: Independent samples. An infinite one, such as a censored time, counts.
        statistic: `np.mean` or `np.median`.

    Returns:
        The estimate. Its limits are NaN for fewer than MIN_SAMPLE_SIZE values, and for a mean that
        is infinite.
    """
    compute_limits = {np.mean: _compute_mean_limits, np.median: _compute_median_limits}[statistic]
    values = drop_nan(values)
    value = statistic(values) if len(values) else np.nan
    if len(values) < MIN_SAMPLE_SIZE:
        return Estimate(value, np.nan, np.nan)
    return Estimate(value, *compute_limits(values))


def _compute_median_limits(values: np.ndarray) -> tuple[float, float]:
    """Return the order statistics that invert the sign test, which holds for any distribution."""
    rank = int(scipy.stats.binom.ppf(_TAIL_PROBABILITY, len(values), 0.5))
    ordered = np.sort(values)
    return ordered[rank - 1], ordered[-rank]


def _compute_mean_limits(values: np.ndarray) -> tuple[float, float]:
    """Return Student's interval, widened by the Cornish-Fisher term for skewness.

    Skewness g moves the quantile t of the studentised mean by g (2 t² + 1) / (6 √n). No interval
    of a mean holds for every distribution: use the median where rare outliers dominate.
    """
    if np.isinf(values).any():
        return np.nan, np.nan
    if np.ptp(values) == 0:
        return values[0], values[0]
    count, mean = len(values), values.mean()
    standard_error = values.std(ddof=1) / np.sqrt(count)
    skewness = np.mean(((values - mean) / values.std()) ** 3)
    quantile = scipy.stats.t.isf(_TAIL_PROBABILITY, count - 1)
    shift_per_skewness = (2 * quantile**2 + 1) / (6 * np.sqrt(count))
    below, above = (
        quantile + shift_per_skewness * (_SKEWNESS_MARGIN + max(tail_skewness, 0))
        for tail_skewness in (-skewness, skewness)
    )
    return mean - below * standard_error, mean + above * standard_error
