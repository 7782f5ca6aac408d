"""The horizon, the environment's time limit, and bootstrapping."""

import jax
import jax.numpy as jnp
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.environments.misc import BernoulliBandit
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper
from support import Cue

from pcmeta import PcmetaError, custom_task, make_task
from pcmeta.storage.migrations.legacy_envs import make_legacy_task
from pcmeta.tasks.time_limits import check_bootstrap


@struct.dataclass
class TrialParams(environment.EnvParams):
    max_steps_in_episode: int = 5


class TrialEnv(environment.Environment):
    """Rewards the first step, and observes the elapsed fraction of the time limit."""

    default_params = TrialParams()

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(jnp.int32(0))

    def step_env(self, key, state, action, params):
        time = state.time + 1
        observation = jnp.array([time / params.max_steps_in_episode])
        done = self.compute_done(key, time, action, params)
        return observation, environment.EnvState(time), 1.0 * (time == 1), done, {}

    def compute_done(self, key, time, action, params):
        return False

    def action_space(self, params=None):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1, (1,))


def make_trial(compute_done):
    return type("TrialEnv", (TrialEnv,), {"compute_done": staticmethod(compute_done)})()


def includes_limit(key, time, action, params):
    return time >= params.max_steps_in_episode


class JoinTrials(GymnaxWrapper):
    """Joins three inner episodes, or with `is_endless` any number."""

    def __init__(self, env, is_endless=False):
        super().__init__(env)
        self.is_endless = is_endless

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation, (state, 0)

    def step(self, key, state, action, params=None):
        observation, inner, reward, *flags, info = self._env.step(key, state[0], action, params)
        trial_count = state[1] + jnp.logical_or(*flags)
        truncated = (trial_count == 3) & (not self.is_endless)
        return observation, (inner, trial_count), reward, False, truncated, info


class LegacyApiWrapper(GymnaxWrapper):
    """Written for gymnax 0.0.x. Hides `done`, and returns it as the reward."""

    def step(self, key, state, action, params=None):
        observation, state, _, done, info = self._env.step(key, state, action, params)
        return observation, state, done, False, info


def measure_episodes(task):
    """Return the set of (length, total reward) under the uniform policy."""
    history = task.random_episodes
    lengths, totals = jax.device_get(history.mask).sum(0), history.steps.reward.sum(0)
    return set(zip(lengths.tolist(), totals.tolist(), strict=True))


@pytest.mark.parametrize(
    ("env", "options", "length", "trial_count"),
    [
        (JoinTrials(TrialEnv(), is_endless=True), {"horizon": 20}, 20, 4),
        (JoinTrials(make_trial(includes_limit)), {"horizon": 20}, 15, 3),
        (JoinTrials(TrialEnv()), {}, 15, 3),
        (JoinTrials(TrialEnv(), is_endless=True), {"horizon": 6, "max_steps_in_episode": 1}, 6, 6),
        (LogWrapper(TrialEnv()), {"horizon": 8}, 8, 1),
        (TrialEnv(), {"horizon": 8, "params": TrialParams(3)}, 3, 1),
    ],
)
def test_horizon_extends_only_a_default_episode_limit(env, options, length, trial_count):
    assert measure_episodes(custom_task(env, **options)) == {(length, trial_count)}


def test_inner_limit_is_not_inferred_as_horizon():
    with pytest.raises(PcmetaError, match=r"outlast max_steps_in_episode=5, .*needs a horizon"):
        custom_task(JoinTrials(TrialEnv(), is_endless=True))


def test_explicit_limit_caps_horizon_even_at_its_default_value():
    task = make_task("gymnax:BernoulliBandit-misc:horizon=150,max_steps_in_episode=100")
    assert task.horizon == 100


def test_legacy_api_wrapper_receives_done_at_time_limit():
    task = custom_task(LegacyApiWrapper(BernoulliBandit()), horizon=6, max_steps_in_episode=2)
    assert measure_episodes(task) == {(6, 3)}


def test_legacy_task_has_overwritten_limit():
    task = custom_task(JoinTrials(TrialEnv(), is_endless=True), horizon=20)
    assert measure_episodes(make_legacy_task(task, 20)) == {(20, 1)}
    assert make_legacy_task(task, 10) is None


@pytest.mark.parametrize("env", [make_trial(includes_limit), LegacyStepAPIWrapper(TrialEnv())])
def test_bootstrap_separates_time_limit_from_done(env):
    task = custom_task(env, bootstrap=True)
    check_bootstrap(task)
    assert task.horizon == 5
    assert not task.random_episodes.ended.any()
    assert (task.random_episodes.steps.observation[-1] == 1).all()


def test_bootstrap_keeps_true_termination_at_time_limit():
    def compute_done(key, time, action, params):
        return includes_limit(key, time, action, params) | ((time == 5) & (action == 1))

    task = custom_task(make_trial(compute_done), bootstrap=True)
    check_bootstrap(task)
    assert (task.random_episodes.ended[-1] == (task.random_episodes.steps.action[-1] == 1)).all()


def test_bootstrap_is_rejected_only_for_hard_coded_limit():
    with pytest.raises(PcmetaError, match=r"bootstrap=true has no effect.* horizon below 3"):
        check_bootstrap(custom_task(Cue(), bootstrap=True))
    random_end = make_trial(lambda key, *_: jax.random.bernoulli(key, 0.7))
    check_bootstrap(custom_task(random_end, bootstrap=True))
