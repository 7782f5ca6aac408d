"""Sets of beliefs: the Bayes filter, hashing, and enumeration or sampling of reachable beliefs."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt
from scipy import sparse

from pcmeta.pomdp.dynamics import Dynamics
from pcmeta.pomdp.limits import MAX_ENTRIES
from pcmeta.pomdp.storage import Matrix, optimize_matrix_format

type BeliefMatrix = sparse.csr_array  # [beliefs, states]

_SAMPLES_PER_STEP = 4
_MAX_SAMPLED_STEPS = 16


class BeliefEdges(NamedTuple):
    """The non-terminal transitions (b, a, z) → b′ from a set of beliefs, sorted by source.

    Attributes:
        source: The index of b in the set.
        source_action: The flat index of (b, a), which is `source × action_count + a`.
        signal: z.
        probability: P(z | b, a), which is positive.
        successor: The next beliefs b′, [edges, states].
    """

    source: Int[np.ndarray, " edges"]
    source_action: Int[np.ndarray, " edges"]
    signal: Int[np.ndarray, " edges"]
    probability: Float[np.ndarray, " edges"]
    successor: Matrix

    def limit_sources(self, source_count: int) -> BeliefEdges:
        """Return the edges from the first `source_count` beliefs."""
        stop = np.searchsorted(self.source, source_count)
        return BeliefEdges(*(field[:stop] for field in self))

    def optimize_format(self) -> BeliefEdges:
        """Return the edges with `successor` in the matrix format that multiplies fastest."""
        return self._replace(successor=optimize_matrix_format(self.successor))


class ReachableBeliefs(NamedTuple):
    """The beliefs that any actions can reach, in breadth-first order.

    Attributes:
        beliefs: The distinct beliefs.
        counts: For each timestep t, how many of `beliefs` can be reached within t steps.
    """

    beliefs: BeliefMatrix
    counts: Int[np.ndarray, " steps"]


class BeliefFilter:
    """The Bayes filter of `dynamics`: b′(s′) ∝ Σ_s b(s) P(z, s′ | s, a), for non-terminal z."""

    def __init__(self, dynamics: Dynamics) -> None:
        self.dynamics = dynamics.drop_terminal_arrivals()
        self._kernel = optimize_matrix_format(self.dynamics.kernel)

    def expand_beliefs(self, beliefs: BeliefMatrix) -> BeliefEdges:
        """Apply the filter to each of `beliefs`, for every action and every possible signal."""
        dynamics = self.dynamics
        action_count, signal_count = dynamics.is_possible.shape
        joint = sparse.csr_array(beliefs @ self._kernel)  # P(z, s′ | b, a), [beliefs, arrivals]
        joint.sort_indices()
        # Arrivals are sorted by branch, so the entries of each edge are contiguous.
        row_offsets = np.arange(joint.shape[0]) * (action_count * signal_count)
        edge_ids = row_offsets.repeat(np.diff(joint.indptr)) + dynamics.branch[joint.indices]
        indptr = np.flatnonzero(np.diff(edge_ids, prepend=-1, append=-1))
        probability = np.add.reduceat(joint.data, indptr[:-1])
        posterior = joint.data / probability.repeat(np.diff(indptr))
        edge_count = len(probability)
        successor = sparse.csr_array(
            (posterior, dynamics.next_state[joint.indices], indptr if edge_count else [0]),
            shape=(edge_count, beliefs.shape[1]),
        )
        source_action, signal = np.divmod(edge_ids[indptr[:-1]], signal_count)
        source = source_action // action_count
        return BeliefEdges(source, source_action, signal, probability, successor)

    def count_successor_entries(self, beliefs: BeliefMatrix) -> Int[np.ndarray, " beliefs"]:
        """Bound the total number of non-zeros in the successors of each of `beliefs`."""
        kernel = self.dynamics.kernel
        entries_by_state = np.diff(kernel.indptr).astype(int)
        return np.minimum(beliefs.astype(bool) @ entries_by_state, kernel.shape[1])

    def truncate_to_entry_limit(self, beliefs: BeliefMatrix) -> BeliefMatrix:
        """Return the longest prefix of `beliefs` whose successors fit in `MAX_ENTRIES`."""
        total_entries = self.count_successor_entries(beliefs).cumsum()
        return beliefs[: np.searchsorted(total_entries, MAX_ENTRIES, "right")]


def stack_rows(matrices: Sequence[sparse.sparray]) -> sparse.csr_array:
    """Concatenate the rows of the sparse `matrices` into one CSR array."""
    return sparse.vstack(matrices, format="csr")


def hash_beliefs(beliefs: BeliefMatrix) -> UInt[np.ndarray, " beliefs"]:
    """Hash each of `beliefs`, rounded to 12 significant digits. Entries below 1e-42 count as 0."""
    quantized = _quantize_probabilities(beliefs.data) - _quantize_probabilities(np.zeros(1))
    entries = quantized.view(np.uint64), beliefs.indices, beliefs.indptr
    return sparse.csr_array(entries, beliefs.shape) @ _get_hash_multipliers(beliefs.shape[1])


def _quantize_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Round off the last 12 bits of each float, and return the others as an integer."""
    # The rounding is relative, because later evidence can make a tiny probability large.
    return ((probabilities + 1e-30).view(np.int64) + (1 << 11)) >> 12


def hash_rows(rows: Int[np.ndarray, "rows columns"]) -> UInt[np.ndarray, " rows"]:
    """Return a 64-bit hash of each of `rows`. Sorting hashes is much faster than sorting rows."""
    return rows.view(np.uint64) @ _get_hash_multipliers(rows.shape[1])


@cache
def _get_hash_multipliers(count: int) -> UInt[np.ndarray, " count"]:
    return np.random.PCG64(0).random_raw(count) | np.uint64(1)


def select_new_beliefs(candidates: BeliefMatrix, known: BeliefMatrix) -> BeliefMatrix:
    """Return the distinct `candidates` that are not in `known`, in their original order."""
    hashes = np.concatenate([hash_beliefs(known), hash_beliefs(candidates)])
    first_indices = np.unique(hashes, return_index=True)[1] - known.shape[0]
    return candidates[np.sort(first_indices[first_indices >= 0])]


def enumerate_reachable(
    belief_filter: BeliefFilter, start: BeliefMatrix, horizon: int, max_belief_count: int
) -> ReachableBeliefs | None:
    """Enumerate the beliefs at which an action can be taken, by breadth-first search.

    Args:
        belief_filter: The model's Bayes filter.
        start: The initial belief, [1, states].
        horizon: The number of steps.
        max_belief_count: The number of beliefs above which the search is abandoned.

    Returns:
        The beliefs, or None if there are too many or their successors exceed `MAX_ENTRIES`.
    """
    layers, seen, entry_count = [start], set(hash_beliefs(start).tolist()), 0
    while len(layers) < horizon and layers[-1].shape[0]:
        successors = belief_filter.expand_beliefs(layers[-1]).successor
        hashes, first_indices = np.unique(hash_beliefs(successors), return_index=True)
        is_new = [belief_hash not in seen for belief_hash in hashes.tolist()]
        layers.append(successors[first_indices[is_new]])
        seen.update(hashes.tolist())
        entry_count += belief_filter.count_successor_entries(layers[-1]).sum()
        if len(seen) > max_belief_count or entry_count > MAX_ENTRIES:
            return None
    counts = np.cumsum([layer.shape[0] for layer in layers])
    return ReachableBeliefs(stack_rows(layers), np.pad(counts, (0, horizon - len(counts)), "edge"))


def sample_reachable(
    belief_filter: BeliefFilter, start: BeliefMatrix, horizon: int
) -> BeliefMatrix:
    """Sample a few beliefs that the uniform policy visits, with a fixed seed.

    Args:
        belief_filter: The model's Bayes filter.
        start: The initial belief, [1, states].
        horizon: The number of steps.

    Returns:
        `start`, followed by the samples of each timestep. They may repeat.
    """
    rng = np.random.default_rng(0)
    layers = [start]
    for _ in range(min(horizon - 1, _MAX_SAMPLED_STEPS)):
        edges = belief_filter.expand_beliefs(layers[-1])
        if not len(edges.source):
            break
        probabilities = edges.probability / edges.probability.sum()
        sampled_edges = rng.choice(len(probabilities), _SAMPLES_PER_STEP, p=probabilities)
        layers.append(edges.successor[sampled_edges])
    return stack_rows(layers)
