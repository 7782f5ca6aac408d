"""The MDPs of Figs. 1 and 2 of Lehnert, Littman and Frank.

In a grid, the state of cell (x, y) is columns·y + x. The actions are up, right, down and left.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy import sparse, special

from pcmeta.abstraction.mdp import MDP
from pcmeta.abstraction.partitions import count_blocks, enumerate_partitions
from pcmeta.config.validation import validate_choice, validate_number

_ACTION_OFFSETS = ((0, -1), (1, 0), (0, 1), (-1, 0))  # (dx, dy)
_TRANSFER_SLIP = 0.05
# Each layout separates two adjacent columns of a 3×3 grid along two adjacent rows.
_WALL_LAYOUTS = [
    [(3 * y + x, 3 * y + x + 1) for y in rows] for x in (0, 1) for rows in ((0, 1), (1, 2))
]


def make_grid_world(
    cell_rewards: Float[np.ndarray, "rows columns"],
    slip: float = 0.0,
    walls: Collection[tuple[int, int]] = (),
    paid_on: Literal["arrival", "occupancy"] = "arrival",
) -> MDP:
    """Build a grid world, in which a move into a border or a wall leaves the state unchanged.

    Args:
        cell_rewards: The reward of each cell.
        slip: The probability that a move fails and leaves the state unchanged.
        walls: Pairs of adjacent states that a wall separates.
        paid_on: Whether a step gives the reward of the cell that it ends in ("arrival") or starts
            in ("occupancy").
    """
    slip = validate_number("slip", slip, float, 0, 1)
    validate_choice("paid_on", paid_on, ("arrival", "occupancy"))
    row_count, column_count = cell_rewards.shape
    states = np.arange(cell_rewards.size)
    y, x = np.divmod(states, column_count)
    identity = sparse.eye_array(cell_rewards.size, format="csr")
    transitions = []
    for dx, dy in _ACTION_OFFSETS:
        next_y, next_x = np.clip(y + dy, 0, row_count - 1), np.clip(x + dx, 0, column_count - 1)
        next_states = column_count * next_y + next_x
        for wall in walls:
            is_blocked = np.isin(states, wall) & np.isin(next_states, wall)
            next_states = np.where(is_blocked, states, next_states)
        transitions.append((1 - slip) * identity[next_states] + slip * identity)
    rewarded_cells = transitions if paid_on == "arrival" else [identity] * len(_ACTION_OFFSETS)
    return MDP(transitions, [matrix @ cell_rewards.ravel() for matrix in rewarded_cells])


def column_world(
    rows: int = 30, slip: float = 0.0, paid_on: Literal["arrival", "occupancy"] = "arrival"
) -> MDP:
    """Build the grid of Fig. 1: three columns, with a reward of 1 in the right one.

    Rewards do not depend on the row, so the bisimulation's blocks are the columns.

    Args:
        rows: The height of the grid.
        slip: The probability that a move fails and leaves the state unchanged.
        paid_on: Whether a step gives the reward of the cell that it ends in ("arrival") or starts
            in ("occupancy").

    Returns:
        An MDP whose state is 3·row + column, and whose actions are up, right, down and left.
    """
    return make_grid_world(np.tile([0.0, 0.0, 1.0], (rows, 1)), slip, paid_on=paid_on)


def column_tasks() -> list[MDP]:
    """Build the `column` family of Fig. 2.

    Returns:
        Three 3×3 grids, each with its reward in a different column. A move fails with probability
        0.05.
    """
    return [make_grid_world(np.tile(one_hot, (3, 1)), _TRANSFER_SLIP) for one_hot in np.eye(3)]


def make_grid_tasks(walls: bool = False) -> list[MDP]:
    """Build the 36 3×3 grids with two goal cells; with `walls`, each in four wall layouts."""
    tasks = []
    for goals in itertools.combinations(range(9), 2):
        cell_rewards = np.isin(np.arange(9), goals).reshape(3, 3).astype(float)
        for layout in _WALL_LAYOUTS if walls else [[]]:
            tasks.append(make_grid_world(cell_rewards, _TRANSFER_SLIP, layout))
    return tasks


def make_random_tasks(count: int = 100, seed: int = 0) -> list[MDP]:
    """Sample MDPs with 9 states and 3 actions that share one hidden partition into 3 blocks.

    Each MDP has its own transition probabilities between blocks, and its own goal block. The
    probability of entering a block, and the goal block's reward of 1, are divided equally among
    the block's states.

    Args:
        count: The number of MDPs.
        seed: The seed of the partition and the MDPs.
    """
    rng = np.random.default_rng(seed)
    partitions = enumerate_partitions(9)
    hidden_partition = rng.choice(partitions[count_blocks(partitions) == 3])
    inverse_block_size = 1 / np.bincount(hidden_partition)[hidden_partition]
    tasks = []
    for _ in range(count):
        block_transitions = special.softmax(10 * rng.random((3, 3, 3)), axis=-1)
        state_to_block = block_transitions[:, hidden_partition][:, :, hidden_partition]
        transitions = state_to_block * inverse_block_size
        arrival_rewards = inverse_block_size * (hidden_partition == rng.integers(3))
        tasks.append(MDP(transitions, transitions @ arrival_rewards))
    return tasks


TASK_FAMILIES: dict[str, Callable[[], list[MDP]]] = {
    "column": column_tasks,
    "random": make_random_tasks,
    "grid": make_grid_tasks,
    "grid_walls": functools.partial(make_grid_tasks, walls=True),
}
