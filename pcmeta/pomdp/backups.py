"""Bellman backups over beliefs, for a lower and for an upper bound on the optimal value.

The lower bound uses the point-based backup of Pineau, Gordon and Thrun (2003), "Point-based value
iteration: an anytime algorithm for POMDPs". The upper bound uses the fast informed bound of
Hauskrecht (2000), "Value-function approximations for partially observable Markov decision
processes".
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from pcmeta.pomdp.beliefs import BeliefEdges, BeliefFilter, hash_rows
from pcmeta.pomdp.dynamics import Dynamics
from pcmeta.pomdp.storage import Matrix, estimate_product_cost, optimize_matrix_format

# Large products are computed in blocks of about this many entries, which fit in the CPU's cache.
BLOCK_ENTRIES = 1 << 17

AlphaVectors = Float[np.ndarray, "vectors states"]
# One set of alpha vectors for each timestep. The sets may differ in size.
AlphaVectorsByStep = list[Float[np.ndarray, "_ states"]]


class PointBackup(NamedTuple):
    """The maximisers of a point-based backup, from which its alpha vectors can be built.

    Attributes:
        values: The backed-up value of each belief.
        actions: The best action at each belief.
        successor_vectors: The index of the best alpha vector at each edge's successor belief.
        successor_values: The value of that vector at that belief.
    """

    values: Float[np.ndarray, " beliefs"]
    actions: Int[np.ndarray, " beliefs"]
    successor_vectors: Int[np.ndarray, " edges"]
    successor_values: Float[np.ndarray, " edges"]


class BestVectors(NamedTuple):
    """The index of the maximising alpha vector at each belief, and its value there."""

    indices: Int[np.ndarray, " beliefs"]
    values: Float[np.ndarray, " beliefs"]


class VectorGroups(NamedTuple):
    """The index of the first vector of each group of duplicates, and the group of each vector."""

    first_indices: Int[np.ndarray, " groups"]
    group_indices: Int[np.ndarray, " vectors"]


class _ActionArrivals(NamedTuple):
    """The non-terminal arrivals of one action."""

    signal: Int[np.ndarray, " arrivals"]
    next_state: Int[np.ndarray, " arrivals"]
    discounted_kernel: Matrix  # [states, arrivals]: γ P(z, s′ | s, a)


class BellmanOperator:
    """The backups of the model `dynamics` at the discount `gamma`.

    Attributes:
        rewards: The expected reward r(s, a), [actions, states].
        belief_filter: The Bayes filter of `dynamics`.
        vector_cost: The mean cost of building one alpha vector.
    """

    def __init__(self, dynamics: Dynamics, gamma: float) -> None:
        self.gamma = gamma
        self.rewards = dynamics.expected_reward
        self.action_count, self.signal_count = dynamics.is_possible.shape
        self.state_count = self.rewards.shape[1]
        self.belief_filter = BeliefFilter(dynamics)
        self._arrivals_by_action = list(_split_by_action(self.belief_filter.dynamics, gamma))
        self.vector_cost = np.mean(list(map(_estimate_vector_cost, self._arrivals_by_action)))
        uniform = sparse.csr_array(np.full((1, self.state_count), 1 / self.state_count))
        self._uniform_edges = self.belief_filter.expand_beliefs(uniform).optimize_format()

    @cached_property
    def _corner_edges(self) -> BeliefEdges:
        """The edges from the corners of the simplex: the beliefs that are certain of a state."""
        corners = sparse.eye_array(self.state_count, format="csr")
        return self.belief_filter.expand_beliefs(corners).optimize_format()

    def compute_action_values(
        self,
        rewards: Float[np.ndarray, "beliefs actions"],
        edges: BeliefEdges,
        successor_values: Float[np.ndarray, " edges"],
    ) -> Float[np.ndarray, "beliefs actions"]:
        """Compute Q(b, a) = r(b, a) + γ Σ_z P(z | b, a) V(b′).

        Args:
            rewards: r(b, a).
            edges: The edges from the beliefs b.
            successor_values: V(b′) at the successor of each edge.

        Returns:
            Q(b, a), [beliefs, actions].
        """
        weighted_values = edges.probability * successor_values
        next_values = np.bincount(edges.source_action, weighted_values, rewards.size)
        return rewards + self.gamma * next_values.reshape(rewards.shape)

    def back_up_beliefs(
        self, beliefs: Matrix, edges: BeliefEdges, vectors: AlphaVectors
    ) -> PointBackup:
        """Compute max_a Q(b, a) at each belief, where V(b′) = max_α α · b′.

        Args:
            beliefs: The beliefs b, [beliefs, states].
            edges: The edges from `beliefs`.
            vectors: The alpha vectors of the next timestep.

        Returns:
            The values, and the actions and vectors that attain them.
        """
        best = find_best_vectors(edges.successor, vectors)
        action_values = self.compute_action_values(beliefs @ self.rewards.T, edges, best.values)
        actions = action_values.argmax(1)
        values = action_values[np.arange(len(actions)), actions]
        return PointBackup(values, actions, best.indices, best.values)

    def build_alpha_vectors(
        self,
        backup: PointBackup,
        edges: BeliefEdges,
        vectors: AlphaVectors,
        belief_indices: Int[np.ndarray, " selected"],
    ) -> Float[np.ndarray, "selected states"]:
        """Build α(s) = r(s, a) + γ Σ_{z, s′} P(z, s′ | s, a) α_z(s′) at some of the beliefs.

        Here a is the action that `backup` chose at the belief, and α_z the vector that it chose
        for signal z.

        Args:
            backup: A result of `back_up_beliefs`.
            edges: The edges that `backup` was computed from.
            vectors: The alpha vectors that `backup` was computed from.
            belief_indices: The beliefs at which to build a vector.

        Returns:
            One alpha vector for each of `belief_indices`.
        """
        actions = backup.actions[belief_indices]
        # A signal that is impossible at this belief is possible at others, where the vector is
        # also used. It gets the α_z that is best after the uniform belief.
        uniform_edges = self._uniform_edges
        fallback = np.zeros((self.action_count, self.signal_count), int)
        fallback[uniform_edges.source_action, uniform_edges.signal] = find_best_vectors(
            uniform_edges.successor, vectors
        ).indices
        vector_by_signal = fallback[actions]

        # The row of the result that each (belief, action) belongs to, or -1 if it is not built.
        output_rows = np.full(len(backup.actions) * self.action_count, -1)
        output_rows[belief_indices * self.action_count + actions] = np.arange(len(belief_indices))
        edge_rows = output_rows[edges.source_action]
        used = np.flatnonzero(edge_rows >= 0)
        vector_by_signal[edge_rows[used], edges.signal[used]] = backup.successor_vectors[used]

        new_vectors = self.rewards[actions]
        for action in np.flatnonzero(np.bincount(actions)):
            signal, next_state, discounted_kernel = self._arrivals_by_action[action]
            rows = np.flatnonzero(actions == action)
            vector_offsets = vector_by_signal[rows].T * self.state_count
            flat_indices = vector_offsets[signal] + next_state[:, None]
            new_vectors[rows] += (discounted_kernel @ vectors.take(flat_indices)).T
        return new_vectors

    def back_up_informed_bound(self, vectors: AlphaVectors) -> Float[np.ndarray, "actions states"]:
        """Back up `vectors`, the fast informed bound of the next timestep, by one step.

        α_a(s) = r(s, a) + γ Σ_z max_α′ Σ_s′ P(z, s′ | s, a) α′(s′). This is the value for an agent
        that observes each state one step late, so it is an upper bound, and tighter than QMDP.
        """
        values = find_best_vectors(self._corner_edges.successor, vectors).values
        return self.compute_action_values(self.rewards.T, self._corner_edges, values).T

    def estimate_backup_cost(
        self, edges: BeliefEdges, input_vector_count: int, output_vector_count: int
    ) -> float:
        """Estimate the cost of `back_up_beliefs` and `build_alpha_vectors` together.

        Args:
            edges: The edges from the beliefs that are backed up.
            input_vector_count: The number of alpha vectors of the next timestep.
            output_vector_count: The number of alpha vectors that are built.
        """
        cost_per_input = estimate_product_cost(edges.successor)
        cost_per_input += estimate_product_cost(self._uniform_edges.successor)
        overhead = 100_000 + 40 * len(edges.source)
        return (
            overhead + input_vector_count * cost_per_input + output_vector_count * self.vector_cost
        )

    @cached_property
    def informed_backup_cost(self) -> float:
        """The estimated cost of `back_up_informed_bound`."""
        edges = self._corner_edges
        return 20 * len(edges.source) + self.action_count * estimate_product_cost(edges.successor)


def _split_by_action(dynamics: Dynamics, gamma: float) -> Iterator[_ActionArrivals]:
    action_count, signal_count = dynamics.is_possible.shape
    discounted_kernel = gamma * dynamics.kernel.tocsc()
    for start, stop in pairwise(np.searchsorted(dynamics.action, np.arange(action_count + 1))):
        yield _ActionArrivals(
            signal=dynamics.branch[start:stop] % signal_count,
            next_state=dynamics.next_state[start:stop],
            discounted_kernel=optimize_matrix_format(discounted_kernel[:, start:stop]),
        )


def _estimate_vector_cost(arrivals: _ActionArrivals) -> float:
    kernel = arrivals.discounted_kernel
    return 150 + 2 * sum(kernel.shape) + estimate_product_cost(kernel)


def find_best_vectors(beliefs: Matrix, vectors: AlphaVectors) -> BestVectors:
    """Return the argmax and the maximum of α · b over `vectors`, for each b in `beliefs`."""
    belief_count = beliefs.shape[0]
    indices, values = np.empty(belief_count, int), np.empty(belief_count)
    block_size = max(64, BLOCK_ENTRIES // len(vectors))
    columns = vectors.T.copy()
    for start in range(0, belief_count, block_size):
        block = slice(start, start + block_size)
        products = (beliefs if belief_count <= block_size else beliefs[block]) @ columns
        indices[block] = products.argmax(1)
        values[block] = products.take(indices[block] + np.arange(0, products.size, len(vectors)))
    return BestVectors(indices, values)


def deduplicate_vectors(vectors: AlphaVectors) -> VectorGroups:
    """Group those of `vectors` that are equal up to rounding error."""
    resolution = max(np.abs(vectors).max() * 1e-13, np.finfo(float).tiny)
    hashes = hash_rows(np.rint(vectors / resolution).astype(np.int64))
    _, first_indices, group_indices = np.unique(hashes, return_index=True, return_inverse=True)
    return VectorGroups(first_indices, group_indices)


def pad_and_stack_vectors(vectors: AlphaVectorsByStep) -> Float[np.ndarray, "steps vectors states"]:
    """Stack the sets of `vectors`, padding each by repeating its last vector."""
    indices = np.arange(max(map(len, vectors)))
    return np.stack([step_vectors.take(indices, axis=0, mode="clip") for step_vectors in vectors])
