"""Validated tabular MDPs, with exact policy evaluation and policy iteration."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy import sparse

from pcmeta.abstraction.config import DEFAULT_DISCOUNT, validate_discount
from pcmeta.errors import PcmetaError, check_input
from pcmeta.pomdp.arrays import as_real_array, find_unnormalized_row, normalize_distributions
from pcmeta.pomdp.chains import solve_discounted_values

Policy = Float[np.ndarray, "states actions"]
Values = Float[np.ndarray, " states"]


class MDP:
    """A finite MDP without termination. A terminal state is an absorbing one with no reward.

    Args:
        transitions: P(s′ | s, a) as an [actions, states, states] array, or as one SciPy sparse
            matrix for each action. Rows that sum to within 1e-5 of 1 are renormalized.
        rewards: The expected reward r(s, a), [actions, states].
        discount: γ, with 0 < γ < 1.
        start: The initial state distribution, [states]. By default uniform.

    Attributes:
        state_count: The number of states.
        action_count: The number of actions.
        transition_matrix: The transitions as one sparse matrix. Row a·states + s is P(· | s, a).
        resolution: The relative tolerance for comparing numbers, given the input's precision.

    Raises:
        PcmetaError: If a shape is wrong, a value is not finite, or a row is not a distribution.
    """

    def __init__(
        self,
        transitions: ArrayLike | Sequence[sparse.sparray],
        rewards: ArrayLike,
        discount: float = DEFAULT_DISCOUNT,
        start: ArrayLike | None = None,
    ) -> None:
        matrix = _stack_transitions(transitions)
        rewards = as_real_array(rewards, "rewards")
        self.state_count: int = matrix.shape[1]
        self.action_count: int = matrix.shape[0] // self.state_count
        expected_shape = self.action_count, self.state_count
        check_input(
            rewards.shape == expected_shape,
            f"rewards must have shape [actions, states] = {expected_shape}, not {rewards.shape}",
        )
        self.discount = validate_discount(discount)
        is_low_precision = any(
            array.dtype.kind == "f" and array.dtype.itemsize < 8 for array in (matrix, rewards)
        )
        self.resolution = 1e-6 if is_low_precision else 1e-10
        self.transition_matrix = _normalize_transitions(matrix.astype(float))
        self.rewards = rewards.astype(float)
        if start is None:
            start = np.full(self.state_count, 1 / self.state_count)
        self.start = normalize_distributions(start, (self.state_count,), "start")

    def __repr__(self) -> str:
        return (
            f"MDP(states={self.state_count}, actions={self.action_count}, discount={self.discount})"
        )

    @property
    def transitions(self) -> Float[np.ndarray, "actions states states"]:
        """The transitions as a dense array."""
        return self.transition_matrix.toarray().reshape(self.action_count, self.state_count, -1)

    @property
    def reward_scale(self) -> float:
        """The largest absolute reward, or 1 if all rewards are zero."""
        return float(np.abs(self.rewards).max()) or 1.0

    def get_action_transitions(self, action: int) -> sparse.csr_array:
        """Return P(s′ | s, `action`) as a sparse [states, states] matrix."""
        return self.transition_matrix[action * self.state_count : (action + 1) * self.state_count]

    def value(self, policy: ArrayLike) -> Values:
        """Evaluate a policy exactly: V = (I − γ P_π)⁻¹ r_π.

        Args:
            policy: π(a | s), [states, actions].

        Returns:
            The expected discounted return from each state, [states].
        """
        policy = normalize_distributions(policy, (self.state_count, self.action_count), "policy")
        action_weights = sparse.hstack(
            [sparse.diags_array(column) for column in policy.T], format="csr"
        )
        return solve_discounted_values(
            action_weights @ self.transition_matrix,
            action_weights @ self.rewards.ravel(),
            self.discount,
        )

    def compute_optimal_policy(self) -> Policy:
        """Return π(a | s), [states, actions], by policy iteration; uniform over optimal actions."""
        tolerance = self.resolution * self.reward_scale / (1 - self.discount)
        actions, states = self.rewards.argmax(0), np.arange(self.state_count)
        while True:
            values = self.value(np.eye(self.action_count)[actions])
            next_values = (self.transition_matrix @ values).reshape(self.rewards.shape)
            action_values = (self.rewards + self.discount * next_values).T
            is_improvable = action_values.max(1) > action_values[states, actions] + tolerance
            if not is_improvable.any():
                return make_greedy_policy(action_values, tolerance)
            actions = np.where(is_improvable, action_values.argmax(1), actions)


def make_episodic_mdp(
    rewards: Float[np.ndarray, "states actions"],
    termination_probability: Float[np.ndarray, "states actions"],
    *,
    source: Int[np.ndarray, " edges"],
    successor: Int[np.ndarray, " edges"],
    probability: Float[np.ndarray, " edges"],
    discount: float = DEFAULT_DISCOUNT,
    start: ArrayLike | None = None,
) -> MDP:
    """Build an MDP from an edge list, and append an absorbing terminal state.

    Args:
        rewards: The expected reward of each state and action.
        termination_probability: The probability of moving to the terminal state.
        source: Each edge's state × actions + action.
        successor: Each edge's next state.
        probability: Each edge's probability. Those of duplicate edges are summed.
        discount: γ.
        start: The initial state distribution, including the terminal state. By default uniform.
    """
    terminal_state, action_count = rewards.shape
    pair_count = (terminal_state + 1) * action_count
    rows = np.concatenate([source, np.arange(pair_count)])
    columns = np.concatenate([successor, np.full(pair_count, terminal_state)])
    entries = np.concatenate([probability, termination_probability.ravel(), np.ones(action_count)])
    matrix = sparse.csr_array((entries, (rows, columns)))
    transitions = [matrix[action::action_count] for action in range(action_count)]
    return MDP(transitions, np.vstack([rewards, np.zeros(action_count)]).T, discount, start)


def make_greedy_policy(
    action_values: Float[np.ndarray, "states actions"], tolerance: float
) -> Policy:
    """Return the policy that is uniform over the `action_values` within `tolerance` of the best.

    Unlike an argmax, it does not depend on the order of the actions.
    """
    is_best = action_values >= action_values.max(1, keepdims=True) - tolerance
    return is_best / is_best.sum(1, keepdims=True)


def make_epsilon_greedy_policy(policy: Policy, epsilon: float) -> Policy:
    """Return the policy that is uniform with probability `epsilon`, and otherwise `policy`."""
    return (1 - epsilon) * policy + epsilon / policy.shape[1]


def _stack_transitions(transitions: ArrayLike | Sequence[sparse.sparray]) -> sparse.csr_array:
    """Validate the shape of `transitions`, and return an [actions × states, states] matrix."""
    if isinstance(transitions, Sequence) and transitions and all(map(sparse.issparse, transitions)):
        matrices = [sparse.csr_array(matrix) for matrix in transitions]
        shapes = {matrix.shape for matrix in matrices}
        state_count = matrices[0].shape[0]
        check_input(
            shapes == {(state_count, state_count)} and state_count > 0,
            f"sparse transitions must be square and of one size, not {sorted(shapes)}",
        )
        stacked = sparse.vstack(matrices, format="csr")
        as_real_array(stacked.data, "transitions")  # raises on a NaN or an infinity
        return stacked
    dense = as_real_array(transitions, "transitions")
    check_input(
        dense.ndim == 3 and dense.shape[1] == dense.shape[2] and dense.size > 0,
        f"transitions must have shape [actions, states, states], not {dense.shape}",
    )
    # SciPy has no half-precision matrices.
    dtype = np.result_type(dense, np.float32) if dense.dtype.kind == "f" else float
    return sparse.csr_array(dense.reshape(-1, dense.shape[2]).astype(dtype, copy=False))


def _normalize_transitions(matrix: sparse.csr_array) -> sparse.csr_array:
    """Check that each row of `matrix` is a distribution, and rescale it in place to sum to 1."""
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    check_input(
        (matrix.data > 0).all(),
        f"transitions contains the negative probability {matrix.data.min(initial=0):.8g}",
    )
    row_sums = matrix.sum(axis=1)
    if (row := find_unnormalized_row(matrix)) is not None:
        action, state = divmod(row[0], matrix.shape[1])
        raise PcmetaError(
            f"transitions from state {state} under action {action} "
            f"sum to {row_sums[row]:.8g}, not 1"
        )
    matrix.data /= np.repeat(row_sums, np.diff(matrix.indptr))
    return matrix
