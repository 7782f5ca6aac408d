"""The partition of a large POMDP's states into blocks, such that every belief is within one block.

A state often has a component that the agent always knows, such as its position. A block is the set
of states that share this component. Models with that structure are those of Ong, Png, Hsu and Lee
(2010), "Planning under uncertainty for robotic tasks with mixed observability". Here the blocks are
derived from the kernel, so the model need not declare them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from pcmeta.pomdp.dynamics import Dynamics

# Up to this many states, a belief over all of them is cheap.
MAX_DENSE_STATES = 512
_MAX_BLOCK_FRACTION = 1 / 8  # of the states. Larger blocks would save too little.
_MAX_PADDING_FACTOR = 4  # of the number of states, when all blocks are padded to one size
PADDING = -1


@dataclass(frozen=True, eq=False)
class StateBlocks:
    """The blocks of the states that can be reached from an initial belief.

    Attributes:
        states: Each block's states in ascending order, followed by `PADDING`.
        state_block: Each state's block, or `PADDING` if the state is unreachable.
        state_slot: Each reachable state's index in its block.
        is_reachable: Whether a belief can be in each block at each timestep.
        color: A small index for each block. Blocks that share a timestep have different colours, so
            the timestep and the colour identify a block.
    """

    states: Int[np.ndarray, "blocks slots"]
    state_block: Int[np.ndarray, " states"]
    state_slot: Int[np.ndarray, " states"]
    is_reachable: Bool[np.ndarray, "time blocks"]
    color: Int[np.ndarray, " blocks"]

    @classmethod
    def from_dynamics(
        cls, dynamics: Dynamics, start: Float[np.ndarray, " states"], horizon: int
    ) -> Self | None:
        """Find the blocks of `dynamics`, for the initial belief `start` and `horizon` timesteps.

        Returns:
            The blocks, or None if the model has at most `MAX_DENSE_STATES` states, or its blocks
            are too large or too unequal to save work.
        """
        state_count = len(start)
        if state_count <= MAX_DENSE_STATES:
            return None
        dynamics = dynamics.drop_terminal_arrivals()
        members = _merge_states(dynamics, start, int(_MAX_BLOCK_FRACTION * state_count))
        if members is None:
            return None
        block_size = max(map(len, members))
        if len(members) * block_size > _MAX_PADDING_FACTOR * state_count:
            return None

        states = np.full((len(members), block_size), PADDING)
        state_block, state_slot = np.full(state_count, PADDING), np.zeros(state_count, int)
        for block, block_states in enumerate(members):
            states[block, : len(block_states)] = block_states
            state_block[block_states], state_slot[block_states] = block, range(len(block_states))
        start_block = state_block[start.argmax()]
        is_reachable = _find_reachable_blocks(dynamics, state_block, start_block, horizon)
        return cls(states, state_block, state_slot, is_reachable, _color_blocks(is_reachable))

    @property
    def block_size(self) -> int:
        """The number of states in the largest block."""
        return self.states.shape[1]

    @property
    def color_count(self) -> int:
        """The number of colours."""
        return int(self.color.max()) + 1


class _StateMerger:
    """A union-find of states. Merging two sets also merges their successors under each label."""

    def __init__(self, max_set_size: int) -> None:
        self.members: dict[int, list[int]] = {}  # by root
        self.states: list[int] = []  # in the order of their discovery
        self._max_set_size = max_set_size
        self._roots: dict[int, int] = {}
        self._successors: dict[int, dict[int, int]] = {}  # by root and label
        self._pending_pairs: list[tuple[int, int]] = []

    def add_edges(self, source: int, edges: Iterable[tuple[int, int]]) -> None:
        """Add the (label, next state) `edges` of the set that contains the state `source`."""
        successors = self._successors.setdefault(self._roots.get(source, source), {})
        for label, state in edges:
            if state not in self._roots:
                self._roots[state], self.members[state] = state, [state]
                self.states.append(state)
            self._pending_pairs.append((successors.setdefault(label, state), state))

    def merge_successors(self) -> bool:
        """Merge all successors that share a label. Return False if a set exceeds the size limit."""
        while self._pending_pairs:
            roots = {self._roots[state] for state in self._pending_pairs.pop()}
            if len(roots) == 1:
                continue
            smaller, larger = sorted(roots, key=lambda root: len(self.members[root]))
            self._roots.update(dict.fromkeys(self.members[smaller], larger))
            self.members[larger] += self.members.pop(smaller)
            if len(self.members[larger]) > self._max_set_size:
                return False
            self.add_edges(larger, self._successors.pop(smaller, {}).items())
        return True


def _merge_states(
    dynamics: Dynamics, start: Float[np.ndarray, " states"], max_block_size: int
) -> list[list[int]] | None:
    """Return the finest blocks such that an action and an observation lead into one block."""
    # Rewards are ignored. They would only split off blocks of one state, such as a goal's.
    observation = dynamics.observation.take(dynamics.branch)
    labels = observation * dynamics.action_count + dynamics.action
    kernel, merger = dynamics.kernel, _StateMerger(max_block_size)
    merger.add_edges(PADDING, [(0, state) for state in np.flatnonzero(start).tolist()])
    for state in merger.states:  # a breadth-first search, since `add_edges` extends the list
        arrivals = kernel.indices[kernel.indptr[state] : kernel.indptr[state + 1]]
        next_states = dynamics.next_state[arrivals].tolist()
        merger.add_edges(state, zip(labels[arrivals].tolist(), next_states, strict=True))
        if not merger.merge_successors():
            return None
    return sorted(map(sorted, merger.members.values()))


def _find_reachable_blocks(
    dynamics: Dynamics, state_block: Int[np.ndarray, " states"], start_block: int, horizon: int
) -> Bool[np.ndarray, "time blocks"]:
    entries, block_count = dynamics.kernel.tocoo(), state_block.max() + 1
    source, target = state_block[entries.row], state_block[dynamics.next_state[entries.col]]
    is_edge = source != PADDING
    predecessors = sparse.csr_array(
        (np.ones(is_edge.sum()), (target[is_edge], source[is_edge])), (block_count, block_count)
    )
    is_reachable = np.zeros((horizon, block_count), bool)
    is_reachable[0, start_block] = True
    for step in range(1, horizon):
        is_reachable[step] = predecessors @ is_reachable[step - 1] > 0
    return is_reachable


def _color_blocks(is_reachable: Bool[np.ndarray, "time blocks"]) -> Int[np.ndarray, " blocks"]:
    """Give each block in turn the lowest colour that is unused at all of its timesteps."""
    distinct_steps = np.array(list({row.tobytes(): row for row in is_reachable}.values()))
    used_colors = np.zeros(len(distinct_steps), object)  # a bit set for each timestep
    colors = []
    for has_block in distinct_steps.T:
        used = np.bitwise_or.reduce(used_colors[has_block], initial=0)
        lowest_unused_bit = ~used & (used + 1)
        used_colors[has_block] |= np.array(lowest_unused_bit, object)
        colors.append(lowest_unused_bit.bit_length() - 1)
    return np.array(colors)
