"""Statistics over seeds, Welch's tests between agents, and Holm's correction."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from synthetic import SPECIAL_CHARACTER_NAME, StubRun, get_first_kinds

from pcmeta.similarity.claims import evaluate_claims
from pcmeta.similarity.dissimilarity import MEASURES
from pcmeta.similarity.seed_statistics import aggregate_over_seeds
from pcmeta.similarity.significance import apply_holm_correction, compute_welch_tests

ONE_CONTEXT = "reference == 'bayes' and stage == 'trained' and direction == 'agent_to_bayes'"
FIVE_AGENT_RUN = StubRun(None, get_first_kinds(5))


@pytest.fixture(scope="module")
def five_agent_table():
    return FIVE_AGENT_RUN.make_comparison_results().table


@pytest.fixture(scope="module")
def five_agent_tests(five_agent_table):
    return compute_welch_tests(five_agent_table, FIVE_AGENT_RUN.summary())


def test_sem_and_p_value_match_their_formulas():
    table = pd.DataFrame(
        {
            "task": "t",
            "reference": "bayes",
            "stage": "trained",
            "direction": "d",
            "state": "paper",
            "d_o_bound": 1.0,
            "d_q_bound": 1.0,
            **dict.fromkeys(["d_s_raw", *MEASURES], np.nan),
            "agent": ["predictive"] * 3 + ["rl2"] * 2,
            "d_s": [1.0, 2, 3, 4, 10],
        }
    )
    assert aggregate_over_seeds(table)["sem"].tolist() == pytest.approx([3**-0.5, 3])
    variance = 1 / 3 + 9
    degrees_of_freedom = variance**2 / ((1 / 3) ** 2 / 2 + 9**2)
    (p_value,) = compute_welch_tests(table).p_value
    assert p_value == pytest.approx(2 * scipy.stats.t.sf(5 / variance**0.5, degrees_of_freedom))


def test_statistics_include_the_interval_of_the_median():
    table = StubRun(None, get_first_kinds(1)).make_comparison_results().table
    row = aggregate_over_seeds(table).iloc[0]
    actual = row[["median", "median_low", "median_high"]].tolist()
    assert actual == pytest.approx([0.01125, 0.01, 0.0125])


def test_holm_correction_matches_its_formula():
    corrected = apply_holm_correction([0.04, np.nan, 0.01, 0.03, 0.6, 0.7])
    assert corrected == pytest.approx([0.12, np.nan, 0.05, 0.12, 1, 1], nan_ok=True)


def test_every_pair_of_agents_is_tested_once(five_agent_table, five_agent_tests):
    tests = five_agent_tests.query(f"{ONE_CONTEXT} and measure == 'd_s' and pair == 'paper'")
    pairs = list(itertools.combinations(FIVE_AGENT_RUN.config.agents, 2))
    assert list(zip(tests["first"], tests["second"], strict=True)) == pairs
    values = five_agent_table.query(f"{ONE_CONTEXT} and state == 'paper'").set_index("agent").d_s
    expected = [
        scipy.stats.ttest_ind(values[first], values[second], equal_var=False).pvalue
        for first, second in pairs
    ]
    assert tests.p_value.tolist() == pytest.approx(expected)
    expected_means = [values[second].mean() for _, second in pairs]
    assert tests.second_mean.tolist() == pytest.approx(expected_means)


@pytest.mark.parametrize(
    ("first", "second", "hidden", "small", "carry"),
    [
        ("rl2", "predictive", ["paper", "hidden"], ["pca", "paper"], ["paper", "hidden"]),
        ("rl2", "rl2:cell=lstm", ["paper", "paper"], ["pca", "pca"], ["paper", "carry"]),
        (
            "predictive",
            "predictive:hidden=64,kl_weight=0.01",
            ["hidden"] * 2,
            ["paper"] * 2,
            ["hidden"] * 2,
        ),
    ],
)
def test_each_pair_compares_states_of_one_kind(
    five_agent_tests, first, second, hidden, small, carry
):
    tests = five_agent_tests.query(f"{ONE_CONTEXT} and measure == 'd_s'")
    rows = tests[(tests["first"] == first) & (tests["second"] == second)].set_index("pair")
    states = rows[["first_state", "second_state"]].T.to_dict("list")
    assert states == {"paper": ["paper", "paper"], "hidden": hidden, "small": small, "carry": carry}


def test_carry_pair_is_omitted_if_no_agent_has_a_carry(five_agent_table):
    tests = compute_welch_tests(five_agent_table.query("state != 'carry'"))
    assert set(tests.pair) == {"paper", "hidden", "small"}


def test_behaviour_is_tested_by_regret_or_else_by_return():
    run = StubRun(None, get_first_kinds(3), ["with_reference", "without_reference"])
    summary = run.summary()
    summary.loc[summary.task == "without_reference", ["reference", "regret"]] = "none", np.nan
    summary.loc[summary.seed == 5, ["return", "regret"]] = np.nan  # diverged
    summary.loc[summary.agent == SPECIAL_CHARACTER_NAME, "updates"] = 0  # not yet trained
    empty_table = run.make_comparison_results().table[:0]
    tests = compute_welch_tests(empty_table, summary)
    assert tests.measure.tolist() == ["regret", "return"]
    assert tests.first_mean.tolist() == pytest.approx([0.11, 9.89], abs=1e-5)
    seed_factors = 1 + np.arange(5) / 20
    expected = scipy.stats.ttest_ind(seed_factors, 2 * seed_factors, equal_var=False).pvalue
    assert tests.p_value.tolist() == pytest.approx([expected] * 2)
    assert tests.p_holm.tolist() == pytest.approx([2 * expected] * 2)


def test_holm_corrects_over_all_comparisons_that_the_claims_use():
    run = StubRun(None, get_first_kinds(2), ["plain", "delayed"])
    table = run.make_comparison_results().table
    table.loc[table.task == "delayed", "d_o_bound"] = 0.0  # D_q replaces D_o in the claims
    tests = compute_welch_tests(table, run.summary())
    claim_tests = tests[tests.family == "claims"]
    claims = evaluate_claims(run, table).query("claim.str.contains('is lower')")
    expected = sorted(zip(claims.task, claims.claim.str[:3].str.lower(), strict=True))
    assert sorted(zip(claim_tests.task, claim_tests.measure, strict=True)) == expected
    assert claim_tests.p_holm.tolist() == pytest.approx(8 * claim_tests.p_value)
    assert (tests.p_holm > tests.p_value).all()


@pytest.mark.parametrize(("agent_count", "seed_count"), [(1, 6), (2, 1)])
def test_one_agent_or_seed_gives_no_tests(five_agent_tests, agent_count, seed_count):
    run = StubRun(None, get_first_kinds(agent_count), seeds=seed_count)
    tests = compute_welch_tests(run.make_comparison_results().table, run.summary())
    assert tests.empty
    assert list(tests.columns) == list(five_agent_tests.columns)
