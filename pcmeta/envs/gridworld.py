"""Grids with a hidden goal, which stays in one cell for several episodes."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments.environment import EnvParams, EnvState
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pcmeta.envs.actions import DiscreteActions
from pcmeta.envs.base import Environment, StepResult

STAY, NORTH, SOUTH, EAST, WEST = range(5)
GOAL_REWARD = 1.0
_SHIFTS = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])  # (row, column), by action


@struct.dataclass
class GridState(EnvState):
    """The step count `time` over all episodes, the agent's `cell`, and the hidden `goal` cell."""

    time: Array
    cell: Array
    goal: Array


@dataclass(frozen=True)
class GoalGrid(Environment):
    """A square grid in which every step that ends on the goal is rewarded.

    Cells are indexed as row × size + column. An observation is the one-hot cell, followed by a flag
    that is 1 at the start of an episode. The last step of an episode is rewarded for the cell that
    it ends on, and is followed by the first observation of the next episode.

    Attributes:
        size: The side length of the grid.
        episode_length: The number of steps in each episode.
        episode_count: The number of episodes with the same goal.
        step_reward: The reward of a step that does not end on the goal.
    """

    size: int
    episode_length: int
    episode_count: int

    actions = DiscreteActions(len(_SHIFTS))
    step_reward = 0.0

    @property
    def start_cell(self) -> int:
        """The cell in which each episode starts."""
        raise NotImplementedError

    @property
    def goal_cells(self) -> Int[np.ndarray, " goals"]:
        """The cells over which the goal is uniformly distributed."""
        raise NotImplementedError

    @property
    def cell_count(self) -> int:
        """The number of cells."""
        return self.size**2

    @property
    def observation_size(self) -> int:  # type: ignore[override]
        return self.cell_count + 1

    @property
    def reward_levels(self) -> tuple[float, ...]:
        return self.step_reward, GOAL_REWARD

    @property
    def hit_bonus(self) -> float:
        """The amount by which the reward on the goal exceeds the reward elsewhere."""
        return GOAL_REWARD - self.step_reward

    @property
    def default_params(self) -> EnvParams:
        return EnvParams(max_steps_in_episode=self.episode_count * self.episode_length)

    @property
    def coordinates(self) -> Int[np.ndarray, "cells 2"]:
        """Each cell's row and column."""
        return np.indices((self.size, self.size)).reshape(2, -1).T

    @property
    def next_cells(self) -> Int[np.ndarray, "cells actions"]:
        """The cell that each action ends on. A move into a wall leaves the cell unchanged."""
        return np.clip(self.coordinates[:, None] + _SHIFTS, 0, self.size - 1) @ (self.size, 1)

    @property
    def distances(self) -> Int[np.ndarray, "cells cells"]:
        """The number of moves between each pair of cells."""
        return np.abs(self.coordinates[:, None] - self.coordinates).sum(-1)

    def is_episode_start(self, timestep: Any) -> Any:
        """Return whether `timestep`, which counts over all episodes, is the first of an episode."""
        return timestep % self.episode_length == 0

    def make_observation(self, cell: Array, is_start: Array) -> Float[Array, " features"]:
        """Return the observation in `cell`, with `is_start` as the episode-start flag."""
        indices = np.arange(self.observation_size)
        return jnp.float32((indices == cell) | ((indices == self.cell_count) & is_start))

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Array, GridState]:
        goal = jax.random.choice(key, jnp.int32(self.goal_cells))
        state = GridState(jnp.int32(0), jnp.int32(self.start_cell), goal)
        return self.make_observation(state.cell, jnp.bool(True)), state

    def step_with_noise(self, noise: Any, state: GridState, action: Array) -> StepResult:
        reached_cell = jnp.int32(self.next_cells)[state.cell, action]
        reward = jnp.float32(jnp.where(reached_cell == state.goal, GOAL_REWARD, self.step_reward))
        time = state.time + 1
        is_start = self.is_episode_start(time)
        cell = jnp.where(is_start, self.start_cell, reached_cell)
        observation = self.make_observation(cell, is_start)
        return StepResult(observation, GridState(time, cell, state.goal), reward)


@dataclass(frozen=True)
class Gridworld(GoalGrid):
    """VariBAD's gridworld (Zintgraf et al., 2020), which starts in the south-west corner."""

    step_reward = -0.1

    @property
    def start_cell(self) -> int:
        return 0

    @property
    def goal_cells(self) -> Int[np.ndarray, " goals"]:
        """Every cell outside the 2 × 2 block of the start."""
        return np.flatnonzero(self.coordinates.max(1) >= 2)


@dataclass(frozen=True)
class DarkRoom(GoalGrid):
    """Dark Room (Laskin et al., 2023), which starts in the centre. Any cell can be the goal."""

    binary_rewards = True

    @property
    def start_cell(self) -> int:
        return self.size // 2 * (self.size + 1)

    @property
    def goal_cells(self) -> Int[np.ndarray, " goals"]:
        return np.arange(self.cell_count)
