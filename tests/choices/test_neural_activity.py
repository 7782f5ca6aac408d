"""`compare_neurons`, and its decoding R² and CKA against closed forms and their definitions."""

import numpy as np
import pandas as pd
import pytest

import pcmeta
from pcmeta import PcmetaError
from pcmeta.evaluation.linear_probes import compute_decoding_r2, compute_linear_cka
from tests.choices.helpers import TIGER_TASK


def test_decoding_r2_is_the_signal_fraction_at_any_input_scale():
    rng = np.random.default_rng(0)
    inputs, folds = rng.normal(size=(4000, 3)), np.arange(4000) % 4
    targets = 5 + inputs @ [[1], [1], [1]] + rng.normal(size=(4000, 1))
    r2 = compute_decoding_r2(inputs * [1e-9, 1, 1e9], targets, folds)
    assert r2 == pytest.approx(0.75, abs=0.02)
    assert np.isnan(compute_decoding_r2(inputs, np.ones((4000, 1)), folds))


@pytest.mark.parametrize("feature_count", [3, 400])
def test_cka_matches_its_definitions(feature_count):
    rng, n = np.random.default_rng(0), 30
    x = rng.normal(size=(n, feature_count))
    y = x[:, :3] + rng.normal(size=(n, 3))

    def compute_biased_hsic(a, b):
        centering = np.eye(n) - 1 / n
        return np.trace(a @ a.T @ centering @ b @ b.T @ centering)

    def compute_unbiased_hsic(a, b):
        k, m = (features @ features.T * (1 - np.eye(n)) for features in (a, b))
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    expected = [
        hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))
        for hsic in (compute_biased_hsic, compute_unbiased_hsic)
    ]
    np.testing.assert_allclose(compute_linear_cka(x + 7, y), expected)


@pytest.fixture(scope="module")
def trials():
    """Sixty interleaved episodes of two subjects. In each, the tiger is heard on one side only."""
    sides = np.random.default_rng(0).integers(2, size=60)
    rows = [(episode % 2, episode, 0, -1, side) for episode, side in enumerate(sides)] * 3
    return pd.DataFrame(rows, columns=["subject", "episode", "action", "reward", "observation"])


@pytest.mark.filterwarnings("ignore:.*is unfinished")
def test_copy_of_a_state_matches_it_for_each_subject_despite_a_missed_trial(trials, tiger_run):
    trials = trials.assign(action=trials.action.mask(trials.index == 62))
    states = pcmeta.replay(tiger_run, trials).filter(like="rl2_state").to_numpy()
    # Each subject has its own neurons, which are NaN for the other subject.
    activity = np.hstack(
        [np.where(trials[["subject"]] == subject, 3 * states, np.nan) for subject in (0, 1)]
    )
    result = pcmeta.compare_neurons(activity, trials, run=tiger_run)
    copied_rows = result[(result.state == "rl2") & (result.seed == 0)]
    assert copied_rows.trials.tolist() == [89, 90]
    np.testing.assert_allclose(copied_rows.loc[:, "neurons_to_state":], 1, atol=1e-4)
    assert result[result.state == "bayes"].cka.between(0, 0.999).all()


def test_neurons_that_only_identify_the_episode_decode_nothing(trials):
    activity = np.random.default_rng(1).normal(size=(60, 200))[trials.episode]
    result = pcmeta.compare_neurons(activity, trials, TIGER_TASK)
    assert (result.neurons_to_state < 0.15).all()
    # Folds that split episodes would leak the answer.
    targets, leaky_folds = trials[["observation"]].to_numpy(float), np.arange(180) // 60
    assert compute_decoding_r2(activity, targets, leaky_folds) > 0.99


def test_invalid_activity_is_rejected(trials):
    with pytest.raises(PcmetaError, match=r"shape \(180, neurons\).*not \(4, 180\)"):
        pcmeta.compare_neurons(np.ones((4, 180)), trials, TIGER_TASK)
    with pytest.raises(PcmetaError, match=r"'0' .* 2 episodes and 2 trials; .* 3 episodes and 4"):
        pcmeta.compare_neurons(np.ones((4, 2)), trials[:4], TIGER_TASK)
