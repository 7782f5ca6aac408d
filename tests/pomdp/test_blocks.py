"""Blocks of states, their planner and their Bayes reference, against enumeration."""

import jax
import numpy as np
import pytest
from scipy import sparse

from pcmeta import POMDP, pomdp_task
from pcmeta.bayes.finite_blocks import BlockBayes
from pcmeta.envs.rollout import map_over_timesteps, vmap_over_steps
from pcmeta.evaluation.histories import select_bayes_view
from pcmeta.pomdp import blocks
from pcmeta.pomdp.blocks import PADDING, StateBlocks
from pcmeta.pomdp.planning import bound_optimal_return, plan, plan_blocks
from tests.pomdp.random_models import enumerate_outcomes, sample_distributions, sample_model


@pytest.fixture
def allow_small_models(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_DENSE_STATES", 0)
    monkeypatch.setattr(blocks, "_MAX_BLOCK_FRACTION", 0.5)


def sample_mixed_model(seed, position_count=3, hidden_count=3):
    """Sample a POMDP with shuffled states, whose observation reveals a position and a noisy bit."""
    rng = np.random.default_rng(seed)
    state_count = position_count * hidden_count
    position = rng.permutation(state_count) % position_count
    observations = np.zeros((2, state_count, position_count, 2))
    observations[:, np.arange(state_count), position] = sample_distributions(rng, 2, state_count, 2)
    start = rng.random(state_count) * (position == 1)
    return POMDP(
        sample_distributions(rng, 2, state_count, state_count, density=0.3),
        observations.reshape(2, state_count, -1),
        rng.choice([-1.0, 2.0], (2, state_count, 1, 1)),
        start / start.sum(),
        discount=0.9,
        terminal=np.arange(state_count) == np.flatnonzero(position == 0)[0],
    )


def build_gridworld(size, episode_length):
    """Build VariBAD's gridworld, whose state is (position, goal, step in the episode)."""
    goals = np.flatnonzero(np.indices((size, size)).max(0) > 1)
    shape = size**2, len(goals), episode_length
    action, position, goal, step = np.indices((5, *shape)).reshape(4, -1)
    moves = np.array([[0, 0, 1, 0, -1], [0, 1, 0, -1, 0]])[:, action]
    moved = np.ravel_multi_index(divmod(position, size) + moves, (size, size), mode="clip")
    next_step = (step + 1) % episode_length
    state = np.ravel_multi_index((position, goal, step), shape)
    next_state = np.ravel_multi_index((moved * (next_step > 0), goal, next_step), shape)
    start = np.zeros(shape)
    start[0, :, 0] = 1 / len(goals)
    ones, zeros = np.ones(len(state)), np.zeros_like(state)
    rewards = np.where(moved == goals[goal], 1, -0.1)
    return POMDP(
        sparse.coo_array((ones, (action, state, next_state)), (5, start.size, start.size)),
        sparse.coo_array((ones, (action, state, position))),
        sparse.coo_array((rewards, (action, state, zeros, zeros))),
        start.ravel(),
    )


def test_gridworld_has_a_block_for_each_reachable_position_and_step():
    model = build_gridworld(size=4, episode_length=7)
    result = StateBlocks.from_dynamics(model.dynamics(), model.start, horizon=21)
    position, goal, step = np.unravel_index(result.states, (16, 12, 7))
    assert (goal == np.arange(12)).all()
    distances = np.indices((4, 4)).sum(0).ravel()
    expected = [(cell, t) for cell in range(16) for t in range(7) if distances[cell] <= t]
    assert list(zip(position[:, 0], step[:, 0], strict=True)) == expected
    np.testing.assert_array_equal(result.is_reachable, np.arange(21)[:, None] % 7 == step[:, 0])
    assert result.color_count == 16
    assert all(len(set(result.color[row])) == row.sum() for row in result.is_reachable)


def test_colors_are_distinct_beyond_the_width_of_an_integer():
    np.testing.assert_array_equal(blocks._color_blocks(np.ones((2, 200), bool)), np.arange(200))


@pytest.mark.parametrize(
    ("size", "episode_length", "episode_count", "gamma", "expected"),
    [(4, 7, 3, 0.9, 2.487028830), (5, 15, 4, 0.95, 7.859878182)],
)
def test_gridworld_plan_attains_the_optimum_of_branch_and_bound(
    size, episode_length, episode_count, gamma, expected
):
    model = build_gridworld(size, episode_length)
    horizon = episode_length * episode_count
    lower, upper = bound_optimal_return(model.dynamics(), model.start, horizon, gamma)
    assert lower == pytest.approx(expected, abs=1e-8)
    assert lower <= upper < 1.1 * lower


def test_small_model_has_no_blocks():
    model = sample_mixed_model(0)
    assert plan_blocks(model.dynamics(), model.start, 3, 0.9) is None


@pytest.mark.usefixtures("allow_small_models")
def test_model_without_an_observed_component_has_no_blocks():
    model = sample_model(0, states=12)
    assert plan_blocks(model.dynamics(), model.start, 3, 0.9) is None


@pytest.mark.usefixtures("allow_small_models")
@pytest.mark.parametrize("seed", range(8))
def test_bounds_are_exact_or_contain_the_dense_plan(seed):
    model = sample_mixed_model(seed)
    problem = model.dynamics(), model.start, 4, 0.9
    dense = plan(*problem)
    assert dense.exact
    assert plan_blocks(*problem)[:2] == pytest.approx((dense.lower, dense.lower))
    lower, upper, *_ = plan_blocks(*problem, effort=1e-4)
    assert lower - 1e-10 <= dense.lower <= upper + 1e-10


@pytest.mark.usefixtures("allow_small_models")
def test_plan_of_episodes_that_all_end_before_the_horizon():
    chain = np.eye(4)[[1, 2, 3, 3]]
    model = POMDP(
        [chain], [np.ones((4, 1))], np.ones((1, 1, 1, 1)), np.eye(4)[0], terminal=np.eye(4)[3]
    )
    for effort in (1, 1e-9):
        bounds = plan_blocks(model.dynamics(), model.start, 9, 0.5, effort)[:2]
        assert bounds == pytest.approx((1.75, 1.75))


@pytest.mark.usefixtures("allow_small_models")
@jax.enable_x64()
def test_reference_matches_the_dense_filter_and_plan():
    model = sample_mixed_model(1)
    task = pomdp_task(model, horizon=4)
    bayes, views = task.bayes, task.bayes.views()
    assert isinstance(bayes, BlockBayes) and (bayes.states == PADDING).any()
    assert select_bayes_view(task, epsilon=0.3) == "paper"
    vectors = plan(model.dynamics(), model.start, 4, 0.9).vectors

    def describe_belief(belief, step):
        decoded = [view.write(view.read(belief), step) for view in views.values()]
        dense_beliefs = [views["belief"].read(state) for state in (belief, *decoded)]
        return dense_beliefs, bayes.belief_value(belief, step) - bayes.gaps(belief, step)

    @jax.jit
    def sample_episodes():
        history, (beliefs, _) = task.play(task.bayes_agent(0.5), jax.random.key(0), 6)
        actions = history.steps.action
        probabilities, _ = vmap_over_steps(bayes.outcomes)(beliefs, actions)
        termination = (probabilities * vmap_over_steps(bayes.ends)(beliefs, actions)).sum(-1)
        return history, history.mask, map_over_timesteps(describe_belief, beliefs), termination

    history, mask, (beliefs, action_values), termination = jax.device_get(sample_episodes())
    expected_beliefs = [model.start] * 6
    for step, episode in np.argwhere(mask):
        belief = expected_beliefs[episode]
        np.testing.assert_allclose(np.array(beliefs)[:, step, episode], [belief] * 3, atol=1e-9)
        outcomes = [enumerate_outcomes(model, belief, action, True) for action in range(2)]
        expected_values = [
            reward
            + 0.9
            * sum((vectors[step + 1] @ mass).max() for key, mass in masses.items() if not key[2])
            for reward, masses in outcomes
        ]
        np.testing.assert_allclose(action_values[step, episode], expected_values)
        action, reward, observation = (array[step, episode] for array in history.steps)
        masses = outcomes[action][1]
        terminal_mass = sum(mass.sum() for key, mass in masses.items() if key[2])
        assert termination[step, episode] == pytest.approx(terminal_mass)
        mass = masses[observation.argmax(), reward, False]
        expected_beliefs[episode] = mass / max(mass.sum(), 1e-300)


@pytest.mark.usefixtures("allow_small_models")
def test_impossible_step_leaves_the_belief_unchanged():
    bayes = pomdp_task(sample_mixed_model(1), horizon=4).bayes
    belief = bayes.initial_state(None)
    experience = jax.tree.map(lambda leaf: leaf[0], jax.jit(bayes.outcomes)(belief, 0)[1])
    updated = jax.jit(bayes.update)(belief, experience._replace(reward=7.0))
    jax.tree.map(np.testing.assert_array_equal, updated, belief)
