"""The POMDP planners and the interpolation, against brute force and known values."""

import dataclasses
import itertools

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

from pcmeta.errors import PcmetaError
from pcmeta.pomdp import search, storage, trajectories
from pcmeta.pomdp.backups import BellmanOperator
from pcmeta.pomdp.examples import make_dynamic_bandit, tiger
from pcmeta.pomdp.interpolation import interpolate_beliefs
from pcmeta.pomdp.model import POMDP
from pcmeta.pomdp.planning import blind_return, compute_uniform_return, plan, plan_endless
from pcmeta.utils.blas import limit_blas_threads
from tests.pomdp.random_models import (
    compute_tree_value,
    enumerate_branches,
    sample_distributions,
    sample_model,
    to_dense_arrays,
    to_dense_kernel,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
# This effort cannot enumerate two beliefs, so the planner computes bounds.
TINY_EFFORT = 1e-6


@pytest.fixture(scope="module", autouse=True)
def single_blas_thread():
    with limit_blas_threads():
        yield


def compute_lookahead_return(model, vectors, belief, gamma):
    """Return the exact return of the one-step lookahead policy of `vectors`."""
    if len(vectors) == 1:
        return 0.0
    reward, next_beliefs = max(
        enumerate_branches(model, belief, sees_rewards=False),
        key=lambda branch: (
            branch[0] + gamma * sum((vectors[1] @ belief_mass).max() for belief_mass in branch[1])
        ),
    )
    return reward + gamma * sum(
        compute_lookahead_return(model, vectors[1:], belief_mass, gamma)
        for belief_mass in next_beliefs
    )


@pytest.mark.parametrize("sees_rewards", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_exact_plans_match_brute_force_at_every_reachable_belief(seed, sees_rewards):
    model, gamma, visited = (
        sample_model(seed, has_terminal_state=seed % 2),
        [0.9, 1.0, 0.0][seed % 3],
        [],
    )
    value = compute_tree_value(model, model.start, 4, gamma, sees_rewards, visited=visited)
    result = plan(model.dynamics(sees_rewards), model.start, 4, gamma)
    assert result.exact
    assert result.lower == result.upper == pytest.approx(value, abs=1e-10)
    assert len(result.vectors) == 5 and not result.vectors[4].any()
    planned = [
        (result.vectors[4 - remaining_steps] @ belief).max()
        for remaining_steps, belief, _ in visited
    ]
    np.testing.assert_allclose(planned, [value for *_, value in visited], atol=1e-10)


@pytest.mark.parametrize("max_vectors", [1, 3, 256])
@pytest.mark.parametrize("seed", range(8))
def test_bounds_hold_under_a_tiny_budget(seed, max_vectors, monkeypatch):
    monkeypatch.setattr(search, "MAX_VECTORS", max_vectors)
    model, visited = sample_model(seed, states=5, has_terminal_state=seed % 2), []
    value = compute_tree_value(model, model.start, 5, 0.95, False, visited=visited)
    result = plan(model.dynamics(False), model.start, 5, 0.95, effort=TINY_EFFORT)
    assert not result.exact
    assert result.vectors.shape[1] <= max_vectors
    assert result.lower == (result.vectors[0] @ model.start).max()
    assert result.lower - 1e-10 <= value <= result.upper + 1e-10
    assert all(
        (result.vectors[5 - remaining_steps] @ belief_mass).max() <= best + 1e-10
        for remaining_steps, belief_mass, best in visited
    )
    assert (
        compute_lookahead_return(model, result.vectors, model.start, 0.95) >= result.lower - 1e-10
    )


@pytest.mark.parametrize("seed", range(8))
def test_search_converges_to_the_exact_value(seed):
    model = sample_model(seed, states=4, has_terminal_state=seed % 2)
    dynamics = model.dynamics(False)
    exact = plan(dynamics, model.start, 7, 1.0)
    bellman = BellmanOperator(dynamics, 1.0)
    (lower, upper), _ = search.tighten_bounds(
        bellman, sparse.csr_array([model.start]), 7, budget=2e8
    )
    assert exact.exact
    assert lower - 1e-10 <= exact.lower <= upper + 1e-10
    assert upper - lower < 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_plans_are_correct_with_sparse_matrices(seed, monkeypatch):
    monkeypatch.setattr(storage, "MAX_ENTRIES", 0)
    model = sample_model(seed, states=5, has_terminal_state=seed % 2)
    value = compute_tree_value(model, model.start, 4, 0.9, False)
    dynamics = model.dynamics(False)
    assert plan(dynamics, model.start, 4, 0.9)[:3] == pytest.approx((value, value, True))
    bounds, _ = search.tighten_bounds(
        BellmanOperator(dynamics, 0.9), sparse.csr_array([model.start]), 4, 1e8
    )
    assert bounds == pytest.approx((value, value), abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_trajectory_backups_make_a_loose_lower_bound_tight(seed):
    model = sample_model(seed, states=4, has_terminal_state=seed % 2)
    bellman, start = (
        BellmanOperator(model.dynamics(False), 0.9),
        sparse.csr_array([model.start]),
    )
    loose_vectors = [
        np.full((1, 4), -2.0 * remaining_steps) for remaining_steps in range(4, -1, -1)
    ]
    vectors = trajectories.improve_lower_bound(
        bellman, start, loose_vectors, sample_size=64, max_vectors=256
    )
    value = compute_tree_value(model, model.start, 4, 0.9, False)
    assert (vectors[0] @ model.start).max() == pytest.approx(value)
    assert compute_lookahead_return(model, vectors, model.start, 0.9) == pytest.approx(value)


def test_sparse_model_with_thousands_of_states():
    """The goal is 5 steps clockwise or 8 anticlockwise, and the first observation tells which."""
    ring = sparse.eye_array(3000, format="csr")
    transitions = [ring[np.roll(np.arange(3000), shift)] for shift in (-1, 1)]
    half_indicator = sparse.csr_array(np.eye(2)[np.arange(3000) // 1500])
    start = np.bincount([5, 2992], minlength=3000) / 2
    model = POMDP(
        transitions,
        [half_indicator, half_indicator],
        (np.arange(3000) == 0).reshape(1, 1, -1, 1),
        start,
    )
    model = dataclasses.replace(model, terminal=np.arange(3000) == 0)
    value = max(0.9**4 + 0.9**9, 0.9**6 + 0.9**7) / 2
    assert plan(model.dynamics(), start, 12, 0.9)[:3] == pytest.approx((value, value, True))
    lower, upper = plan_endless(model.dynamics(), start, 0.9, effort=0.02)
    assert 0 < lower <= value + 1e-10 and value <= upper + 1e-10


@pytest.mark.parametrize("seed", range(8))
def test_open_loop_return_matches_the_best_action_sequence(seed):
    model = sample_model(seed, states=4, has_terminal_state=seed % 2)
    transitions, observations, rewards = to_dense_arrays(model)
    expected = np.einsum("ast,ato,asto->as", transitions, observations, rewards)
    is_nonterminal = 1 if model.terminal is None else ~model.terminal

    def compute_sequence_return(sequence):
        next_values = np.zeros(4)
        for action in reversed(sequence):
            next_values = expected[action] + 0.9 * transitions[action] @ (
                is_nonterminal * next_values
            )
        return model.start @ next_values

    best = max(map(compute_sequence_return, itertools.product(range(2), repeat=6)))
    assert blind_return(model, 6, 0.9) == pytest.approx((best, best))
    lower, upper = blind_return(model, 6, 0.9, effort=TINY_EFFORT)
    assert lower - 1e-10 <= best <= upper + 1e-10


def test_lower_bound_is_tight_at_beliefs_of_the_uniform_policy():
    model = make_dynamic_bandit()
    dynamics, rng = model.dynamics(), np.random.default_rng(0)
    result = plan(dynamics, model.start, 40, 0.95, effort=0.03)
    assert not result.exact
    kernel = to_dense_kernel(dynamics)
    for _ in range(10):
        belief = model.start
        for _ in range(34):
            joint = (belief @ kernel).reshape(4, 4)
            belief = rng.choice(joint / joint.sum(1, keepdims=True), p=joint.sum(1) / 2)
        exact = plan(dynamics, belief, 6, 0.95)
        assert exact.exact
        assert -1e-10 <= exact.lower - (result.vectors[34] @ belief).max() < 1e-3


@pytest.mark.parametrize(
    ("accuracy", "stay", "horizon", "value", "digits"),
    [
        (0.8, 1.0, 20, 2.264072, 6),
        (0.7, 1.0, 30, -2.981988, 6),
        (0.8, 0.9, 30, -8.78933, 5),
        (0.7, 0.9, 40, -13.9027, 4),
    ],
)
def test_tiger_values(accuracy, stay, horizon, value, digits):
    model = tiger(accuracy, stay)
    result = plan(model.dynamics(), model.start, horizon, 0.95)
    assert round(result.lower, digits) == round(result.upper, digits) == value
    assert result.exact == (stay == 1)


@pytest.mark.parametrize(
    ("variant", "value"), [("symmetric", 12.492), ("reward", 11.772), ("transition", 11.765)]
)
def test_dynamic_values_match_a_belief_grid(variant, value):
    model = make_dynamic_bandit(variant)
    result = plan(model.dynamics(), model.start, 300, 0.95, effort=0.15)
    assert (result.lower, result.upper) == pytest.approx((value, value), abs=2e-3)


def test_bounds_tighten_with_effort_and_are_deterministic():
    model = make_dynamic_bandit()
    coarse, fine, repeated = (
        plan(model.dynamics(), model.start, 20, 1, effort) for effort in (TINY_EFFORT, 0.02, 0.02)
    )
    assert coarse.lower <= fine.lower <= fine.upper < coarse.upper
    assert fine.upper == repeated.upper
    np.testing.assert_array_equal(fine.vectors, repeated.vectors)


def test_long_horizon_plan_matches_the_infinite_horizon_bounds():
    model = tiger()
    long_plan = plan(model.dynamics(), model.start, 3000, 0.95)
    assert long_plan.exact
    assert plan_endless(model.dynamics(), model.start, 0.95) == pytest.approx(
        (long_plan.lower,) * 2
    )


@pytest.mark.parametrize("effort", [TINY_EFFORT, 0.05])
@pytest.mark.parametrize("seed", range(8))
def test_infinite_horizon_bounds_hold(seed, effort):
    model, gamma, horizon = sample_model(seed, states=4, has_terminal_state=seed % 2), 0.3, 7
    dynamics = model.dynamics(False)
    truncated_value = plan(dynamics, model.start, horizon, gamma).lower
    max_tail_value = gamma**horizon * np.abs(model.rewards).max() / (1 - gamma)
    lower, upper = plan_endless(dynamics, model.start, gamma, effort)
    assert lower <= truncated_value + max_tail_value and upper >= truncated_value - max_tail_value
    assert upper - lower < (0.5 if effort == TINY_EFFORT else 1e-5)


@pytest.mark.parametrize("gamma", [0.0, 0.95, 0.999])
def test_fully_observable_value_equals_the_mdp_value(gamma):
    model = dataclasses.replace(
        sample_model(3, 5, 2, 5), observations=[np.eye(5)] * 2, start=np.eye(5)[0]
    )
    dynamics, transitions, values = model.dynamics(False), model.transitions.toarray(), np.zeros(5)
    for _ in range(20_000):
        values = (dynamics.expected_reward + gamma * transitions @ values).max(0)
    bounds = plan_endless(dynamics, model.start, gamma)
    assert bounds == pytest.approx((values[0], values[0]), abs=1e-5)


def test_model_that_terminates_after_one_step():
    model = dataclasses.replace(sample_model(0), terminal=np.ones(3, bool))
    dynamics = model.dynamics()
    best = (dynamics.expected_reward @ model.start).max()
    assert plan_endless(dynamics, model.start, 0.9) == pytest.approx((best, best))
    for effort in (TINY_EFFORT, 1):
        assert plan(dynamics, model.start, 9, 0.9, effort)[:2] == pytest.approx((best, best))


@pytest.mark.parametrize("seed", range(6))
def test_uniform_return_matches_brute_force(seed):
    model = sample_model(seed, has_terminal_state=seed % 2)
    problem = (model.dynamics(), model.start)
    brute_force = compute_tree_value(model, model.start, 4, 0.9, False, aggregate=np.mean)
    assert compute_uniform_return(*problem, 4, 0.9) == pytest.approx(brute_force)
    assert compute_uniform_return(*problem, None, 0.9) == pytest.approx(
        compute_uniform_return(*problem, 400, 0.9)
    )


@pytest.mark.parametrize("budget", [0, 1e12])
@pytest.mark.parametrize("states", [2, 4, 30])
def test_interpolation_weights_reproduce_the_queries(states, budget):
    rng = np.random.default_rng(states)
    # Cubing spreads the entries over many orders of magnitude, as long histories do.
    beliefs = sample_distributions(rng, 300, states) ** 3
    beliefs /= beliefs.sum(1, keepdims=True)
    points, queries = np.concatenate([np.eye(states), beliefs[:200]]), beliefs[180:]
    weights, _ = interpolate_beliefs(
        *map(sparse.csr_array, (queries, points)), (points**2).sum(1), budget
    )
    assert weights.min() >= 0
    np.testing.assert_allclose(weights @ points, queries, atol=2e-12, rtol=0)


def test_interpolation_on_separate_faces_matches_linprog():
    rng = np.random.default_rng(0)
    points, queries = (
        sparse.block_diag(
            [sparse.csr_array(sample_distributions(rng, count, 3)) for _ in range(100)], "csr"
        )
        for count in (10, 3)
    )
    points = sparse.vstack([sparse.eye_array(300), points], "csr")
    values = (points**2).sum(1)
    weights, _ = interpolate_beliefs(queries, points, values, 1e12)
    np.testing.assert_allclose((weights @ points).toarray(), queries.toarray(), atol=1e-12)
    minima = [linprog(values, A_eq=points.T, b_eq=query).fun for query in queries[::50].toarray()]
    np.testing.assert_allclose((weights @ values)[::50], minima)


def test_interpolation_with_few_states_matches_linprog():
    rng = np.random.default_rng(0)
    points, queries = (
        np.concatenate([np.eye(4), sample_distributions(rng, 80, 4)]),
        sample_distributions(rng, 20, 4),
    )
    values = (points**2).sum(1)
    minima = [linprog(values, A_eq=points.T, b_eq=query).fun for query in queries]
    np.testing.assert_allclose(
        interpolate_beliefs(*map(sparse.csr_array, (queries, points)), values, 1e12)[0] @ values,
        minima,
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"horizon": 0}, "horizon must be"),
        ({"horizon": 2.5}, "horizon must be"),
        ({"horizon": 10**9}, "from 1 to 10,000"),
        ({"gamma": 1.5}, "gamma must be"),
        ({"effort": 0}, "effort must be"),
        ({"start": [0.5, 0.5]}, "start has shape"),
    ],
)
def test_error_names_the_invalid_argument(overrides, message):
    with pytest.raises(PcmetaError, match=message):
        plan(tiger().dynamics(), **{"start": tiger().start, "horizon": 5, "gamma": 0.9} | overrides)


def test_unsolvable_problems_raise_errors():
    with pytest.raises(PcmetaError, match="give a horizon"):
        plan_endless(tiger().dynamics(), tiger().start, 1.0)
    uniform_transitions = np.full((20, 100, 100), 0.01)
    model = POMDP(
        uniform_transitions, np.ones((20, 100, 1)), np.zeros((1, 1, 1, 1)), np.full(100, 0.01)
    )
    with pytest.raises(PcmetaError, match="too large to plan: 3,000 steps"):
        plan(model.dynamics(), model.start, 3000, 0.9)
