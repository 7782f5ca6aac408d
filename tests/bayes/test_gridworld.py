"""The grids' references against independent values, and against exhaustive recursion."""

import functools

import jax
import numpy as np
import pytest

from pcmeta import evaluate, make_task
from pcmeta.bayes.gridworld import alpha_vectors, search
from pcmeta.envs.rollout import map_over_timesteps, track_states, vmap_over_steps
from pcmeta.utils.pytrees import index_tree

SMALL_GRID = "gridworld:size=3,episode_length=4,episode_count=2,gamma=0.9"


def make_recursive_solver(task):
    """Return the exact Q(step, cell, candidate goals), by expectimax over the belief MDP."""
    env, next_cells = task.env, task.env.next_cells

    @functools.cache
    def compute_action_values(step, cell, goals):
        values = np.zeros(5)
        for action, reached in enumerate(next_cells[cell] if step < task.horizon else []):
            next_cell = reached if (step + 1) % env.episode_length else env.start_cell
            for reward, rest in (1, goals & {reached}), (env.step_reward, goals - {reached}):
                if rest:
                    next_value = compute_action_values(step + 1, next_cell, rest).max()
                    values[action] += len(rest) / len(goals) * (reward + task.gamma * next_value)
        return values

    return compute_action_values


def compute_optimal_return(task):
    goals = frozenset(task.env.goal_cells)
    return make_recursive_solver(task)(0, task.env.start_cell, goals).max()


@pytest.fixture(scope="module")
def exploring_episodes():
    """A small grid, ε-greedy episodes on it, and the beliefs along them."""
    task = make_task(SMALL_GRID)

    @jax.jit
    def collect_beliefs(agent):
        history, _ = task.play(agent, jax.random.key(0), 100)
        return history, track_states(agent.reference, history)

    return task, *jax.device_get(collect_beliefs(task.bayes_agent(epsilon=0.5)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("gamma=1", 37.214285714),
        ("gamma=0.95", 7.859878182),
        ("size=4,episode_length=7,episode_count=3,gamma=0.9", 2.487028830),
        ("size=3,episode_length=4,episode_count=2,gamma=1", 2.94),
    ],
)
def test_optimal_return_matches_independent_value(options, expected):
    returns = make_task(f"gridworld:{options}").reference_returns
    assert returns.kind == "optimal"
    assert returns.value == pytest.approx(expected, abs=1e-9)
    if options == "gamma=0.95":
        assert returns.random == pytest.approx(-1.527, abs=5e-4)


@pytest.mark.parametrize(
    "spec",
    [
        "gridworld:size=3,episode_length=1",
        "gridworld:size=4,episode_length=3,episode_count=4,gamma=1",
        "gridworld:size=4,episode_length=5,episode_count=2,horizon=8,gamma=0.7",
        "dark_room:size=2,episode_length=12,episode_count=2",
        "dark_room:size=3,episode_length=3,episode_count=3",
        "dark_room:size=4,episode_length=2,episode_count=4,gamma=1",
    ],
)
def test_search_matches_recursion_and_a_narrow_beam_bounds_it(spec, monkeypatch):
    task = make_task(spec)
    expected = compute_optimal_return(task)
    assert (task.bayes.value, task.bayes.upper) == pytest.approx((expected, expected), abs=1e-10)
    optimal_hits = search.search_path(task.env, task.horizon, task.gamma).hits
    monkeypatch.setattr(search, "_PASS_BUDGETS", (1,))
    greedy = search.search_path(task.env, task.horizon, task.gamma)
    assert greedy.hits - 1e-10 <= optimal_hits <= greedy.upper + 1e-10


def test_large_grids_have_close_bounds_or_no_reference(monkeypatch):
    monkeypatch.setattr(alpha_vectors, "_MAX_VECTORS_PER_CELL", 1)  # the bounds need only one
    monkeypatch.setattr(alpha_vectors, "_ITERATION_COUNT", 1)
    assert make_task("gridworld:size=7,episode_length=20").bayes.value >= 4.47
    returns = make_task("dark_room").reference_returns
    assert 0.97 < returns.compute_score(returns.value, returns.upper) <= 1
    assert not make_task("dark_room:size=15,episode_count=100").has_reference


def test_action_values_bound_the_recursion_off_the_optimal_path(exploring_episodes):
    task, history, beliefs = exploring_episodes
    compute_action_values = make_recursive_solver(task)
    values = map_over_timesteps(task.bayes.belief_value, beliefs)
    action_values = np.asarray(values[..., None] - map_over_timesteps(task.bayes.gaps, beliefs))
    observed_cells = np.asarray(history.observations).argmax(-1)
    np.testing.assert_array_equal(beliefs.cell, observed_cells)
    shortfalls = np.empty_like(action_values)
    for index in np.ndindex(observed_cells.shape):
        cell, step, candidates = index_tree(beliefs, index)
        expected = compute_action_values(step, cell, frozenset(task.env.goal_cells[candidates]))
        shortfalls[index] = expected - action_values[index]
    is_exact = np.abs(shortfalls) < 1e-5
    assert (is_exact | (shortfalls > 0)).all()
    assert is_exact[beliefs.candidates.sum(-1) == 1].all()
    assert is_exact.mean() > 0.98


def test_outcomes_include_each_step_and_views_round_trip(exploring_episodes):
    task, history, beliefs = exploring_episodes
    list_outcomes = jax.jit(vmap_over_steps(task.bayes.outcomes))
    probabilities, outcomes = list_outcomes(beliefs, history.steps.action)
    assert (outcomes.observation == history.steps.observation[:, :, None]).all()
    is_observed = outcomes.reward == history.steps.reward[..., None]
    assert ((probabilities * is_observed).sum(-1) > 0).all()

    view = task.bayes.views()["belief"]
    decoded = map_over_timesteps(lambda belief, step: view.write(view.read(belief), step), beliefs)
    jax.tree.map(np.testing.assert_array_equal, decoded, beliefs)


def test_regret_estimate_gives_the_uniform_and_optimal_returns():
    task = make_task(SMALL_GRID)
    assert evaluate(task, task.bayes_agent(0.0), 1)["regret"] == pytest.approx(0, abs=1e-6)
    uniform = evaluate(task, task.bayes_agent(1.0), 1)
    assert uniform["return"] == pytest.approx(task.bayes.random, abs=4 * uniform["sem"])
