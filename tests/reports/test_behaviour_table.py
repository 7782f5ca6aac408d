"""The table of each agent's performance."""

import numpy as np
import pandas as pd
import pytest

from pcmeta.reports.behaviour import format_behaviour_table
from pcmeta.storage.curves import EvaluationMetrics
from pcmeta.utils.reference_returns import ReferenceReturns


def format_table_row(reference_returns, returns, sem=0.0):
    """Return the row of one agent, whose seeds have the discounted `returns`."""
    metrics = EvaluationMetrics(np.array(returns), sem, total_return=223, episode_length=224)
    columns = metrics.to_columns(reference_returns, horizon=500, gamma=0.95)
    labels = {"task": "t", "agent": "a", "seed": range(len(returns)), "env_steps": 1}
    return format_behaviour_table(pd.DataFrame(labels | columns)).iloc[0]


@pytest.mark.parametrize(("scale", "regrets"), [(1, ["2", "4"]), (1e-12, ["2e-12", "4e-12"])])
def test_bounds_of_the_reference_are_shown_at_any_reward_scale(scale, regrets):
    reference_returns = ReferenceReturns(value=10 * scale, upper=12 * scale, random=2 * scale)
    row = format_table_row(reference_returns, [8 * scale])
    assert [row["score"], row["score, at least"]] == ["0.7500", "0.6000"]
    assert [row["regret"], row["regret, at most"]] == regrets


@pytest.mark.parametrize(
    ("open_loop_return", "sem", "expected"),
    [
        (7.0, 0.0, "seeds 0, 1 (blind scores 0.7000)"),
        (7.0, 0.1, "seeds 0, 1, 2 (blind scores 0.7000)"),
        (7.0, 9.0, "seeds 0, 1, 2 (blind scores 0.7000)"),
        (10.0, 0.1, None),  # an open-loop policy is optimal
        (np.nan, 0.1, None),
    ],
)
def test_seeds_no_better_than_open_loop_are_listed(open_loop_return, sem, expected):
    reference_returns = ReferenceReturns(10, 10, 0, open_loop_return)
    row = format_table_row(reference_returns, [3, 7, 7.1, 9.9, np.nan], sem)
    assert row.get("no better than blind") == expected


def test_raw_metrics_are_shown_without_a_reference():
    row = format_table_row(ReferenceReturns(np.nan, np.nan, np.nan), [20.0])
    columns = ["horizon", "discount", "discounted return", "total return", "episode length"]
    assert row[columns].tolist() == ["500", "0.95", "20", "223", "224"]
