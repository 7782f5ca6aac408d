"""The coarsest bisimulation of a tabular MDP, by partition refinement.

Each round splits blocks by the probability of entering the splitters, which are the blocks that
the previous round created. The largest part of a split block is not a splitter: the probability of
entering it follows from those of the old block and of the other parts (Hopcroft's rule). Each
transition is therefore read at most log₂(states) times.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from pcmeta.abstraction.mdp import MDP
from pcmeta.abstraction.partitions import Partition, labels_to_partition, validate_partition


def bisimulation(mdp: MDP, keep_apart: ArrayLike | None = None) -> Partition:
    """Compute the coarsest partition that preserves expected rewards and transition probabilities.

    States s and u share a block only if r(s, a) = r(u, a) and P(B | s, a) = P(B | u, a) for every
    action a and block B.

    Args:
        mdp: The MDP. Sorted values count as equal while consecutive ones differ by at most
            `mdp.resolution`.
        keep_apart: An initial partition, as a label for each state, such as its timestep. States
            with different labels never share a block.

    Returns:
        Each state's block index, [states]. Blocks are numbered in order of first appearance.
    """
    if keep_apart is None:
        labels = np.zeros(mdp.state_count, int)
    else:
        labels = validate_partition(mdp, keep_apart, "keep_apart")
    for rewards in mdp.rewards / mdp.reward_scale:
        labels = _rank_rows(labels, rewards, tolerance=mdp.resolution)

    partition = _RefinablePartition(labels)
    incoming = mdp.transition_matrix.tocsc()
    rng = np.random.default_rng(0)
    splitter_states = np.flatnonzero(labels != partition.block_sizes.argmax())
    while splitter_states.size:
        predecessors, signatures = _compute_signatures(
            mdp, incoming, partition.labels, splitter_states, rng
        )
        splitter_states = partition.split_blocks(predecessors, signatures)
    return labels_to_partition(partition.labels)


def _rank_rows(*columns: np.ndarray, tolerance: float = 0) -> np.ndarray:
    """Return the dense lexicographic rank of each row of the table `columns`.

    In the last column, consecutive sorted values within `tolerance` are equal. Unlike rounding,
    that cannot separate two values that differ only in their last bit.
    """
    order = np.lexsort(columns[::-1])
    differs_from_previous = np.zeros(order.size, bool)
    differs_from_previous[1:] = np.diff(columns[-1][order]) > tolerance
    for column in columns[:-1]:
        differs_from_previous[1:] |= np.diff(column[order]) != 0
    ranks = np.empty_like(order)
    ranks[order] = differs_from_previous.cumsum()
    return ranks


def _compute_signatures(
    mdp: MDP,
    incoming: sparse.csc_array,
    labels: np.ndarray,
    splitter_states: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Hash each state's probabilities of entering the blocks of `splitter_states`.

    Args:
        mdp: The MDP.
        incoming: `mdp.transition_matrix` in column-major format.
        labels: Each state's current block.
        splitter_states: All states of the splitter blocks.
        rng: The generator of the random hash values.

    Returns:
        The predecessors of `splitter_states`, and a uint64 signature for each.
    """
    edges = incoming[:, splitter_states]
    row = edges.indices  # action × states + state
    target_block = np.repeat(labels[splitter_states], np.diff(edges.indptr))

    # Sum the edges of each (state, action, target block).
    _, first_edge, group = np.unique(
        target_block * edges.shape[0] + row, return_index=True, return_inverse=True
    )
    probability = np.bincount(group, edges.data)
    is_nonzero = probability > mdp.resolution
    first_edge, probability = first_edge[is_nonzero], probability[is_nonzero]
    action, state = np.divmod(row[first_edge], mdp.state_count)
    target_and_action = target_block[first_edge] * mdp.action_count + action

    # A signature is the sum of a random uint64 for each of the state's (target block, action,
    # probability) triples. Two different sets of triples collide with probability 2⁻⁶⁴.
    triple = _rank_rows(labels[state], target_and_action, probability, tolerance=mdp.resolution)
    hash_values = rng.integers(2**64, size=triple.size, dtype=np.uint64)
    predecessors, predecessor_index = np.unique(state, return_inverse=True)
    signatures = np.zeros(predecessors.size, np.uint64)
    np.add.at(signatures, predecessor_index, hash_values[triple])
    return predecessors, signatures


class _RefinablePartition:
    """A partition that is split in place, at a cost that scales with the marked states.

    Attributes:
        labels: Each state's block.
        block_sizes: The number of states in each block, padded with zeros.
        block_count: The number of block indices in use.
    """

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels
        self.block_sizes = np.bincount(labels, minlength=labels.size)
        self.block_count = labels.max() + 1

    def split_blocks(self, marked_states: np.ndarray, signatures: np.ndarray) -> np.ndarray:
        """Separate `marked_states` from the unmarked ones, and from each other by `signatures`.

        The largest part of each block keeps the block's index.

        Returns:
            The states whose block index changed.
        """
        marked_part = _rank_rows(self.labels[marked_states], signatures)
        _, first_member, marked_sizes = np.unique(
            marked_part, return_index=True, return_counts=True
        )
        blocks, marked_parent = np.unique(
            self.labels[marked_states[first_member]], return_inverse=True
        )
        # The parts are the unmarked remainder of each of `blocks`, which may be empty, followed by
        # the marked parts. `parent` indexes `blocks`.
        marked_per_block = np.bincount(marked_parent, marked_sizes).astype(int)
        part_sizes = np.concatenate([self.block_sizes[blocks] - marked_per_block, marked_sizes])
        parent = np.concatenate([np.arange(blocks.size), marked_parent])
        order = np.lexsort((-part_sizes, parent))
        largest_parts = order[np.searchsorted(parent[order], np.arange(blocks.size))]
        is_new = part_sizes > 0
        is_new[largest_parts] = False

        part_labels = np.where(is_new, self.block_count + is_new.cumsum() - 1, blocks[parent])
        self.block_count += is_new.sum()
        self.block_sizes[part_labels[part_sizes > 0]] = part_sizes[part_sizes > 0]

        states, part = marked_states, marked_part + blocks.size
        is_remainder_new = is_new[: blocks.size]
        if is_remainder_new.any():
            is_relabelled = np.isin(self.labels, blocks[is_remainder_new])
            is_relabelled[marked_states] = False
            unmarked_states = np.flatnonzero(is_relabelled)
            states = np.concatenate([marked_states, unmarked_states])
            part = np.concatenate([part, np.searchsorted(blocks, self.labels[unmarked_states])])
        self.labels[states] = part_labels[part]
        return states[is_new[part]]
