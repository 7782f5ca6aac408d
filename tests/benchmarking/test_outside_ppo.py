"""Tests of the outside baseline that need no installation of pobax."""

import jax
import numpy as np
import pytest

from benchmarks import outside_ppo
from benchmarks.pobax_env import AutoResetEnvironment
from pcmeta import PcmetaError, make_task


def test_the_baseline_sees_rewards_and_restarts_at_both_kinds_of_ending():
    task = make_task("tiger:horizon=2")
    env, key = AutoResetEnvironment(task), jax.random.key(0)
    step, (_, start) = jax.jit(env.step), env.reset(key, task.params)
    observation, state, reward, done, _ = step(key, start, 0, task.params)
    assert observation.shape == env.observation_space(None).shape
    assert (observation[-1], reward, done) == (-1, -1, False)
    for before, action in (state, 0), (start, 1):  # the horizon, and a door
        observation, after, reward, done, _ = step(key, before, action, task.params)
        assert done and reward != 0 and after.time == 0 and not np.any(observation)


def test_settings_follow_the_task_and_not_its_spelling():
    assert outside_ppo.select_settings("some/directory/heavenhell.POMDP:horizon=40").lambda0 == 0.95
    assert outside_ppo.select_settings("unknown.POMDP").gamma is None
    assert outside_ppo.select_settings("rocksample:size=5").normalize_rewards


def test_a_nonempty_install_directory_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(PcmetaError, match="is not empty"):
        outside_ppo.install_packages(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
