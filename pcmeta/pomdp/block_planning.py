"""A finite-horizon planner whose alpha vectors each cover one block of states.

A backup then costs as much as a block is large, however many states the model has. A timestep's
vectors are *packed*: row i holds the i-th vector of every block that is reachable at that timestep,
in the columns of the block's colour.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from pcmeta.pomdp.backups import (
    BellmanOperator,
    PointBackup,
    deduplicate_vectors,
    pad_and_stack_vectors,
)
from pcmeta.pomdp.beliefs import BeliefEdges, BeliefMatrix, hash_beliefs, stack_rows
from pcmeta.pomdp.blocks import PADDING, StateBlocks
from pcmeta.pomdp.dynamics import Dynamics
from pcmeta.pomdp.limits import MAX_ENTRIES
from pcmeta.pomdp.search import GAP_TOLERANCE, MAX_VECTORS
from pcmeta.pomdp.storage import Matrix
from pcmeta.pomdp.trajectories import WeightedBeliefs, sample_policy_beliefs
from pcmeta.utils.progress import track_stage

_MAX_SAMPLED_VECTORS = 64  # per block and timestep, in a plan that is not exact
_MAX_ITERATION_COUNT = 8
_MAX_STALLED_ITERATIONS = 2  # consecutive ones that do not raise the lower bound
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 16, 2048  # beliefs per timestep
_COST_PER_STEP = 3e6
_COST_PER_SUCCESSOR_ENTRY = 100

PackedVectors = Float[np.ndarray, "_ columns"]


class BlockPlan(NamedTuple):
    """A `lower` and an `upper` bound on the optimal return, and vectors that attain the former.

    At timestep t, a belief with the probabilities p in one of `blocks` that has the colour c has
    a value of at least `max(p @ vectors[t, c])`.
    """

    lower: float
    upper: float
    blocks: StateBlocks
    vectors: Float[np.ndarray, "horizon+1 colors slots vectors"]


class _BeliefLevel(NamedTuple):
    """The distinct `beliefs` of one timestep, and their `edges` unless the level is the last.

    The successor of an edge is a one-hot row that selects a belief of the next level.
    """

    beliefs: BeliefMatrix
    edges: BeliefEdges | None


class _BackupResult(NamedTuple):
    """The packed `vectors` of each timestep, and whether any were dropped for the vector limit."""

    vectors: list[PackedVectors]
    was_pruned: bool


class _BlockBellmanOperator(BellmanOperator):
    """The backups of `dynamics` at the discount `gamma`, on vectors that are packed by `blocks`."""

    def __init__(self, dynamics: Dynamics, gamma: float, blocks: StateBlocks) -> None:
        super().__init__(dynamics, gamma)
        self.blocks, self.horizon = blocks, len(blocks.is_reachable)
        self.column_count = blocks.color_count * blocks.block_size
        self._columns = blocks.color[blocks.state_block] * blocks.block_size + blocks.state_slot
        self._column_one_hot = sparse.eye_array(self.column_count, format="csr")[self._columns]
        self._corners = sparse.eye_array(self.state_count, format="csr")
        is_state = blocks.states != PADDING
        probabilities = is_state / is_state.sum(1, keepdims=True)
        self.uniform_beliefs = sparse.csr_array(
            (probabilities[is_state], (is_state.nonzero()[0], blocks.states[is_state])),
            (len(is_state), self.state_count),
        )
        nonterminal = self.belief_filter.dynamics
        entries = nonterminal.kernel.tocoo()
        rows = nonterminal.action[entries.col] * self.state_count + entries.row
        self._kernel_by_action = sparse.csr_array(  # [actions × states, arrivals]
            (entries.data, (rows, entries.col)),
            (self.action_count * self.state_count, entries.shape[1]),
        )

    def back_up_beliefs(
        self, beliefs: Matrix, edges: BeliefEdges, vectors: PackedVectors
    ) -> PointBackup:
        """Compute max_a Q(b, a) at `beliefs`, from their `edges` and the next packed `vectors`."""
        packed_edges = edges._replace(successor=edges.successor @ self._column_one_hot)
        return super().back_up_beliefs(beliefs, packed_edges, vectors)

    def evaluate_belief(self, belief: BeliefMatrix, vectors: PackedVectors) -> float:
        """Return the value of `belief`, [1, states], under the packed `vectors`."""
        return float((belief @ self._column_one_hot @ vectors.T).max())

    def get_belief_blocks(self, beliefs: BeliefMatrix) -> Int[np.ndarray, " beliefs"]:
        """Return the block of each of `beliefs`."""
        return self.blocks.state_block[beliefs.indices[beliefs.indptr[:-1]]]

    def list_corners(self, step: int) -> BeliefMatrix:
        """Return the beliefs that are certain of a state, in the blocks of timestep `step`."""
        states = self.blocks.states[self.blocks.is_reachable[step]]
        return self._corners[states[states != PADDING]]

    def build_block_vectors(
        self, beliefs: BeliefMatrix, next_vectors: PackedVectors
    ) -> Float[np.ndarray, "beliefs slots"]:
        """Back up `next_vectors` at each of `beliefs`, on the states of that belief's block."""
        dynamics = self.belief_filter.dynamics
        edges = self.belief_filter.expand_beliefs(beliefs)
        backup = self.back_up_beliefs(beliefs, edges, next_vectors)
        states = self.blocks.states[self.get_belief_blocks(beliefs)]
        rows = backup.actions[:, None] * self.state_count + np.maximum(states, 0)
        entries = self._kernel_by_action[rows.ravel()].tocoo()

        # Each entry continues with the vector that is best after its signal. If the signal is
        # impossible at the belief, that is row 0: the vector of the next block's uniform belief.
        branch_count, belief_indices = dynamics.is_possible.size, entries.row // states.shape[1]
        entry_keys = belief_indices.astype(int) * branch_count + dynamics.branch[entries.col]
        edge_keys = edges.source_action * self.signal_count + edges.signal
        edge = np.searchsorted(edge_keys, entry_keys)
        has_edge = np.append(edge_keys, -1)[edge] == entry_keys
        vector_indices = np.append(backup.successor_vectors, 0)[edge] * has_edge
        next_values = next_vectors[vector_indices, self._columns[dynamics.next_state[entries.col]]]
        expected_values = np.bincount(entries.row, entries.data * next_values, rows.size)
        vectors = self.rewards.take(rows) + self.gamma * expected_values.reshape(rows.shape)
        return np.where(states == PADDING, 0, vectors)


def plan_in_blocks(
    dynamics: Dynamics,
    start: Float[np.ndarray, " states"],
    blocks: StateBlocks,
    gamma: float,
    budget: float,
    max_enumerated_beliefs: int,
) -> BlockPlan:
    """Plan exactly if few beliefs are reachable, and otherwise at those that the policy visits.

    Args:
        dynamics: A result of `POMDP.dynamics`.
        start: The initial belief.
        blocks: The blocks of `dynamics` and `start`. They determine the horizon.
        gamma: The discount γ.
        budget: The approximate limit on the cost. One iteration always runs.
        max_enumerated_beliefs: The limit on the beliefs that are enumerated for one timestep.

    Returns:
        The plan. Its bounds are equal if it is exact.
    """
    bellman = _BlockBellmanOperator(dynamics, gamma, blocks)
    start_row = sparse.csr_array(start[None])
    entry_count = bellman.belief_filter.count_successor_entries(bellman.uniform_beliefs).mean()
    belief_cost = _COST_PER_SUCCESSOR_ENTRY * max(entry_count, 1)

    levels = _expand_levels(bellman, start_row, max_enumerated_beliefs, budget / belief_cost)
    upper = _compute_upper_bound(bellman, levels)
    vectors = _plan_exactly(bellman, levels) or _iterate_policies(
        bellman, start_row, upper, budget, belief_cost
    )
    lower = bellman.evaluate_belief(start_row, vectors[0])
    upper = lower if _has_converged(lower, upper) else upper
    return BlockPlan(lower, upper, blocks, _unpack_vectors(vectors, blocks))


def _has_converged(old_value: float, new_value: float) -> bool:
    return new_value - old_value <= GAP_TOLERANCE * abs(new_value)


def _expand_levels(
    bellman: _BlockBellmanOperator,
    start: BeliefMatrix,
    max_level_size: int,
    max_belief_count: float,
) -> list[_BeliefLevel]:
    """Enumerate the reachable beliefs of each timestep, until the horizon or a size limit."""
    levels: list[_BeliefLevel] = []
    beliefs, belief_count = start, 1
    while len(levels) + 1 < bellman.horizon and beliefs.shape[0]:
        if bellman.belief_filter.count_successor_entries(beliefs).sum() > MAX_ENTRIES:
            break
        edges = bellman.belief_filter.expand_beliefs(beliefs)
        _, first_edges, successor_indices = np.unique(
            hash_beliefs(edges.successor), return_index=True, return_inverse=True
        )
        belief_count += len(first_edges)
        if len(first_edges) > max_level_size or belief_count > max_belief_count:
            break
        selection = sparse.eye_array(len(first_edges), format="csr")[successor_indices]
        levels.append(_BeliefLevel(beliefs, edges._replace(successor=selection)))
        beliefs = edges.successor[first_edges]
    return [*levels, _BeliefLevel(beliefs, None)]


def _compute_upper_bound(bellman: _BlockBellmanOperator, levels: list[_BeliefLevel]) -> float:
    """Back up exactly through `levels`, from the fast informed bound at the last one."""
    *inner_levels, last_level = levels
    vectors = np.zeros((1, bellman.state_count))
    for _ in range(bellman.horizon - len(inner_levels)):
        vectors = bellman.back_up_informed_bound(vectors)
    values = (last_level.beliefs @ vectors.T).max(1)
    for beliefs, edges in reversed(inner_levels):
        assert edges is not None
        rewards = beliefs @ bellman.rewards.T
        values = bellman.compute_action_values(rewards, edges, edges.successor @ values).max(1)
    return float(values[0])


def _plan_exactly(
    bellman: _BlockBellmanOperator, levels: list[_BeliefLevel]
) -> list[PackedVectors] | None:
    """Back up all beliefs of `levels`. Return None if beliefs or vectors had to be left out."""
    last_level, missing_count = levels[-1], bellman.horizon - len(levels)
    if missing_count and last_level.beliefs.shape[0]:
        return None
    samples = [_weight_equally(level.beliefs) for level in levels + [last_level] * missing_count]
    result = _back_up_samples(bellman, samples, MAX_VECTORS)
    return None if result.was_pruned else result.vectors


def _weight_equally(beliefs: BeliefMatrix) -> WeightedBeliefs:
    return WeightedBeliefs(beliefs, np.ones(beliefs.shape[0]))


def _iterate_policies(
    bellman: _BlockBellmanOperator,
    start: BeliefMatrix,
    upper: float,
    budget: float,
    belief_cost: float,
) -> list[PackedVectors]:
    """Alternate between sampling the policy's beliefs and backing up. Return the best iterate."""
    step_budget = budget / bellman.horizon
    fixed_cost = _COST_PER_STEP + bellman.blocks.color_count * belief_cost
    iteration_count = int(np.clip(step_budget / (2 * fixed_cost), 1, _MAX_ITERATION_COUNT))
    affordable_count = (step_budget / iteration_count - fixed_cost) / belief_cost
    sample_size = int(np.clip(affordable_count, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))

    # The first policy is that of the corners, which is optimal once the state is known.
    samples = [_weight_equally(bellman.list_corners(step)) for step in range(bellman.horizon)]
    best_vectors = vectors = _back_up_samples(bellman, samples, _MAX_SAMPLED_VECTORS).vectors
    best_value = bellman.evaluate_belief(start, vectors[0])
    rng, stalled_count = np.random.default_rng(0), 0
    with track_stage("planning: improving the policy") as stage:
        for iteration in range(iteration_count):
            stage.fraction = iteration / iteration_count
            samples = sample_policy_beliefs(bellman, start, vectors, sample_size, rng)
            vectors = _back_up_samples(bellman, samples, _MAX_SAMPLED_VECTORS).vectors
            value = bellman.evaluate_belief(start, vectors[0])
            stalled_count = stalled_count + 1 if _has_converged(best_value, value) else 0
            if value >= best_value:
                best_value, best_vectors = value, vectors
            if stalled_count == _MAX_STALLED_ITERATIONS or _has_converged(best_value, upper):
                break
    return best_vectors


def _back_up_samples(
    bellman: _BlockBellmanOperator, samples: list[WeightedBeliefs], max_vectors: int
) -> _BackupResult:
    """Back up each timestep at its `samples` and at the uniform belief of each of its blocks."""
    blocks = bellman.blocks
    vectors_in_memory = MAX_ENTRIES // ((len(samples) + 1) * bellman.column_count)
    max_vectors = max(1, min(max_vectors, vectors_in_memory))
    vectors, was_pruned = [np.zeros((1, bellman.column_count))], False
    for sample, has_block in zip(samples[::-1], blocks.is_reachable[::-1], strict=True):
        if not has_block.any():  # every episode has ended
            vectors.append(vectors[0])
            continue
        is_valid = has_block[bellman.get_belief_blocks(sample.beliefs)]
        beliefs = stack_rows([bellman.uniform_beliefs[has_block], sample.beliefs[is_valid]])
        weights = np.append(np.full(has_block.sum(), np.inf), sample.weights[is_valid])
        built = bellman.build_block_vectors(beliefs, vectors[-1])
        colors = blocks.color[bellman.get_belief_blocks(beliefs)]
        packed = _pack_vectors(built, colors, weights, blocks.color_count, max_vectors + 1)
        was_pruned |= len(packed) > max_vectors
        vectors.append(packed[:max_vectors])
    return _BackupResult(vectors[::-1], was_pruned)


def _pack_vectors(
    vectors: Float[np.ndarray, "beliefs slots"],
    colors: Int[np.ndarray, " beliefs"],
    weights: Float[np.ndarray, " beliefs"],
    color_count: int,
    max_row_count: int,
) -> PackedVectors:
    """Pack each colour's distinct `vectors` by descending total weight, padded with its first."""
    groups = deduplicate_vectors(vectors).group_indices
    _, first_indices, groups = np.unique(
        groups * color_count + colors, return_index=True, return_inverse=True
    )
    order = first_indices[np.lexsort((-np.bincount(groups, weights), colors[first_indices]))]
    vectors, colors = vectors[order], colors[order]
    rows = np.arange(len(colors)) - np.searchsorted(colors, colors)
    packed = np.zeros((min(rows.max() + 1, max_row_count), color_count, vectors.shape[1]))
    packed[:, colors[rows == 0]] = vectors[rows == 0]
    is_kept = rows < max_row_count
    packed[rows[is_kept], colors[is_kept]] = vectors[is_kept]
    return packed.reshape(len(packed), -1)


def _unpack_vectors(
    vectors: list[PackedVectors], blocks: StateBlocks
) -> Float[np.ndarray, "steps colors slots vectors"]:
    stacked = pad_and_stack_vectors(vectors).swapaxes(1, 2)
    return np.ascontiguousarray(stacked).reshape(
        len(vectors), blocks.color_count, blocks.block_size, -1
    )
