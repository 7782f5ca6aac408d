"""Welch's t-tests between pairs of agents, with Holm's correction for multiple comparisons."""

import warnings

import numpy as np
import pandas as pd
import scipy.stats
from numpy.typing import ArrayLike

from pcmeta.similarity.dissimilarity import select_output_measures, select_paper_rows
from pcmeta.similarity.seed_statistics import CONTEXT_COLUMNS, melt_measures

# Tests that agree in these columns differ only in their two agents. `pair` says which of each
# agent's states is used; see `_select_states_by_pair`.
_COMPARISON_COLUMNS = [*CONTEXT_COLUMNS, "measure", "pair"]
_RESULT_COLUMNS = [
    *("first", "second", "first_state", "second_state", "first_mean", "second_mean"),
    *("p_value", "p_holm", "family"),
]


def compute_welch_tests(table: pd.DataFrame, summary: pd.DataFrame | None = None) -> pd.DataFrame:
    """Run a two-sided test of equal means for each pair of agents that have two seeds or more.

    Args:
        table: The dissimilarities, with a row per seed.
        summary: The last evaluation of each seed. If given, regrets or returns are tested too.

    Returns:
        The rows of welch.csv. `p_holm` is corrected over all rows of the same `family`.
    """
    values = _collect_dissimilarity_values(table)
    if summary is not None:
        values = pd.concat([values, _collect_behaviour_values(summary)], ignore_index=True)
    tests = _pair_agents(_summarize_samples(values))
    tests["p_value"] = _compute_p_values(tests)
    tests["family"] = _assign_families(tests, table)
    tests["p_holm"] = tests.groupby("family").p_value.transform(apply_holm_correction)
    return tests[[*_COMPARISON_COLUMNS, *_RESULT_COLUMNS]]


def apply_holm_correction(p_values: ArrayLike) -> np.ndarray:
    """Adjust `p_values` by Holm's step-down method. A NaN stays NaN and does not count as a test.

    The i-th smallest of m values becomes min(1, max over j ≤ i of (m − j + 1) p_(j)).
    """
    p_values = np.asarray(p_values, float)
    test_count = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:test_count]
    scaled = p_values[order] * np.arange(test_count, 0, -1)
    corrected = np.full_like(p_values, np.nan)
    corrected[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return corrected


def _collect_dissimilarity_values(table: pd.DataFrame) -> pd.DataFrame:
    """Return the dissimilarities in long form, once for each `pair` that uses their state."""
    has_carry_state = (table.state == "carry").any()
    pair_states = [
        (agent, pair, state)
        for agent, states in table.groupby("agent", sort=False).state
        for pair, state in _select_states_by_pair(set(states)).items()
        if pair != "carry" or has_carry_state  # otherwise it would duplicate the pair `hidden`
    ]
    pair_table = pd.DataFrame(pair_states, columns=["agent", "pair", "state"], dtype=object)
    values = melt_measures(table).astype({"agent": object, "state": object})
    return values.merge(pair_table, on=["agent", "state"])


def _select_states_by_pair(states: set[str]) -> dict[str, str]:
    """Return which of an agent's `states` represents it in each kind of test.

    The pair `paper` uses the paper's states. The others match states of one kind: hidden layers,
    vectors of a belief's size (`small`), and whole recurrent carries.
    """
    if "hidden" in states:  # `paper` is a belief
        hidden, small = "hidden", "paper"
    elif "pca" in states:  # `paper` is the hidden layer
        hidden, small = "paper", "pca"
    else:
        return {"paper": "paper"}
    carry = "carry" if "carry" in states else hidden
    return {"paper": "paper", "hidden": hidden, "small": small, "carry": carry}


def _collect_behaviour_values(summary: pd.DataFrame) -> pd.DataFrame:
    """Return each trained seed's regret, or its return on a task with no Bayes reference."""
    trained = summary[summary.updates > 0]
    has_regret = trained.reference != "none"
    return trained[["task", "agent"]].assign(
        stage="trained",
        measure=np.where(has_regret, "regret", "return"),
        value=trained.regret.where(has_regret, trained["return"]),
    )


def _summarize_samples(values: pd.DataFrame) -> pd.DataFrame:
    """Return the mean, standard deviation and count for each comparison and agent.

    `comparison` and `agent_index` number those two in order of appearance.
    """
    values = values.astype({"value": float}).assign(agent_index=pd.factorize(values.agent)[0])
    values = values[np.isfinite(values.value)]
    sample_columns = [*_COMPARISON_COLUMNS, "agent", "state", "agent_index"]
    by_sample = values.groupby(sample_columns, sort=False, dropna=False)
    samples = by_sample.value.agg(["mean", "std", "count"]).reset_index()
    samples["comparison"] = samples.groupby(_COMPARISON_COLUMNS, sort=False, dropna=False).ngroup()
    return samples[samples["count"] > 1]


def _pair_agents(samples: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each two samples of one comparison, in columns `first_*` and `second_*`."""
    agent_columns = ["state", "agent_index", "mean", "std", "count"]
    first, second = (
        samples.rename(columns={"agent": side} | {name: f"{side}_{name}" for name in agent_columns})
        for side in ("first", "second")
    )
    pairs = first.merge(second.drop(columns=_COMPARISON_COLUMNS), on="comparison")
    pairs = pairs[pairs.first_agent_index < pairs.second_agent_index]
    sort_columns = ["comparison", "first_agent_index", "second_agent_index"]
    return pairs.sort_values(sort_columns, ignore_index=True)


def _compute_p_values(pairs: pd.DataFrame) -> np.ndarray:
    statistics = [
        pairs[f"{side}_{name}"].to_numpy(float)
        for side in ("first", "second")
        for name in ("mean", "std", "count")
    ]
    # SciPy warns about a sample with zero variance.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return scipy.stats.ttest_ind_from_stats(*statistics, equal_var=False).pvalue


def _assign_families(tests: pd.DataFrame, table: pd.DataFrame) -> np.ndarray:
    """Return each test's family for Holm's correction: `claims`, `behaviour` or `controls`.

    `claims` has the trained agents' measures of Fig. 3, on all tasks and in both directions.
    """
    output_measures = select_output_measures(select_paper_rows(table))
    is_claim = (
        (tests.stage == "trained")
        & (tests.reference == "bayes")
        & (tests.pair == "paper")
        & ((tests.measure == "d_s") | (tests.measure == tests.task.map(output_measures)))
    )
    is_behaviour = tests.measure.isin(["regret", "return"])
    return np.select([is_claim, is_behaviour], ["claims", "behaviour"], "controls")
