"""Wrappers and overridden `step` methods, in the APIs of gymnax 1 and 0.0.x."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import (
    FlattenObservationWrapper,
    GymnaxWrapper,
    LogWrapper,
    StickyActionWrapper,
)
from support import Memoryless

from pcmeta import custom_task
from pcmeta.utils.pytrees import select_tree


class CountingEnv(environment.Environment):
    """Observes the step count and a constant, has the action as reward, and lasts three steps."""

    default_params = environment.EnvParams(max_steps_in_episode=9)

    def reset_env(self, key, params):
        return jnp.array([0.0, 7]), environment.EnvState(jnp.int32(0))

    def step_env(self, key, state, action, params):
        time = state.time + 1
        return jnp.array([1.0 * time, 7]), environment.EnvState(time), 1.0 * action, time == 3, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 9, (2,))


class FirstFeatureWrapper(GymnaxWrapper):
    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation[:1], state

    def step(self, key, state, action, params=None):
        observation, *rest = self._env.step(key, state, action, params)
        return observation[:1], *rest


class LegacyDoubleReward(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        observation, state, reward, done, info = self._env.step(key, state, action, params)
        return observation, state, 2 * reward, done, info


class LegacyCountingEnv(CountingEnv):
    def step_env(self, key, state, action, params):
        observation, state, reward, done, _ = super().step_env(key, state, action, params)
        return observation, state, reward, done, {"discount": self.discount(state, params)}

    def is_terminal(self, state, params):
        return state.time == 3


class TripleRewardEnv(CountingEnv):
    @jax.jit(static_argnums=0)
    def step(self, key, state, action, params=None):
        observation, state, reward, *rest = super().step(key, state, action, params)
        return observation, state, 3 * reward, *rest


class SelfResettingEnv(CountingEnv):
    def step(self, key, state, action, params=None):
        observation, state, reward, done, info = self.step_env(key, state, action, params)
        observation, state = select_tree(done, self.reset_env(key, params), (observation, state))
        return observation, state, -reward, done, info


class TwoStepLimit(GymnaxWrapper):
    """A time limit of two steps, which performs its own reset."""

    def step(self, key, state, action, params=None):
        observation, state, reward, terminated, _, info = self._env.step(key, state, action, params)
        truncated, reset_results = state.time == 2, self._env.reset(key, params)
        observation, state = select_tree(truncated, reset_results, (observation, state))
        return observation, state, reward, terminated, truncated, info


class TwoTrials(GymnaxWrapper):
    """Joins two episodes into one, and relies on gymnax's automatic reset between them."""

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation, (state, 0)

    def step(self, key, state, action, params=None):
        observation, inner, reward, done, _, info = self._env.step(key, state[0], action, params)
        return observation, (inner, state[1] + done), reward, state[1] + done == 2, False, info


class FlipActionWrapper(GymnaxWrapper):
    def step_env(self, key, state, action, params):
        return self._env.step_env(key, state, 1 - action, params)


@pytest.mark.parametrize(
    ("env", "size", "counts", "reward"),
    [
        (FirstFeatureWrapper(CountingEnv()), 1, [1, 2, 3], 1),
        (LogWrapper(FlattenObservationWrapper(CountingEnv())), 2, [1, 2, 3], 1),
        (FirstFeatureWrapper(StickyActionWrapper(CountingEnv(), 1.0)), 1, [1, 2, 3], 0),
        (LegacyCountingEnv(), 2, [1, 2, 3], 1),
        (FirstFeatureWrapper(LegacyDoubleReward(LegacyCountingEnv())), 1, [1, 2, 3], 2),
        (LegacyDoubleReward(LegacyStepAPIWrapper(CountingEnv())), 2, [1, 2, 3], 2),
        (TripleRewardEnv(), 2, [1, 2, 3], 3),
        (FirstFeatureWrapper(SelfResettingEnv()), 1, [1, 2, 3], -1),
        (FirstFeatureWrapper(TwoStepLimit(CountingEnv())), 1, [1, 2], 1),
        (TwoTrials(CountingEnv()), 2, [1, 2, 0, 1, 2, 3], 1),
        (FlipActionWrapper(CountingEnv()), 2, [1, 2, 3], 0),
    ],
)
def test_episode_matches_step_with_the_true_last_observation(env, size, counts, reward):
    task = custom_task(env, horizon=7)
    history, _ = jax.jit(lambda: task.play(Memoryless(0, 1), jax.random.key(0), 1))()
    mask = np.asarray(history.mask[:, 0] > 0)
    assert task.observation_size == history.first_observation.size == size
    assert history.steps.observation[mask, 0, 0].tolist() == counts
    assert history.steps.reward[mask, 0].tolist() == [reward] * len(counts)


def test_time_limit_at_the_horizon_is_not_a_termination():
    task = custom_task(LogWrapper(CountingEnv()), environment.EnvParams(2), bootstrap=True)
    history, _ = task.play(Memoryless(0, 1), jax.random.key(0), 1)
    assert task.horizon == 2
    assert not history.ended.any()
    assert history.steps.observation[-1, 0, 0] == 2
