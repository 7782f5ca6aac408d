"""Input normalization, which makes training independent of a task's units."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Cue, build_trainer, train_agent

from pcmeta import custom_task
from pcmeta.agents.scales import InputScales
from pcmeta.protocols import Experience, History


def make_history(first_observation, rewards, observations):
    steps = Experience(0, jnp.float32(rewards), jnp.float32(observations))
    return History(jnp.float32(first_observation), steps)


@pytest.mark.parametrize("unit", [1e-25, 1, 1e25])
def test_feature_that_is_nonzero_only_at_reset_gets_unit_variance(unit):
    history = make_history([[unit], [-unit]], np.zeros((3, 2)), np.zeros((3, 2, 1)))
    normalized = InputScales.from_history(history, binary_rewards=False).normalize_batch(history)
    np.testing.assert_allclose(normalized.first_observation, [[2], [-2]], rtol=1e-6)


def test_scale_is_set_once_by_the_first_nonzero_value():
    zeros = make_history([[0, 0]], [[0]], [[[0, 0]]])
    scales = InputScales.from_history(zeros, binary_rewards=False)
    first_batch = make_history([[0, 0]], [[-6e-3]], [[[0, 12]]])
    second_batch = make_history([[9, 0]], [[1]], [[[0, 1]]])
    assert not scales.normalize_batch(first_batch).steps.reward.any()
    scales = scales.fill_missing_scales(first_batch).fill_missing_scales(second_batch)
    np.testing.assert_allclose(scales.scale, [2e-3, 3, 4])


class RareReward(Cue):
    """Gives a reward in about one of 2,000 random episodes, so most initial samples have none."""

    def step_env(self, key, state, action, params):
        observation, state, reward, *rest = super().step_env(key, state, action, params)
        return observation, state, reward * jax.random.bernoulli(key, 1e-3), *rest


def test_training_on_a_rare_reward_does_not_depend_on_its_unit():
    def train_with_unit(unit):
        task = custom_task(RareReward(unit))
        trainer = build_trainer(task, "rl2", hidden=4, cell="rnn", optimizer="adam")
        seeds_without_reward = (
            seed for seed in range(9) if np.isinf(train_agent(trainer, 0, seed)[0].scales.scale[0])
        )
        agent, _ = train_agent(trainer, 200, next(seeds_without_reward))
        assert agent.scales.scale[0] == pytest.approx(unit / 3)
        return agent.params

    chex.assert_trees_all_close(train_with_unit(2.0), train_with_unit(2.0**-20), atol=1e-5)
