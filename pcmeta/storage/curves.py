"""Learning curves: the evaluations of a block of seeds, and their rows in curves.csv."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from pcmeta.config.run_config import Condition
from pcmeta.utils.reference_returns import ReferenceReturns

# Arrays of shape (seeds, evaluations) by name: `env_steps`, the fields of `EvaluationMetrics`, and
# the diagnostics of training.
CurveColumns = dict[str, np.ndarray]


class EvaluationMetrics(NamedTuple):
    """Each seed's means over evaluation episodes. The field names are keys in checkpoints.

    Attributes:
        returns: The discounted return.
        sem: The standard error of `returns`.
        total_return: The undiscounted return.
        episode_length: The number of steps.
    """

    returns: Float[np.ndarray, "seeds ..."]
    sem: Float[np.ndarray, "seeds ..."]
    total_return: Float[np.ndarray, "seeds ..."]
    episode_length: Float[np.ndarray, "seeds ..."]

    def to_columns(
        self, reference_returns: ReferenceReturns, horizon: int, gamma: float
    ) -> dict[str, Any]:
        """Return the columns of summary.csv, given the task's reference returns and options."""
        return reference_returns.compute_metrics(self.returns, self.sem) | {
            "total_return": self.total_return,
            "episode_length": self.episode_length,
            "horizon": horizon,
            "gamma": gamma,
        }


def concatenate_curves(curves: Sequence[CurveColumns], axis: int = 0) -> CurveColumns:
    """Concatenate `curves` along `axis`: 0 for seeds, 1 for evaluations.

    Empty curves are skipped, and a column that a curve lacks is filled with NaN.
    """

    def get_column(curve: CurveColumns, name: str) -> np.ndarray:
        return curve[name] if name in curve else np.full(curve["env_steps"].shape, np.nan)

    names = dict.fromkeys(name for curve in curves for name in curve)
    return {
        name: np.concatenate([get_column(curve, name) for curve in curves if curve], axis)
        for name in names
    }


def average_diagnostics(diagnostic_sums: Mapping[str, np.ndarray]) -> CurveColumns:
    """Convert `diagnostic_sums` over updates to means, and add the critic's explained variance.

    A mean over no updates is NaN, and so is the explained variance of constant targets.
    """
    sums = {name: np.asarray(total, float) for name, total in diagnostic_sums.items()}
    update_count = _replace_zero_with_nan(sums.pop("updates"))
    target_variance = _replace_zero_with_nan(sums.pop("target_variance"))
    explained_variance = 1 - sums.pop("residual_variance") / target_variance
    means = {name: total / update_count for name, total in sums.items()}
    return means | {"explained_variance": explained_variance}


def build_curve_table(
    condition: Condition,
    seeds: np.ndarray,
    evaluation_updates: np.ndarray,
    curve: CurveColumns,
    reference_returns: ReferenceReturns,
    diagnostic_names: Sequence[str],
) -> pd.DataFrame:
    """Return the rows of curves.csv, one for each seed and evaluation.

    Args:
        condition: The task and the agent.
        seeds: The seeds, of shape (seeds,).
        evaluation_updates: The update count at each evaluation, of shape (evaluations,).
        curve: The columns, each of shape (seeds, evaluations).
        reference_returns: The task's returns that regret and score are relative to.
        diagnostic_names: The diagnostic columns. Those that `curve` lacks are NaN.
    """
    columns = {name: np.ravel(column) for name, column in curve.items()}
    metrics = EvaluationMetrics(*(columns[name] for name in EvaluationMetrics._fields))
    return pd.DataFrame(
        {
            "task": condition.task,
            "agent": condition.agent,
            "seed": np.repeat(seeds, len(evaluation_updates)),
            "updates": np.tile(evaluation_updates, len(seeds)),
            "env_steps": columns["env_steps"],
            **metrics.to_columns(reference_returns, condition.horizon, condition.gamma),
            "status": np.where(np.isnan(metrics.returns), "diverged", "ok"),
            **{name: columns.get(name, np.nan) for name in diagnostic_names},
        }
    )


def _replace_zero_with_nan(divisor: np.ndarray) -> np.ndarray:
    return np.where(divisor > 0, divisor, np.nan)
