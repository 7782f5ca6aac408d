"""A finite POMDP's sparse kernel P(z, s′ | s, a), in layouts with the static shapes that JAX needs.

A branch is a pair (action a, signal z), and an arrival is a branch with a next state s′.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int
from scipy import sparse

from pcmeta.pomdp.dynamics import Dynamics
from pcmeta.pomdp.storage import optimize_matrix_format

# These chunk sizes bound the memory that a batch of beliefs needs.
_ENTRIES_PER_CHUNK = 1 << 14  # of a sparse matrix
_PAIRS_PER_CHUNK = 1 << 12  # of a branch and an alpha vector
# The cost of a scatter-add per stored entry, relative to that of a dense product.
_SCATTER_COST = 100


class _ChunkedCooMatrix(struct.PyTreeNode):
    """A COO matrix whose entries are split into equal chunks, padded with zeros."""

    rows: Int[np.ndarray, "chunks entries"]
    columns: Int[np.ndarray, "chunks entries"]
    values: Float[np.ndarray, "chunks entries"]
    column_count: int = struct.field(pytree_node=False)


StaticMatrix = np.ndarray | _ChunkedCooMatrix


def to_static_matrix(matrix: sparse.sparray) -> StaticMatrix:
    """Convert `matrix` to a dense or a sparse pytree, whichever JAX multiplies faster."""
    converted = optimize_matrix_format(matrix, _SCATTER_COST)
    if isinstance(converted, np.ndarray):
        return converted
    entries = converted.tocoo()
    chunk_count = -(-entries.nnz // _ENTRIES_PER_CHUNK)
    rows, columns, values = (
        np.pad(array, (0, -entries.nnz % chunk_count)).reshape(chunk_count, -1)
        for array in (entries.row, entries.col, entries.data)
    )
    return _ChunkedCooMatrix(rows, columns, values, column_count=matrix.shape[1])


def multiply_vector_matrix(
    vector: Float[Array, " rows"], matrix: StaticMatrix | Array
) -> Float[Array, " columns"]:
    """Compute `vector @ matrix` at the full precision of their dtype."""
    if not isinstance(matrix, _ChunkedCooMatrix):
        return jnp.matmul(vector, matrix, precision="highest")

    def add_chunk(total: Array, chunk: _ChunkedCooMatrix) -> tuple[Array, None]:
        return total.at[chunk.columns].add(vector[chunk.rows] * chunk.values), None

    zeros = jnp.zeros(matrix.column_count, jnp.result_type(vector, matrix.values))
    return jax.lax.scan(add_chunk, zeros, matrix)[0]


class BranchKernels(struct.PyTreeNode):
    """The non-zeros of the kernel, sorted by branch, for filtering one signal at a time.

    Attributes:
        offsets: The entries of branch i are those from `offsets[i]` to `offsets[i + 1]`.
        state: Each entry's s.
        next_state: Each entry's s′.
        probability: Each entry's P(z, s′ | s, a).
        max_entry_count: The largest number of entries of one branch.
    """

    offsets: Int[np.ndarray, " branches+1"]
    state: Int[np.ndarray, " entries"]
    next_state: Int[np.ndarray, " entries"]
    probability: Float[np.ndarray, " entries"]
    max_entry_count: int = struct.field(pytree_node=False)

    @classmethod
    def from_dynamics(cls, dynamics: Dynamics) -> Self:
        """Sort the entries of `dynamics.kernel` by branch."""
        entries = dynamics.kernel.tocsc().tocoo()
        branches = np.arange(dynamics.is_possible.size + 1)
        offsets = np.searchsorted(dynamics.branch[entries.col], branches)
        return cls(
            offsets,
            state=entries.row,
            next_state=dynamics.next_state[entries.col],
            probability=entries.data,
            max_entry_count=int(np.diff(offsets).max()),
        )

    def compute_joint_probabilities(
        self, belief: Float[Array, " states"], branch: Array
    ) -> Float[Array, " states"]:
        """Return P(z, s′ | b, a) for each s′, where b is `belief` and (a, z) is `branch`."""
        kernels = jax.tree.map(jnp.asarray, self)
        entries = kernels.offsets[branch] + jnp.arange(self.max_entry_count)
        terms = belief[kernels.state[entries]] * kernels.probability[entries]
        terms = jnp.where(entries < kernels.offsets[branch + 1], terms, 0)
        return jnp.zeros_like(terms, shape=belief.shape).at[kernels.next_state[entries]].add(terms)


class BranchGroup(NamedTuple):
    """Non-terminal branches with similar numbers of arrivals, padded to one number of slots.

    Attributes:
        action: Each branch's action.
        kernel: The probability of the arrival in each slot, [states, branches × slots].
        next_state: The next state of each slot. It has no branch axis if all branches share it.
    """

    action: Int[np.ndarray, " branches"]
    kernel: StaticMatrix
    next_state: Int[np.ndarray, "*branches slots"]

    @classmethod
    def partition_branches(cls, dynamics: Dynamics) -> tuple[Self, ...]:
        """Group the branches of `dynamics` so that a group's sizes are within a factor of 4."""
        nonterminal = dynamics.drop_terminal_arrivals()
        branch_sizes = np.bincount(nonterminal.branch)[nonterminal.branch]  # by arrival
        buckets = np.floor(np.emath.logn(4, branch_sizes.max(initial=1) / branch_sizes))
        return tuple(
            cls._from_arrivals(nonterminal, np.flatnonzero(buckets == bucket))
            for bucket in np.unique(buckets)
        )

    @classmethod
    def _from_arrivals(cls, dynamics: Dynamics, arrivals: Int[np.ndarray, " arrivals"]) -> Self:
        branch, arrival_states = dynamics.branch[arrivals], dynamics.next_state[arrivals]
        _, first_arrivals, row = np.unique(branch, return_index=True, return_inverse=True)
        index_in_branch = np.arange(len(arrivals)) - first_arrivals[row]
        branch_count, max_branch_size = len(first_arrivals), index_in_branch.max() + 1
        # With shared slots, all branches are evaluated in one large product, which is faster.
        # Each branch gets its own slots if sharing would more than double their number.
        next_state, slot = np.unique(arrival_states, return_inverse=True)
        if len(next_state) > 2 * max_branch_size:
            next_state, slot = np.zeros((branch_count, max_branch_size), int), index_in_branch
            next_state[row, slot] = arrival_states
        slot_count = next_state.shape[-1]
        identity = sparse.eye_array(branch_count * slot_count, format="csr")
        kernel = to_static_matrix(dynamics.kernel[:, arrivals] @ identity[row * slot_count + slot])
        return cls(dynamics.action[arrivals[first_arrivals]], kernel, next_state)

    def compute_weighted_values(
        self, belief: Float[Array, " states"], vectors: Float[Array, "vectors states"]
    ) -> Float[Array, " branches"]:
        """Return P(z | b, a) V(b′) by branch, for b = `belief` and V(b′) = max(`vectors` @ b′)."""
        # V is positively homogeneous, so V of the unnormalised b′ includes the factor P(z | b, a).
        joint = multiply_vector_matrix(belief, self.kernel).reshape(len(self.action), -1)
        next_state = jnp.asarray(self.next_state)

        def evaluate_branch(inputs: tuple[Array, Array]) -> Array:
            branch_joint, branch_index = inputs
            states = next_state if next_state.ndim == 1 else next_state[branch_index]
            return multiply_vector_matrix(branch_joint, vectors.T[states]).max()

        batch_size = max(1, _PAIRS_PER_CHUNK // len(vectors))
        return jax.lax.map(evaluate_branch, (joint, jnp.arange(len(joint))), batch_size=batch_size)
