"""Statistics of the dissimilarities over seeds."""

import numpy as np
import pandas as pd

from pcmeta.similarity.dissimilarity import MEASURES
from pcmeta.utils.intervals import estimate_statistic

CONTEXT_COLUMNS = ["task", "reference", "stage", "direction"]
_STATISTIC_COLUMNS = ["seeds", "sem", "mean", "median", "median_low", "median_high"]


def melt_measures(table: pd.DataFrame) -> pd.DataFrame:
    """Convert `table` to long form, with the columns `measure` and `value`, and drop NaN values."""
    id_columns = [*CONTEXT_COLUMNS, "agent", "state"]
    return table.melt(id_columns, [*MEASURES, "d_s_raw"], "measure").dropna()


def aggregate_over_seeds(table: pd.DataFrame) -> pd.DataFrame:
    """Compute each measure's mean and SEM, and its median with a 95% confidence interval.

    The mean has no interval, because one outlying seed can dominate it.

    Args:
        table: The dissimilarities, with a row per seed.

    Returns:
        The rows of dissimilarity_statistics.csv.
    """
    key_columns = [*CONTEXT_COLUMNS, "measure", "agent", "state"]
    rows = [
        (*key, len(values), values.sem(), values.mean(), *estimate_statistic(values, np.median))
        for key, values in melt_measures(table).groupby(key_columns, sort=False).value
    ]
    return pd.DataFrame(rows, columns=[*key_columns, *_STATISTIC_COLUMNS])
