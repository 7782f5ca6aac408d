"""Branch and bound over the path that a policy follows until it finds the goal.

The search is breadth-first over (cell, unvisited goal cells). If a level has too many nodes, it
keeps those with the highest upper bounds, and becomes a beam search. The highest bound that it
drops is then an upper bound on the optimum. Hits are summed over the possible goals, and discounted
from step 0.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from pcmeta.bayes import TIE_TOLERANCE
from pcmeta.bayes.gridworld.known_goal import KnownGoalValues
from pcmeta.envs.gridworld import EAST, NORTH, SOUTH, WEST, GoalGrid
from pcmeta.utils.pytrees import index_tree

# An optimal path never stays: without that step, the rest of its episode would come sooner.
_MOVES = np.array([NORTH, SOUTH, EAST, WEST], np.int8)
# The beam width of each pass, multiplied by the squared number of goals, to which the cost of a
# node on each level is proportional. The first pass finds a path with which the second one prunes.
_PASS_BUDGETS = (500_000, 12_000_000)


class SearchResult(NamedTuple):
    """The best path that was found.

    Attributes:
        actions: The path. It ends when no further step can add a hit.
        hits: Its hits.
        upper: An upper bound on the hits of any path. It equals `hits` if the path is optimal.
    """

    actions: Int[np.ndarray, " steps"]
    hits: float
    upper: float


class _Nodes(NamedTuple):
    """One level of the search: each path's last cell, its candidate goals, hits and actions."""

    cells: Int[np.ndarray, " nodes"]
    candidates: Bool[np.ndarray, "nodes goals"]
    hits: Float[np.ndarray, " nodes"]
    actions: Int[np.ndarray, "nodes steps"]


def search_path(env: GoalGrid, horizon: int, gamma: float) -> SearchResult:
    """Find the best path in `env`, for `horizon` steps at discount `gamma`."""
    search = _PathSearch(env, horizon, gamma)
    result = SearchResult(np.zeros(0, np.int8), hits=0.0, upper=math.inf)
    for budget in _PASS_BUDGETS:
        if result.upper > result.hits:
            result = search.run_pass(max(budget // len(env.goal_cells) ** 2, 1), result)
    return result


class _PathSearch:
    """The tables of a search, over the goals that can be reached within an episode."""

    def __init__(self, env: GoalGrid, horizon: int, gamma: float) -> None:
        self.env, self.horizon, self.gamma = env, horizon, gamma
        self.known_goal = KnownGoalValues.plan(env, horizon, gamma)
        self.start_distances = env.distances[env.start_cell]
        self.goals = env.goal_cells[self.start_distances[env.goal_cells] <= env.episode_length]
        # [cells, goals, j]: whether j + 1 steps from the cell can end on the goal.
        step_counts = np.arange(1, 2 * env.size - 1)
        self.is_in_range = np.float32(env.distances[:, self.goals, None] <= step_counts)
        timesteps = np.arange(env.episode_count * env.episode_length)
        self.discounts = (gamma**timesteps * (timesteps < horizon)).reshape(env.episode_count, -1)

    def run_pass(self, beam_width: int, incumbent: SearchResult) -> SearchResult:
        """Return the best of `incumbent` and the paths of a search with `beam_width` nodes."""
        nodes = _Nodes(
            cells=np.array([self.env.start_cell]),
            candidates=np.ones((1, len(self.goals)), bool),
            hits=np.zeros(1),
            actions=np.zeros((1, 0), np.int8),
        )
        best_actions, best_hits, dropped_bound = incumbent.actions, incumbent.hits, 0.0
        for step in range(self.horizon):
            nodes = _merge_duplicates(self._expand_nodes(nodes, step))
            if nodes.hits.max() > best_hits:
                best_actions, best_hits = nodes.actions[nodes.hits.argmax()], nodes.hits.max()
            if step + 1 == self.horizon:
                break
            bounds = nodes.hits + self._bound_future_hits(nodes, step + 1)
            order = np.argsort(-bounds, kind="stable")
            order = order[bounds[order] > best_hits + TIE_TOLERANCE]
            if not len(order):
                break
            dropped_bound = bounds[order[beam_width:]].max(initial=dropped_bound)
            nodes = index_tree(nodes, order[:beam_width])
        upper = min(max(best_hits, dropped_bound), incumbent.upper)
        return SearchResult(best_actions, float(best_hits), float(upper))

    def _expand_nodes(self, nodes: _Nodes, step: int) -> _Nodes:
        """Extend each path by each move, taken at `step`."""
        moves = np.tile(_MOVES, len(nodes.cells))
        parents = index_tree(nodes, np.arange(len(nodes.cells)).repeat(len(_MOVES)))
        cells = self.env.next_cells[parents.cells, moves]
        is_discovered = parents.candidates & (self.goals == cells[:, None])
        values = self.known_goal.get_discovery_value(step, self.start_distances[cells])
        if self.env.is_episode_start(step + 1):
            cells = np.full_like(cells, self.env.start_cell)
        return _Nodes(
            cells=cells,
            candidates=parents.candidates ^ is_discovered,
            hits=parents.hits + self.gamma**step * values * is_discovered.any(1),
            actions=np.column_stack([parents.actions, moves]),
        )

    def _bound_future_hits(self, nodes: _Nodes, step: int) -> Float[np.ndarray, " nodes"]:
        """Bound the hits of each node's candidates from above, from `step` on.

        A goal can be hit at a timestep only if it has been discovered, and is in range within that
        timestep's episode. Each step discovers at most one goal, which must be in range too.
        """
        episode, offset = divmod(step, self.env.episode_length)
        candidates = np.float32(nodes.candidates)
        in_range_of_start = candidates @ self.is_in_range[self.env.start_cell]
        in_range_of_cell = np.empty_like(in_range_of_start)
        for cell in np.unique(nodes.cells):
            is_at_cell = nodes.cells == cell
            in_range_of_cell[is_at_cell] = candidates[is_at_cell] @ self.is_in_range[cell]

        discounts = self._merge_late_discounts(self.discounts[episode, offset:])
        discovered = _bound_discoveries(_resize_counts(in_range_of_cell, len(discounts)))
        bounds, known_counts = discovered @ discounts, discovered[:, -1:]

        later_discounts = self._merge_late_discounts(self.discounts[episode + 1 :])
        in_range = _resize_counts(in_range_of_start, later_discounts.shape[1])
        discovered = _bound_discoveries(in_range)
        for index, discounts in enumerate(later_discounts):
            if (known_counts >= in_range[:, -1:]).all():
                return bounds + in_range @ later_discounts[index:].sum(0)
            bounds += np.minimum(known_counts + discovered, in_range) @ discounts
            known_counts = known_counts + discovered[:, -1:]
        return bounds

    def _merge_late_discounts(self, discounts: np.ndarray) -> np.ndarray:
        """Sum an episode's `discounts` from the step by which the bound discovers every goal."""
        step_count = min(discounts.shape[-1], len(self.goals) + 2 * self.env.size)
        return np.add.reduceat(discounts, np.arange(step_count), axis=-1)


def _resize_counts(counts: np.ndarray, step_count: int) -> np.ndarray:
    """Return `step_count` columns of the cumulative `counts`, repeating the last if necessary."""
    return counts.take(np.arange(step_count), axis=1, mode="clip")


def _bound_discoveries(in_range_counts: np.ndarray) -> np.ndarray:
    """Return n_j = min(n_{j−1} + 1, `in_range_counts`_j) along the last axis, with n_0 = 0."""
    step_counts = np.arange(1, in_range_counts.shape[1] + 1, dtype=np.float32)
    return step_counts + np.minimum.accumulate(np.minimum(in_range_counts - step_counts, 0), 1)


def _merge_duplicates(nodes: _Nodes) -> _Nodes:
    """Keep the node with the most hits, of all that have the same cell and candidates."""
    order = np.argsort(-nodes.hits, kind="stable")
    rows = np.column_stack([np.packbits(nodes.candidates, 1), np.uint8(nodes.cells)])[order]
    _, first_indices = np.unique(rows.view(f"V{rows.shape[1]}"), return_index=True)
    return index_tree(nodes, order[first_indices])
