"""The horizon for which the Bayes agent is planned in a replay."""

import numpy as np
import pandas as pd
import pytest

import pcmeta
from pcmeta import PcmetaError
from pcmeta.bayes import bernoulli, gittins
from tests.choices.helpers import (
    BANDIT_TASK,
    SingleAgentRun,
    get_cached_run,
    get_vector_columns,
    make_trials,
)


def test_horizon_defaults_to_the_longest_session():
    run = get_cached_run(BANDIT_TASK)
    trials = pd.DataFrame({"action": [0, 0, 1], "reward": [1, 1, 0]})
    assert pcmeta.replay(run, trials[:1]).q_0.tolist() == [0.5]
    assert pcmeta.replay(run, trials[:1], horizon=2).q_0[0] == pytest.approx(13 / 12)
    result = pcmeta.replay(run, trials)
    expected_q_values = [[5 / 3, 5 / 3], [3 / 4, 1 / 2]]
    np.testing.assert_allclose(get_vector_columns(result, "q")[[0, 2]], expected_q_values)
    assert result.rl2_p_0.notna().all() and "episode" not in result


def test_session_longer_than_the_horizon_is_rejected():
    run, trials = get_cached_run(BANDIT_TASK), make_trials(*[("a", 0, 1)] * 1001)
    with pytest.raises(PcmetaError, match=r"row 2: .* has 3 trials, but --horizon is 2"):
        pcmeta.replay(run, trials[:3], horizon=2)
    with pytest.raises(PcmetaError, match=r"row 1000: .* at most 1,000.*--columns episode=NAME"):
        pcmeta.replay(run, trials)


@pytest.mark.parametrize("spec", ["gaussian", "reversal", BANDIT_TASK, "dynamic:horizon=4"])
def test_values_do_not_depend_on_other_subjects(spec):
    def replay_untrained(trials):
        return pcmeta.replay(get_cached_run(spec), trials, stage="untrained")

    short = make_trials(("a", 0, 1), ("a", 1, 0))
    long = make_trials(*[("b", 1, 1), ("b", 0, 1)] * 2)
    expected = pd.concat([replay_untrained(short), replay_untrained(long)])
    combined = pd.concat([short, long])
    for trials in (combined, combined.assign(subject=combined.episode)):
        result = replay_untrained(trials)
        pd.testing.assert_frame_equal(result[expected.columns], expected, rtol=1e-6)
    # The short episode has the long one's horizon if both are from one subject.
    one_subject = replay_untrained(combined.assign(subject="m"))
    assert one_subject.q_0.iloc[0] == pytest.approx(expected.q_0.iloc[2], rel=1e-12)
    assert one_subject.q_0.iloc[0] > expected.q_0.iloc[0]


def test_one_table_mixes_exact_and_gittins_plans(monkeypatch):
    monkeypatch.setattr(bernoulli, "can_plan_exactly", lambda arms, horizon: horizon <= 2)
    monkeypatch.setattr(gittins, "_SAMPLE_BUDGET", 1)
    trials = make_trials(*[("a", 0, 1)] * 2, *[("b", 0, 1)] * 3)
    result = pcmeta.replay(SingleAgentRun("bernoulli:horizon=2"), trials, stage="untrained")
    assert result.q_0.notna().tolist() == result.regret.notna().tolist() == [1, 1, 0, 0, 0]
    assert (result.gap_1 > 0).tolist() == [0, 1, 0, 1, 1]
