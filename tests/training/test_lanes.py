"""Segments of lanes, against the whole episodes that they contain."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from support import Leaky, build_trainer, collect_lane_segments, compute_a2c_gradients

from benchmarks.baseline import PlainAgent
from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.network import AgentNetwork
from pcmeta.envs.rollout import track_states, vmap_over_steps
from pcmeta.protocols import History
from pcmeta.training.losses import compute_policy_and_values, compute_targets
from pcmeta.training.trainer import Trainer
from pcmeta.utils.pytrees import concatenate_trees, index_tree

HORIZON, SEGMENT_LENGTH = 3, 5
TASK = f"tiger:horizon={HORIZON}"
OPTIONS = {"hidden": 6, "episodes": 16, "segment": SEGMENT_LENGTH, "optimizer": "adam", "bank": 4}


@pytest.fixture(scope="module")
def trainer():
    return build_trainer(TASK, "predictive", **OPTIONS)


@pytest.fixture(scope="module")
def agent_and_rollouts(trainer):
    return jax.device_get(collect_lane_segments(trainer))


def extract_episodes(segments):
    """Return the episodes that start and end within `segments`, and their (time, lane) indices.

    Each episode is padded to the horizon by repeating its last step.
    """
    time_indices, lane_indices = [], []
    for start, lane in np.argwhere(segments.clock == 0):
        (end_offsets,) = np.nonzero(segments.is_last[start:, lane])
        if end_offsets.size:
            time_indices.append(start + np.minimum(np.arange(HORIZON), end_offsets[0]))
            lane_indices.append(lane)
    indices = np.array(time_indices).T, np.array(lane_indices)
    first_observation = segments.observations[indices][0]
    steps = index_tree(segments.steps, indices)
    return History(first_observation, steps, segments.is_last[indices]), indices


def test_lane_is_a_sequence_of_episodes_that_each_reset_the_agent(agent_and_rollouts):
    agent, first, second = agent_and_rollouts
    joined = concatenate_trees([each.history._replace(carry=None) for each in (first, second)])
    assert (second.history.clock[0] > 0).any() and (joined.is_last & ~joined.ended).any()
    assert np.array_equal(joined.ended, joined.steps.action > 0)  # these actions open a door
    assert np.array_equal(joined.is_last, joined.ended | (joined.clock == HORIZON - 1))
    assert np.array_equal(joined.clock[1:], (joined.clock[:-1] + 1) * ~joined.is_last[:-1])
    assert not joined.observations[joined.clock == 0].any()

    history, indices = extract_episodes(joined)
    actual = np.concatenate([first.states.hidden, second.states.hidden])[indices]
    expected = jax.jit(track_states)(agent, history).hidden
    mask = np.asarray(history.mask) > 0
    np.testing.assert_allclose(actual[mask], expected[mask], atol=1e-5)


@pytest.mark.parametrize("bootstrap", [False, True])
def test_value_targets_match_discounted_returns(trainer, agent_and_rollouts, bootstrap):
    agent, rollout, next_rollout = agent_and_rollouts
    task = dataclasses.replace(trainer.task, bootstrap=bootstrap)
    settings, segments = dataclasses.replace(trainer.settings, gae_lambda=1.0), rollout.history

    @jax.jit
    def compute_targets_and_bootstraps(agent, rollout, next_rollout):
        def compute_values(states, timestep):
            return compute_policy_and_values(task, settings, agent, states.hidden, timestep)[1]

        values = compute_values(rollout.states, rollout.history.clock)
        targets = compute_targets(task, settings, agent, rollout, values, 0.25).value
        next_segment_value = compute_values(next_rollout.states, next_rollout.history.clock)[0]
        successors = vmap_over_steps(agent.update)(rollout.states, rollout.history.steps)
        return targets, next_segment_value, compute_values(successors, 0)

    targets, expected, successor_values = jax.device_get(
        compute_targets_and_bootstraps(agent, rollout, next_rollout)
    )
    # At a progress of 0.25, negative rewards have a weight of 0.5.
    rewards = segments.steps.reward * np.where(segments.steps.reward < 0, 0.5, 1)
    for step in reversed(range(SEGMENT_LENGTH)):
        final_value = successor_values[step] * (bootstrap & ~segments.ended[step])
        next_value = np.where(segments.is_last[step], final_value, expected)
        expected = rewards[step] / agent.scales.scale[0] + task.gamma * next_value
        np.testing.assert_allclose(targets[step], expected, atol=1e-5)


def test_model_loss_on_segments_matches_whole_episodes(agent_and_rollouts):
    options = {"objective": "both", "prediction_steps": 2, "log_variance": -20.0}
    trainer = build_trainer(TASK, "predictive", **OPTIONS | options)
    _, _, (segments, states, _) = agent_and_rollouts  # the states need not be this agent's
    agent = trainer.get_agent(jax.jit(Trainer.init)(trainer, 0))
    history, indices = extract_episodes(segments)

    @jax.jit
    def compute_step_losses(hidden, batch):
        batch, key = agent.normalize_batch(batch), jax.random.key(0)
        return agent.apply(AgentNetwork.compute_model_loss, hidden, batch, key, trainer.settings)

    actual = index_tree(compute_step_losses(states.hidden, segments), indices)
    expected = compute_step_losses(states.hidden[indices], history)
    mask = np.asarray(history.mask) > 0
    chex.assert_trees_all_close(*index_tree((actual, expected), mask), rtol=2e-3, atol=1e-3)


def test_fast_backward_pass_on_segments_matches_plain_autodiff(trainer, agent_and_rollouts):
    agent, _, rollout = agent_and_rollouts
    plain_agent = PlainAgent(agent.network, agent.params, agent.scales)
    actual = compute_a2c_gradients(trainer, agent, *rollout)
    expected = compute_a2c_gradients(trainer, plain_agent, *rollout)
    assert all(np.abs(leaf).max() > 1e-5 for leaf in jax.tree.leaves(expected["encoder"]))
    chex.assert_trees_all_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_user_cell_starts_each_episode_from_its_initial_carry():
    trainer = build_trainer(TASK, "rl2", **OPTIONS | {"cell": Leaky})
    agent, _, (segments, states, _) = collect_lane_segments(trainer)
    assert np.array_equal(states.carry["steps"], segments.clock + 1)
    hidden = jax.jit(LearnedAgent.unroll)(agent, segments)
    np.testing.assert_allclose(hidden, states.hidden, rtol=1e-5, atol=1e-6)
