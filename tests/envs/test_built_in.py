"""Rollouts of the built-in environments."""

import jax
import numpy as np
import pytest
from support import Memoryless

from pcmeta import make_task
from pcmeta.config.specs import BUILT_IN_FAMILIES


@pytest.mark.parametrize("name", BUILT_IN_FAMILIES)
def test_gymnax_steps_stay_in_the_declared_spaces_and_end_at_the_horizon(name):
    task = make_task(f"{name}:horizon=4")
    env, params = task.env, task.params
    keys = jax.random.split(jax.random.key(0), (5, 200))
    _, state = jax.vmap(env.reset, (0, None))(keys[0], params)
    for step in range(4):
        actions = jax.vmap(env.action_space(params).sample)(keys[step + 1])
        actions *= name != "tiger"  # action 0 listens, so the episode continues
        results = jax.vmap(env.step, (0, 0, 0, None))(keys[step], state, actions, params)
        observation, state, reward, terminated, _, _ = results
        assert jax.vmap(env.observation_space(params).contains)(observation).all()
        assert reward.dtype == np.float32
        assert (terminated == (step == 3)).all()


def test_each_episode_samples_new_arm_means():
    history, _ = make_task("oracle").play(Memoryless(*[0] * 10, 1), jax.random.key(0), 2000)
    payouts = np.asarray(history.steps.reward)
    assert (payouts == payouts[0]).all()
    values, counts = np.unique(payouts[0], return_counts=True)
    np.testing.assert_allclose(values, np.arange(1, 11) / 10, rtol=1e-6)
    assert counts.min() > 140


def test_arm_means_follow_their_beta_prior():
    task = make_task("bernoulli:arms=3,alpha=2,beta=5,horizon=2")
    first, second = task.play(Memoryless(0, 0, 1), jax.random.key(0), 40_000)[0].steps.reward
    assert first.mean() == pytest.approx(2 / 7, abs=0.01)
    assert (first * second).mean() == pytest.approx(2 / 7 * 3 / 8, abs=0.007)


def test_rewards_and_observations_are_zero_after_termination():
    history, _ = make_task("tiger").play(Memoryless(2, 1, 1), jax.random.key(0), 4000)
    mask, opens_door = np.asarray(history.mask), np.asarray(history.steps.action) > 0
    np.testing.assert_array_equal(mask.sum(0), opens_door.argmax(0) + 1)
    assert not history.steps.reward[mask == 0].any()
    assert not history.steps.observation[mask == 0].any()
    assert set(np.unique(history.steps.reward[(mask == 1) & opens_door])) == {-100, 10}


def test_siblings_share_the_environment_noise_but_not_their_actions():
    task = make_task("bernoulli")
    history, _ = task.play(Memoryless(1, 1), jax.random.key(0), 64, sibling_count=2)
    actions = np.reshape(history.steps.action, (40, 2, 32))
    rewards = np.reshape(history.steps.reward, (40, 2, 32))
    is_same_action = actions[:, 0] == actions[:, 1]
    assert is_same_action.mean() == pytest.approx(0.5, abs=0.06)
    assert (rewards[:, 0] == rewards[:, 1])[is_same_action].all()
    assert len(np.unique(rewards[:, 0], axis=1).T) == 32
