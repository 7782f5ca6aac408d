"""Detection of seeds that fall into two clusters, in which case their mean describes neither."""

import numpy as np
from numpy.typing import ArrayLike

from pcmeta.utils.intervals import drop_nonfinite

_MIN_CLUSTER_FRACTION = 0.1  # a cluster also needs at least two values
_MIN_GAP_RATIO = 3  # between the nearest values of the two clusters
_MIN_MEDIAN_RATIO = 10  # between the medians of the two clusters


def find_bimodal_split(
    values: ArrayLike, resolution: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Split `values` into two clusters at the widest gap on a log scale.

    Args:
        values: One value per seed. Those that are not finite are dropped.
        resolution: A positive number, below which all values count as equal.

    Returns:
        The lower and the upper cluster, or None if they are too small or too close.
    """
    values = np.sort(drop_nonfinite(values))
    clipped = np.maximum(values, resolution)
    min_size = max(2, round(_MIN_CLUSTER_FRACTION * len(values)))
    candidates = np.arange(min_size, len(values) - min_size + 1)
    if not len(candidates):
        return None
    gap_ratios = clipped[candidates] / clipped[candidates - 1]
    split_index = candidates[gap_ratios.argmax()]
    median_ratio = np.median(clipped[split_index:]) / np.median(clipped[:split_index])
    if gap_ratios.max() >= _MIN_GAP_RATIO and median_ratio >= _MIN_MEDIAN_RATIO:
        return values[:split_index], values[split_index:]
    return None
