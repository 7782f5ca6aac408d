"""Measures of convergence, computed from learning curves."""

import numpy as np
import pandas as pd

_MIN_CONVERGED_SCORE = 0.1
_MAX_CONVERGED_GROWTH = 1.02  # the factor by which the score may grow in the last third
_CROSSING_COLUMNS = ["steps", "lower_bound", "spacing"]


def is_still_improving(curves: pd.DataFrame) -> bool:
    """Return whether one agent's `curves` on one task have not converged.

    They have not if the final mean score is under 0.1, or grew by more than 2% in the last third
    of training.
    """
    mean_scores = curves.groupby("updates").score.mean()
    if mean_scores.empty:
        return False
    final_score = mean_scores.iloc[-1]
    earlier_score = mean_scores.loc[: mean_scores.index[-1] * 2 / 3].iloc[-1]
    return bool(
        final_score < _MIN_CONVERGED_SCORE or final_score > _MAX_CONVERGED_GROWTH * earlier_score
    )


def steps_to(curves: pd.DataFrame, score: float) -> pd.Series:
    """Return the environment steps at which each seed first reached `score`.

    The score is interpolated linearly between evaluations.

    Args:
        curves: A table such as `Run.curves()` or `Grid.curves()` returns.
        score: The normalised return to reach, where 0 is random play and 1 is Bayes-optimal.

    Returns:
        Environment steps, indexed by whichever of setting, task, agent and seed `curves` has.
        A seed that never reached the score is inf, so that a median counts it as the slowest.
        Diverged seeds are NaN.
    """
    return find_score_crossings(curves, score).steps.rename("env_steps")


def find_score_crossings(curves: pd.DataFrame, score: float) -> pd.DataFrame:
    """Find where each seed's learning curve first crosses `score`.

    Args:
        curves: A table with the columns `seed`, `env_steps` and `score`.
        score: The score to reach.

    Returns:
        A row per seed, with the interpolated `steps`, a `lower_bound` on them, and the `spacing` of
        the two evaluations around the crossing. A seed that never crosses is right-censored: its
        `steps` are inf, its `lower_bound` is its last step, and its `spacing` is NaN.
    """
    if curves.empty:
        return pd.DataFrame(columns=_CROSSING_COLUMNS, dtype=float)
    keys = [name for name in ("setting", "task", "agent", "seed") if name in curves]
    return curves.groupby(keys)[["env_steps", "score"]].apply(_find_crossing, score)


def _find_crossing(seed_curve: pd.DataFrame, score: float) -> pd.Series:
    steps, scores = seed_curve.sort_values("env_steps").to_numpy(float).T
    if np.isnan(scores).any():
        return pd.Series(np.nan, _CROSSING_COLUMNS)
    index = np.argmax(scores >= score)
    if scores[index] < score:
        return pd.Series([np.inf, steps[-1], np.nan], _CROSSING_COLUMNS)
    bracket = [max(index - 1, 0), index]
    crossing = np.interp(score, scores[bracket], steps[bracket])
    return pd.Series([crossing, crossing, np.ptp(steps[bracket])], _CROSSING_COLUMNS)
