"""Regret and dissimilarities at each saved checkpoint, and the steps at which each one falls."""

import numpy as np
import pandas as pd

from pcmeta.similarity.dissimilarity import DIRECTIONS, MEASURES
from pcmeta.similarity.results import TRACKED_HISTORIES, ComparisonResults
from pcmeta.storage.runs import Run
from pcmeta.utils.intervals import estimate_statistic

ONSET_FRACTION = 0.9  # of its total decrease, that a measure has completed at its onset
_MIN_RELATIVE_DECREASE = 0.5  # a measure that decreases by less has no onset
_SEED_COLUMNS = ["task", "agent", "seed"]
_CURVE_COLUMNS = ["env_steps", "regret"]
_CHECKPOINT_COLUMNS = [
    *_SEED_COLUMNS,
    "updates",
    *_CURVE_COLUMNS,
    *("direction", "mapper", *MEASURES, "d_o_bound", "d_q_bound"),
]
_ONSET_COLUMNS = [
    *("task", "agent", "direction", "seeds", "regret_steps", "d_s_steps"),
    *("ratio", "low", "high"),
]


def tabulate_checkpoints(run: Run, results: ComparisonResults) -> pd.DataFrame:
    """Join the dissimilarities at each checkpoint with the learning curves.

    Args:
        run: The run, whose curves are interpolated linearly at the checkpoints.
        results: The run's comparisons.

    Returns:
        The rows of over_training.csv: one per task, agent, tracked seed, checkpoint and direction.
        Agents with no intermediate checkpoint are omitted.
    """
    curves_by_seed = run.curves().groupby(_SEED_COLUMNS)
    endpoints = results.table.query(f"state == 'paper' and reference == '{TRACKED_HISTORIES}'")
    endpoints = endpoints.merge(results.intermediate[_SEED_COLUMNS].drop_duplicates())
    checkpoints = pd.concat([endpoints, results.intermediate])
    tables = []
    for key, rows in checkpoints.groupby(_SEED_COLUMNS, sort=False):
        curve = curves_by_seed.get_group(key)
        stage_updates = {"untrained": 0, "trained": curve.updates.max()}
        updates = [stage_updates.get(stage, stage) for stage in rows.stage]
        interpolated = {
            column: np.interp(updates, curve.updates, curve[column]) for column in _CURVE_COLUMNS
        }
        rows = rows.assign(updates=updates, **interpolated)
        tables.append(rows.sort_values(["updates", "direction"]))
    if not tables:
        return pd.DataFrame(columns=_CHECKPOINT_COLUMNS)
    return pd.concat(tables, ignore_index=True)[_CHECKPOINT_COLUMNS]


def tabulate_onsets(checkpoint_table: pd.DataFrame) -> pd.DataFrame:
    """Compare the onset of D_s with the onset of regret.

    Args:
        checkpoint_table: The result of `tabulate_checkpoints`.

    Returns:
        The rows of onsets.csv: one per task, agent and direction. `regret_steps` and `d_s_steps`
        are medians over the `seeds` that have both onsets. `ratio` is the median of each seed's
        d_s_steps / regret_steps, with a 95% confidence interval from `low` to `high`. Under 1, the
        state converges before the behaviour.
    """
    rows = []
    for (task, agent), agent_rows in checkpoint_table.groupby(["task", "agent"], sort=False):
        for direction in DIRECTIONS:
            by_seed = agent_rows[agent_rows.direction == direction].groupby("seed")
            onsets = pd.DataFrame(
                {
                    measure: [find_onset(curve.env_steps, curve[measure]) for _, curve in by_seed]
                    for measure in ("regret", "d_s")
                }
            ).dropna()
            ratio = estimate_statistic(onsets.d_s / onsets.regret, np.median)
            rows.append((task, agent, direction, len(onsets), *onsets.median(), *ratio))
    return pd.DataFrame(rows, columns=_ONSET_COLUMNS)


def find_onset(steps: pd.Series, values: pd.Series) -> float:
    """Return the step at which a measure first completed ONSET_FRACTION of its total decrease.

    Args:
        steps: The environment steps of the checkpoints, in ascending order.
        values: The measure at each checkpoint. It is interpolated exponentially between them.

    Returns:
        The step, or NaN if a value is not finite or the measure does not fall by half.
    """
    initial, final = values.iloc[0], values.iloc[-1]
    if not (
        np.isfinite(values.to_numpy(float)).all() and final < (1 - _MIN_RELATIVE_DECREASE) * initial
    ):
        return np.nan
    threshold = initial - ONSET_FRACTION * (initial - max(final, 0))
    index = np.argmax(values <= threshold)
    bracket = [index, index - 1]  # in ascending order of value, as `np.interp` requires
    log_values = np.log(np.maximum(values.iloc[bracket], threshold / 100))  # a regret can be zero
    return float(np.interp(np.log(threshold), log_values, steps.iloc[bracket]))
