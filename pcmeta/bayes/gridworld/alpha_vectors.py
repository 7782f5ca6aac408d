"""Point-based value iteration, which extends the best path to a value for every belief.

An alpha vector belongs to a path from one timestep and cell. It holds that path's hits for each
goal, so its mean over the candidate goals is a lower bound on the value of any belief there.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from pcmeta.bayes.gridworld.known_goal import KnownGoalValues
from pcmeta.envs.gridworld import GoalGrid

AlphaVectors = Float[np.ndarray, "timesteps cells vectors goals"]

_MAX_VECTORS_PER_CELL = 16
_TARGET_ENTRY_COUNT = 2**22  # of the table. A larger grid gets fewer vectors for each cell
_SAMPLED_PATH_COUNT = 256
_BELIEFS_PER_VECTOR = 6  # many beliefs have the same best vector
_ITERATION_COUNT = 3


class _SampledPaths(NamedTuple):
    """The cell and the unvisited goal cells before each step of several paths."""

    cells: Int[np.ndarray, "time paths"]
    candidates: Bool[np.ndarray, "time paths goals"]


def count_entries_per_vector(env: GoalGrid, horizon: int) -> int:
    """Return the size of a table with one vector for each cell of `env` and each timestep."""
    return (horizon + 1) * env.cell_count * len(env.goal_cells)


def plan_alpha_vectors(
    env: GoalGrid, horizon: int, gamma: float, best_path: Int[np.ndarray, " steps"]
) -> AlphaVectors:
    """Compute alpha vectors at the beliefs of `best_path`, and of ε-greedy paths.

    Args:
        env: The environment.
        horizon: The total number of steps.
        gamma: The discount γ.
        best_path: The actions of a path from the start. The result is at least as good.

    Returns:
        The vectors, each discounted from its timestep. Those of the timestep `horizon` are zero.
    """
    planner = _PointBasedPlanner(env, horizon, gamma)
    generator = np.random.RandomState(0)  # its stream is the same in every version of NumPy
    for _ in range(_ITERATION_COUNT):
        planner.update_vectors(planner.sample_paths(best_path, generator))
    return planner.vectors


class _PointBasedPlanner:
    """Holds the `vectors`, and alternates between sampling beliefs and backing them up."""

    def __init__(self, env: GoalGrid, horizon: int, gamma: float) -> None:
        self.env, self.horizon, self.gamma = env, horizon, gamma
        self.distances, self.reached_cells = env.distances, env.next_cells
        self.is_goal_reached = self.reached_cells[..., None] == env.goal_cells
        self.discovery_values = KnownGoalValues.plan(env, horizon, gamma).get_discovery_value(
            np.arange(horizon)[:, None], self.distances[env.start_cell, env.goal_cells]
        )
        affordable_count = _TARGET_ENTRY_COUNT // count_entries_per_vector(env, horizon)
        self.vector_count = int(np.clip(affordable_count, 1, _MAX_VECTORS_PER_CELL))
        shape = horizon + 1, env.cell_count, self.vector_count, len(env.goal_cells)
        self.vectors = np.zeros(shape)

    def sample_paths(
        self, best_path: np.ndarray, generator: np.random.RandomState
    ) -> _SampledPaths:
        """Return `best_path` first, and then ε-greedy paths with ε spread over [0, 1]."""
        epsilons = generator.permutation(np.linspace(0, 1, _SAMPLED_PATH_COUNT) ** 2)
        cells = np.full(_SAMPLED_PATH_COUNT, self.env.start_cell)
        candidates = np.ones((_SAMPLED_PATH_COUNT, len(self.env.goal_cells)), bool)
        steps = []
        for step in range(self.horizon):
            steps.append(_SampledPaths(cells, candidates))
            values = np.einsum("pavg,pg->pav", self._back_up_vectors(step)[cells], candidates)
            actions = np.where(
                generator.random_sample(len(cells)) < epsilons,
                generator.randint(self.env.actions.count, size=len(cells)),
                values.max(2).argmax(1),
            )
            if step < len(best_path):
                actions[0] = best_path[step]
            candidates = candidates & ~self.is_goal_reached[cells, actions]
            cells = self._get_next_cells(step)[cells, actions]
        return _SampledPaths(*map(np.stack, zip(*steps, strict=True)))

    def update_vectors(self, paths: _SampledPaths) -> None:
        """Keep, in each cell, the best vectors for the beliefs of the nearest `paths`."""
        cell_indices = np.arange(self.env.cell_count)[:, None]
        for step in reversed(range(self.horizon)):
            beliefs = self._select_beliefs(paths.cells[step], paths.candidates[step])
            backups = self._back_up_vectors(step)
            backups = backups.reshape(len(backups), -1, backups.shape[-1])
            best_indices = np.argmax(beliefs @ backups.mT, 2)
            kept_indices = _move_duplicates_last(best_indices)[:, : self.vector_count]
            self.vectors[step] = backups[cell_indices, kept_indices]

    def _select_beliefs(
        self, cells: Int[np.ndarray, " paths"], candidates: Bool[np.ndarray, "paths goals"]
    ) -> Float[np.ndarray, "cells beliefs goals"]:
        """Return the candidates that the paths nearest to each cell would have in that cell."""
        # A path with no candidates left has found the goal. The sort is stable, so the first path
        # comes first in its own cell.
        distances = np.where(candidates.any(1), self.distances[:, cells], np.inf)
        belief_count = _BELIEFS_PER_VECTOR * self.vector_count
        nearest_paths = np.argsort(distances, kind="stable")[:, :belief_count]
        cell_indices = np.arange(self.env.cell_count)[:, None, None]
        is_moved = cells[nearest_paths, None] != cell_indices
        is_visited = is_moved & (self.env.goal_cells == cell_indices)
        return np.float64(candidates[nearest_paths] & ~is_visited)

    def _back_up_vectors(self, step: int) -> Float[np.ndarray, "cells actions vectors goals"]:
        """Return the vector of each action at `step`, followed by each vector of the next step."""
        next_vectors = self.gamma * self.vectors[step + 1][self._get_next_cells(step)]
        return np.where(self.is_goal_reached[:, :, None], self.discovery_values[step], next_vectors)

    def _get_next_cells(self, step: int) -> Int[np.ndarray, "cells actions"]:
        is_restart = self.env.is_episode_start(step + 1)
        return np.where(is_restart, self.env.start_cell, self.reached_cells)


def _move_duplicates_last(rows: Int[np.ndarray, "rows columns"]) -> Int[np.ndarray, "rows columns"]:
    """Reorder each of `rows` stably, so that the first occurrences of its values come first."""
    is_duplicate = np.tril(rows[:, :, None] == rows[:, None], -1).any(2)
    return np.take_along_axis(rows, np.argsort(is_duplicate, kind="stable"), 1)
