import itertools

import numpy as np
import pytest
from scipy import sparse

from pcmeta.abstraction.bisimulation import bisimulation
from pcmeta.abstraction.data import Transitions, sample_transitions
from pcmeta.abstraction.families import (
    TASK_FAMILIES,
    column_world,
    make_grid_tasks,
    make_random_tasks,
)
from pcmeta.abstraction.mdp import MDP
from pcmeta.errors import PcmetaError

IDENTITY_TRANSITIONS = np.tile(np.eye(3), (2, 1, 1))
ZERO_REWARDS = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (IDENTITY_TRANSITIONS * [[[1]], [[0.9]]], ZERO_REWARDS),
            "state 0 under action 1 sum to 0.9",
        ),
        ((2 * IDENTITY_TRANSITIONS - IDENTITY_TRANSITIONS[..., ::-1], ZERO_REWARDS), "negative"),
        ((IDENTITY_TRANSITIONS * np.nan, ZERO_REWARDS), "transitions contains NaN"),
        (([sparse.eye_array(3) * np.nan] * 2, ZERO_REWARDS), "transitions contains NaN"),
        (([sparse.eye_array(3), sparse.eye_array(2)], ZERO_REWARDS), "of one size"),
        ((IDENTITY_TRANSITIONS[0], ZERO_REWARDS), "transitions must have shape"),
        (([[[1.0], [0.5, 0.5]]], ZERO_REWARDS), "different lengths"),
        ((IDENTITY_TRANSITIONS, ZERO_REWARDS.T), "rewards must have shape"),
        ((IDENTITY_TRANSITIONS, ZERO_REWARDS + np.inf), "rewards contains NaN or infinity"),
        ((IDENTITY_TRANSITIONS, ZERO_REWARDS.astype(str)), "real numbers"),
        ((IDENTITY_TRANSITIONS, ZERO_REWARDS, 1.0), "discount"),
        ((IDENTITY_TRANSITIONS, ZERO_REWARDS, 0.9, [1, 1, 0]), "start sums to 2, not 1"),
    ],
)
def test_invalid_mdp_is_rejected(arguments, message):
    with pytest.raises(PcmetaError, match=message):
        MDP(*arguments)


def test_rows_are_renormalized_without_modifying_input():
    matrix = sparse.eye_array(3, format="csr") * 0.999995
    assert (MDP([matrix], ZERO_REWARDS[:1]).transitions == np.eye(3)).all()
    assert (matrix.data == 0.999995).all()


def test_row_sum_error_equal_to_tolerance_is_accepted():
    row = [0.5, 0.49999]
    mdp = MDP([[row, row]], [[0, 0]], start=row)
    np.testing.assert_allclose([*mdp.transitions[0], mdp.start], [np.divide(row, 0.99999)] * 3)


@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_integer_transitions_use_float64_resolution(dtype):
    mdp = MDP(IDENTITY_TRANSITIONS.astype(dtype), [[1, 1 + 1e-8, 1]] * 2)
    assert bisimulation(mdp).tolist() == [0, 1, 0]


def test_column_world_values_match_closed_form():
    mdp = column_world()
    np.testing.assert_allclose(mdp.value(mdp.compute_optimal_policy()), np.tile([9, 10, 10], 30))
    np.testing.assert_allclose(
        mdp.compute_optimal_policy()[:3], [[0, 1, 0, 0]] * 2 + [[1 / 3] * 3 + [0]]
    )


@pytest.mark.parametrize("seed", range(3))
def test_policy_iteration_matches_best_deterministic_policy(seed):
    rng = np.random.default_rng(seed)
    mdp = MDP(rng.dirichlet(np.full(4, 0.3), (2, 4)), rng.normal(size=(2, 4)))
    values = [
        mdp.value(np.eye(2)[list(actions)]) for actions in itertools.product(range(2), repeat=4)
    ]
    np.testing.assert_allclose(mdp.value(mdp.compute_optimal_policy()), np.max(values, 0))


def test_task_families_have_published_sizes_and_structure():
    assert [len(family()) for family in TASK_FAMILIES.values()] == [3, 100, 36, 144]
    partitions = {tuple(bisimulation(task)) for task in make_random_tasks(5)}
    assert len(partitions) == 1
    assert max(partitions.pop()) == 2
    right, left = make_grid_tasks(walls=True)[0].transitions[[1, 3]]
    assert (right[0, 0], right[3, 3], left[4, 4], right[6, 7]) == (1, 1, 1, 0.95)


def test_sample_frequencies_match_transition_probabilities():
    mdp = make_random_tasks(1)[0]
    data = sample_transitions(mdp, 4000)
    counts = np.zeros_like(mdp.transitions)
    np.add.at(counts, (data.action, data.state, data.next_state), 1)
    np.testing.assert_allclose(counts / 4000, mdp.transitions, atol=0.04)  # five standard errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [0], [0, 0], [1, 0]), "one entry for each row"),
        (([], [], [], []), "at least one"),
        (([0, 1], [0, 2], [0, 0], [1, 0]), "no transition has action 1"),
        (([0, 1], [0, 0], [0, 0], [1, 2]), "must also occur as a state"),
        (([0.0, 1.0], [0, 0], [0, 0], [1, 0]), "integers"),
        (([0, 1], [0, 0], [0, np.nan], [1, 0]), "NaN"),
        (([[0.5], [1]], [0, 0], [0, 0], [1, 0]), "next_state has shape"),
    ],
)
def test_invalid_transitions_are_rejected(arguments, message):
    with pytest.raises(PcmetaError, match=message):
        Transitions(*arguments)


def test_single_state_value_is_geometric_series():
    assert MDP([[[1]]], [[2]], discount=0.5).value([[1]]).tolist() == [4]
