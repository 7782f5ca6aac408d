"""Compare fitted models by BIC and by held-out log-likelihood."""

import numpy as np
import pandas as pd

from pcmeta.choices.fitting.model import AT_BOUND_COLUMN, FIT_COLUMNS
from pcmeta.errors import check_input
from pcmeta.utils.intervals import Estimate, estimate_statistic

BIC_TIE_TOLERANCE = 1e-6  # a smaller difference is a rounding error
_METRICS = ("bic_above_best", "held_out_per_trial")


def rank_models(fits: pd.DataFrame) -> pd.DataFrame:
    """Rank models by their mean BIC over subjects, as `pcmeta fit` prints them.

    Args:
        fits: The result of `fit`, or its rows for some of the subjects or models.

    Returns:
        A row for each `model`, the best first. `best_for` counts the subjects for which it has the
        lowest BIC, ties included. `bic_above_best` is its BIC minus the first model's (ΔBIC), and
        `held_out_per_trial` its held-out log-likelihood per trial. Both are means over subjects,
        with 95% confidence intervals in the columns that end in `_low` and `_high`. `at_bound`
        counts the subjects with a parameter at a bound.

    Raises:
        PcmetaError: If `fits` does not have exactly one row for each subject and model.
    """
    rows = []
    for model, model_fits in compute_subject_metrics(fits).groupby("model", sort=False):
        row = {"model": model, "best_for": model_fits.is_best.sum()}
        for metric in _METRICS:
            mean = _estimate_mean(model_fits[metric])
            row |= {metric: mean.value, f"{metric}_low": mean.low, f"{metric}_high": mean.high}
        if AT_BOUND_COLUMN in model_fits:
            # `pandas.read_csv` turns "" into NaN.
            row[AT_BOUND_COLUMN] = (model_fits[AT_BOUND_COLUMN].dropna() != "").sum()
        rows.append(row)
    return pd.DataFrame(rows)


def compute_subject_metrics(fits: pd.DataFrame) -> pd.DataFrame:
    """Sort `fits` by mean BIC, and add `is_best`, `bic_above_best` and `held_out_per_trial`."""
    check_input(
        isinstance(fits, pd.DataFrame) and len(fits) and set(FIT_COLUMNS) <= set(fits.columns),
        f"fits must be a non-empty result of fit, with the columns {', '.join(FIT_COLUMNS)}",
    )
    counts = pd.crosstab(fits.subject.to_numpy(), fits.model.to_numpy())
    check_input((counts == 1).all(axis=None), "fits must have one row for each subject and model")
    mean_bic = fits.groupby("model").bic.transform("mean").to_numpy()
    order = np.argsort(np.round(mean_bic / BIC_TIE_TOLERANCE), kind="stable")
    ranked = fits.iloc[order].reset_index(drop=True)
    bic_by_subject = ranked.groupby("subject").bic
    return ranked.assign(
        is_best=ranked.bic < bic_by_subject.transform("min") + BIC_TIE_TOLERANCE,
        bic_above_best=ranked.bic - bic_by_subject.transform("first"),
        held_out_per_trial=ranked.held_out_log_likelihood / ranked.trials,
    )


def _estimate_mean(values: pd.Series) -> Estimate:
    # An impossible held-out choice must make the mean −∞. `estimate_statistic` would drop it.
    if np.isneginf(values).any():
        return Estimate(-np.inf, np.nan, np.nan)
    return estimate_statistic(values)
