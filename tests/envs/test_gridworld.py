import jax
import numpy as np
import pytest

from pcmeta import PcmetaError, make_task
from pcmeta.envs.gridworld import EAST, NORTH, SOUTH, STAY
from pcmeta.envs.rollout import sample_resets


def test_episodes_restart_in_the_corner_and_keep_the_goal():
    env = make_task("gridworld:size=3,episode_length=3,episode_count=2").env
    observation, state = jax.jit(env.reset_env)(jax.random.key(0), None)
    state, observations, rewards = state.replace(goal=2), [observation], []
    take_step = jax.jit(env.step_with_noise)
    for action in (SOUTH, EAST, EAST, EAST, EAST, NORTH):
        observation, state, reward, _ = take_step((), state, action)
        observations.append(observation)
        rewards.append(reward)
    expected_cells, expected_flags = [0, 0, 1, 0, 1, 2, 0], [1, 0, 0, 1, 0, 0, 1]
    expected = np.column_stack([np.eye(9)[expected_cells], expected_flags])
    np.testing.assert_array_equal(observations, expected)
    np.testing.assert_allclose(rewards, [-0.1, -0.1, 1, -0.1, 1, -0.1])


@pytest.mark.parametrize(
    ("family", "start_cell", "goal_cells"),
    [("gridworld", 0, [2, 5, 6, 7, 8]), ("dark_room", 4, range(9))],
)
def test_goal_is_uniform_over_its_cells(family, start_cell, goal_cells):
    env = make_task(f"{family}:size=3").env
    states = sample_resets(env, jax.random.key(0), (9000,)).state
    assert (states.cell == start_cell).all()
    cells, counts = np.unique(states.goal, return_counts=True)
    assert cells.tolist() == list(goal_cells)
    np.testing.assert_allclose(counts, 9000 / len(cells), rtol=0.15)
    rewards = jax.vmap(lambda state: env.step_with_noise((), state, STAY).reward)(states)
    np.testing.assert_array_equal(rewards == 1, states.goal == start_cell)


def test_too_many_steps_are_rejected():
    with pytest.raises(PcmetaError, match=r"episode_length must be at most 3000, not 4000"):
        make_task("gridworld:episode_length=1000")
