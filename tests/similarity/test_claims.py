"""The paper's claims, on synthetic results."""

import itertools

import numpy as np
import pandas as pd
import pytest
from synthetic import StubRun, get_first_kinds

from pcmeta.similarity.claims import evaluate_claims, iterate_claims, make_convergence_claim
from pcmeta.similarity.verdicts import decide_claim


def make_learning_curves(length, evaluation_count, time_constant, final_score=1.0):
    """Return eight seeds whose regret decays exponentially. Times are in millions of steps."""
    steps = 1e6 * length * np.linspace(0, 1, evaluation_count) ** 2
    return pd.concat(
        pd.DataFrame(
            {"seed": seed, "env_steps": steps, "score": final_score - np.exp(-steps / scale)}
        )
        for seed, scale in enumerate(1e6 * time_constant * np.linspace(0.999, 1.001, 8))
    )


def compute_verdicts(family, predictive_curves, rl2_curves, table=None):
    if table is None:
        table = pd.DataFrame(columns=["agent", "stage", "direction", "d_s", "d_o"])
    table = table.assign(test_overlap=0.0, d_o_bound=1.0, d_q_bound=1.0)
    claims = iterate_claims(family, {"predictive": predictive_curves, "rl2": rl2_curves}, table)
    return [decide_claim(claim).verdict for claim in claims]


@pytest.mark.parametrize(
    ("agent_kinds", "verdict", "evidence_pattern"),
    [
        ({"a": "rl2", "predictive": "predictive", "rl2": "rl2"}, "holds", "predictive .*; rl2 "),
        ({"a": "rl2", "b": "predictive", "rl2": "rl2"}, "does not hold", "b .*; a "),
        ({"a": "rl2", "rl2": "rl2"}, "unclear", "no results for predictive$"),
        ({"predictive": "rl2"}, "unclear", "no results for the kind predictive$"),
    ],
)
def test_claims_use_one_agent_of_each_kind(agent_kinds, verdict, evidence_pattern):
    run = StubRun(None, agent_kinds)
    claims = evaluate_claims(run, run.make_comparison_results().table)
    claims = claims[claims.claim.str.contains("is lower")]
    assert claims.verdict.tolist() == [verdict] * 4
    assert claims.evidence.str.match(evidence_pattern).all()


def test_evidence_reports_overlap_bimodality_and_a_replaced_measure():
    run = StubRun(None, get_first_kinds(2), ["plain", "flagged"])
    table = run.make_comparison_results().table
    is_flagged = table.task == "flagged"
    table.loc[is_flagged, ["test_overlap", "d_o_bound"]] = 0.9, 0.0
    table.loc[is_flagged & (table.agent == "predictive") & (table.seed > 3), "d_q"] = 5.0
    claims = evaluate_claims(run, table).set_index("task")
    assert not claims.evidence["plain"].str.contains("recall|split|blind").any()
    assert claims.evidence["flagged"].str.contains("rests on recall: 90%").all()
    assert claims.claim["flagged"].str[:3].tolist() == ["D_s", "D_s", "D_q", "D_q", "An "]
    remarks = "the seeds of predictive split: 4 near 0.022 and 2 near 5; D_o is blind"
    assert claims.evidence["flagged"].str.contains(remarks).tolist() == [0, 0, 1, 1, 0]


@pytest.mark.parametrize(("started_from", "expected_count"), [(None, 1), ("runs/first", 0)])
def test_warm_started_run_has_no_claim_about_an_untrained_rnn(started_from, expected_count):
    run = StubRun(None, get_first_kinds(2), started_from=started_from)
    claims = evaluate_claims(run, run.make_comparison_results().table)
    assert claims.claim.str.contains("untrained").sum() == expected_count


@pytest.mark.parametrize(
    ("first", "second", "expected", "expected_if_swapped"),
    [
        pytest.param((9, 33, 0.2), (7, 33, 0.4), "holds", "does not hold", id="faster"),
        pytest.param((9, 33, 0.3), (7, 9, 0.3), "unclear", "unclear", id="same speed"),
        pytest.param((0.5, 33, 0.01, 0.9), (7, 33, 0.4), "unclear", "unclear", id="censored early"),
        pytest.param((9, 33, 0.2), (7, 33, 0.2, 0.9), "holds", "does not hold", id="censored late"),
    ],
)
def test_convergence_claim(first, second, expected, expected_if_swapped):
    first_curves, second_curves = make_learning_curves(*first), make_learning_curves(*second)
    assert compute_verdicts("bernoulli", first_curves, second_curves)[0] == expected
    assert compute_verdicts("bernoulli", second_curves, first_curves)[0] == expected_if_swapped


@pytest.mark.parametrize(
    ("censored_count", "verdict", "evidence"),
    [(1, "holds", "predictive 0.305 [0.305, 0.305]"), (3, "unclear", "0.305 [0.305, inf]")],
)
def test_censored_seed_counts_as_the_slowest(censored_count, verdict, evidence):
    steps = np.linspace(0, 1e6, 201)

    def make_linear_curves(crossings):
        return pd.concat(
            pd.DataFrame({"seed": seed, "env_steps": steps, "score": 0.95 * steps / crossing})
            for seed, crossing in enumerate(crossings)
        )

    curves_by_agent = {
        "predictive": make_linear_curves([305e3] * (9 - censored_count) + [5e6] * censored_count),
        "rl2": make_linear_curves([8e5] * 9),
    }
    decision = decide_claim(make_convergence_claim(curves_by_agent))
    assert decision.verdict == verdict
    assert evidence in decision.evidence
    assert f"{censored_count} of 9 seeds of predictive never reached" in decision.evidence


@pytest.mark.parametrize("refuted_index", range(6))
def test_each_oracle_claim_uses_its_own_measure_and_direction(refuted_index):
    """The data support all six claims, except the one at `refuted_index`."""
    rl2_score = 0.99 if refuted_index == 0 else 0.4
    means = {}
    comparisons = itertools.product(["d_s", "d_o"], ["agent_to_bayes", "bayes_to_agent"])
    for index, (measure, direction) in enumerate(comparisons, 1):
        means["predictive", "trained", direction, measure] = 0.9 if index == refuted_index else 0.2
        means["rl2", "trained", direction, measure] = 0.5
    means["rl2", "untrained", "agent_to_bayes", "d_s"] = 0.3 if refuted_index == 5 else 0.01
    table = pd.DataFrame(
        {"agent": agent, "stage": stage, "direction": direction, measure: mean * factor}
        for (agent, stage, direction, measure), mean in means.items()
        for factor in np.linspace(0.9, 1.1, 8)
    )
    curves = make_learning_curves(9, 5, 0.1, 0.6), make_learning_curves(9, 5, 0.1, rl2_score)
    expected = ["does not hold" if index == refuted_index else "holds" for index in range(6)]
    assert compute_verdicts("oracle", *curves, table) == expected
