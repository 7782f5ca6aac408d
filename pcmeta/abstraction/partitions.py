"""Partitions of a state space: enumeration, validation, and compression of an MDP.

A partition is an array with each state's block index. Blocks are numbered in order of first
appearance, so two partitions are the same if and only if their arrays are equal.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike
from scipy import sparse

from pcmeta.abstraction.mdp import MDP
from pcmeta.errors import check_input

Partition = Int[np.ndarray, " states"]
Partitions = Int[np.ndarray, "partitions states"]

# 12 states have 4,213,597 partitions; 13 have 27,644,437.
MAX_ENUMERATED_STATES = 12
# The scoring kernels unroll their sums over actions, so compile time grows with the action count.
MAX_SCORED_ACTIONS = 16


def check_scorable(mdp: MDP) -> None:
    """Raise PcmetaError if `mdp` has too many states or actions to score all its partitions."""
    check_input(
        mdp.state_count <= MAX_ENUMERATED_STATES and mdp.action_count <= MAX_SCORED_ACTIONS,
        f"cannot score the partitions of {mdp.state_count} states with {mdp.action_count} actions: "
        f"the limit is {MAX_ENUMERATED_STATES} states and {MAX_SCORED_ACTIONS} actions",
    )


def check_task_family(tasks: Sequence[MDP]) -> None:
    """Raise PcmetaError unless partitions can be transferred between `tasks`."""
    for task in tasks:
        check_scorable(task)
    check_input(len(tasks) >= 2, f"transfer needs at least 2 tasks, not {len(tasks)}")
    state_counts = sorted({task.state_count for task in tasks})
    check_input(
        len(state_counts) == 1, f"tasks must have the same number of states, not {state_counts}"
    )
    check_input(state_counts[0] >= 2, f"transfer needs at least 2 states, not {state_counts[0]}")


def enumerate_partitions(state_count: int) -> Partitions:
    """Return every partition of `state_count` states, in lexicographic order."""
    check_input(
        1 <= state_count <= MAX_ENUMERATED_STATES,
        f"state_count must be from 1 to {MAX_ENUMERATED_STATES}, not {state_count}",
    )
    partitions = np.zeros((1, 1), np.int8)
    for state in range(1, state_count):
        # The state joins one of the existing blocks, or starts a new one.
        prefix, block = np.nonzero(np.arange(state + 1) <= count_blocks(partitions)[:, None])
        partitions = np.column_stack([partitions[prefix], block.astype(np.int8)])
    return partitions


def count_blocks(partitions: Partitions) -> Int[np.ndarray, " partitions"]:
    """Return the number of blocks in each of `partitions`."""
    return partitions.max(-1) + 1


def labels_to_partition(labels: ArrayLike) -> Partition:
    """Return the partition in which states with equal `labels` share a block."""
    _, first_occurrence, label_index = np.unique(labels, return_index=True, return_inverse=True)
    return first_occurrence.argsort().argsort()[label_index]


def validate_partition(mdp: MDP, labels: ArrayLike, name: str) -> Partition:
    """Return `labels`, the argument `name`, as a partition; it must label each state of `mdp`."""
    check_input(
        np.shape(labels) == (mdp.state_count,),
        f"{name} has shape {np.shape(labels)}; expected ({mdp.state_count},), one for each state",
    )
    return labels_to_partition(labels)


def compress(mdp: MDP, labels: ArrayLike) -> MDP:
    """Build the MDP over blocks: M_a = Φ⁺T_aΦ and w_a = Φ⁺r_a, where Φ⁺ averages within a block.

    Args:
        mdp: The MDP, with transitions T and rewards r.
        labels: A label for each state. States with equal labels form a block, which is a column of
            the indicator matrix Φ.

    Returns:
        An MDP with one state for each block, in order of first appearance.
    """
    partition = validate_partition(mdp, labels, "labels")
    states = np.arange(mdp.state_count)
    membership = sparse.csr_array((np.ones(mdp.state_count), (states, partition)))
    averaging = sparse.diags_array(1 / np.bincount(partition)) @ membership.T
    transitions = [
        averaging @ (mdp.get_action_transitions(action) @ membership)
        for action in range(mdp.action_count)
    ]
    return MDP(transitions, mdp.rewards @ averaging.T, mdp.discount, mdp.start @ membership)
