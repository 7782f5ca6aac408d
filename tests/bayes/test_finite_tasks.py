"""A finite POMDP's environment, reference and saved copy, against its dense arrays."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from pcmeta import POMDP, pomdp_task
from pcmeta.agents.bayes import BayesState
from pcmeta.bayes import kernels
from pcmeta.envs.finite import FiniteEnvironment, FiniteState
from pcmeta.plotting.curves import plot_curves
from pcmeta.plotting.quartile_lines import QuartileLines
from pcmeta.pomdp import storage
from pcmeta.storage import models
from pcmeta.utils.reference_returns import ReferenceReturns
from tests.pomdp.random_models import (
    enumerate_branches,
    sample_distributions,
    sample_model,
    to_dense_arrays,
)


def test_step_samples_by_inverse_transform():
    rng = np.random.default_rng(0)
    rows = (
        sample_distributions(rng, 2, 19, 19, density=0.4),
        sample_distributions(rng, 2, 19, 5, density=0.5),
    )
    model = POMDP(*rows, rng.normal(size=(2, 19, 19, 5)), sample_distributions(rng, 19))
    transitions, observations, rewards = to_dense_arrays(model)
    action, state = rng.integers(2, size=500), rng.integers(19, size=500)
    noise = rng.random((500, 2), np.float32)
    noise[:50], noise[50:100] = 0, np.nextafter(np.float32(1), 0)
    step = jax.jit(jax.vmap(FiniteEnvironment.from_model(model).step_with_noise))
    result = step(noise, FiniteState(0 * state, state), action)
    next_state = (transitions[action, state].cumsum(1) <= noise[:, :1]).sum(1)
    observation = (observations[action, next_state].cumsum(1) <= noise[:, 1:]).sum(1)
    np.testing.assert_array_equal(result.state.hidden_state, next_state)
    np.testing.assert_array_equal(
        result.reward, np.float32(rewards[action, state, next_state, observation])
    )


def test_gaps_with_sparse_matrices_in_chunks(monkeypatch):
    monkeypatch.setattr(storage, "MAX_ENTRIES", 0)
    monkeypatch.setattr(kernels, "_ENTRIES_PER_CHUNK", 7)
    monkeypatch.setattr(kernels, "_PAIRS_PER_CHUNK", 1)
    # Eight states share one observation, and each of the others has its own.
    observation_table = np.eye(5)[[0] * 8 + [1, 2, 3, 4]]
    model = sample_model(1, states=12, has_terminal_state=True)
    model = dataclasses.replace(
        model, observations=[observation_table] * 2, rewards=observation_table[None, None, :, 1:2]
    )
    bayes = pomdp_task(model, horizon=3).bayes
    belief = sample_distributions(np.random.default_rng(0), 12)
    assert [group.next_state.ndim for group in bayes.dynamics.groups] == [1, 2]
    action_values = [
        reward + 0.9 * sum((bayes.vectors[1] @ mass).max() for mass in next_beliefs)
        for reward, next_beliefs in enumerate_branches(model, belief, sees_rewards=True)
    ]
    with jax.enable_x64():
        gaps = jax.jit(bayes.gaps)(belief, 0)
    np.testing.assert_allclose((bayes.vectors[0] @ belief).max() - np.asarray(gaps), action_values)


def test_actions_that_differ_only_in_the_order_of_their_observations_tie():
    transitions, observation_table, rewards = to_dense_arrays(
        sample_model(2, 7, actions=1, observations=5)
    )
    start = sample_distributions(np.random.default_rng(0), 7)
    tables = (
        [transitions[0]] * 2,
        [observation_table[0], observation_table[0, :, ::-1]],
        rewards[:, :, :1, :1],
    )
    agent = pomdp_task(POMDP(*tables, start, 0.9), horizon=4).bayes_agent()
    beliefs = np.float32(sample_distributions(np.random.default_rng(1), 50, 7))
    probabilities = jax.jit(jax.vmap(lambda belief: agent.policy(BayesState(belief, 0)).probs))(
        beliefs
    )
    np.testing.assert_array_equal(probabilities, 0.5)


def test_saved_dense_arrays_match_the_sparse_model(tmp_path):
    model = sample_model(0)
    dense = {
        name: getattr(model, name).toarray() for name in ("transitions", "observations", "rewards")
    }
    np.savez(
        tmp_path / models.MODEL_ARRAYS_FILE, **dense, start=model.start, discount=model.discount
    )
    assert models.matches_saved_model(pomdp_task(model), tmp_path)
    assert not models.matches_saved_model(pomdp_task(sample_model(1)), tmp_path)


@pytest.mark.parametrize(
    ("blind", "column", "levels"),
    [(6, "score", [0.5]), (6, "regret", [4]), (10, "score", []), (np.nan, "score", [])],
)
def test_curves_show_a_suboptimal_open_loop_baseline(blind, column, levels):
    metrics = ReferenceReturns(10, 10, 2, blind).compute_metrics(np.array([3.0, 7.0]), 0.1)
    steps = {"updates": [1, 2], "env_steps": [10, 20]}
    curves = pd.DataFrame({"task": "t", "agent": "rl2", "seed": 0} | steps | metrics)
    axes = Figure().subplots()
    plot_curves(axes, QuartileLines.from_curves(curves), curves, column, "")
    assert [line.get_ydata()[0] for line in axes.lines if line.get_linestyle() == "-."] == levels
