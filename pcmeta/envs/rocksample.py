"""RockSample (Smith and Simmons, 2004): find the good rocks with a noisy sensor, then exit."""

import functools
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

NORTH, SOUTH, EAST, WEST, SAMPLE, FIRST_CHECK = range(6)  # FIRST_CHECK + i checks rock i
ROCK_REWARD, EXIT_REWARD = 10.0, 10.0
HALF_EFFICIENCY_DISTANCE = 20.0  # at which the sensor's accuracy above chance has halved

# The rock positions by (size, rocks), as (column, row) from the south-west corner.
_STANDARD_LAYOUTS = {
    (7, 8): [(2, 0), (0, 1), (3, 1), (6, 3), (2, 4), (3, 4), (5, 5), (1, 6)],
    (11, 11): [
        *[(0, 3), (0, 7), (1, 8), (2, 4), (3, 3), (3, 8)],
        *[(4, 3), (5, 8), (6, 1), (9, 3), (9, 9)],
    ],
}


@struct.dataclass
class RockSampleState(EnvState):
    """The rover and the rocks.

    Attributes:
        time: The number of steps taken.
        cell: The rover's position, as row × size + column.
        good: A bit mask of the rocks that are good and not yet sampled.
    """

    time: Array
    cell: Array
    good: Array


@dataclass(frozen=True)
class RockSample(Environment):
    """A rover starts in the middle of the west side, and exits by driving off the east side.

    An observation is a one-hot row, a one-hot column and an entry for each rock: +1 or −1 if a
    check has just read it as good or bad, and otherwise 0.

    Attributes:
        size: The side length of the square grid.
        rocks: The number of rocks.
    """

    size: int = 7
    rocks: int = 8

    can_end_early = True
    observation_range = (-1.0, 1.0)
    default_params = EnvParams(max_steps_in_episode=1000)

    @property
    def actions(self) -> DiscreteActions:
        return DiscreteActions(FIRST_CHECK + self.rocks)

    @property
    def observation_size(self) -> int:  # type: ignore[override]
        return 2 * self.size + self.rocks

    @property
    def start_cell(self) -> int:
        """The rover's initial cell."""
        return self.size // 2 * self.size

    @property
    def rock_cells(self) -> Int[np.ndarray, " rocks"]:
        """The cell of each rock."""
        # A new array each time, because in 64-bit mode JAX would reuse a cached int32 conversion.
        return np.array(_get_rock_cells(self))

    @property
    def coordinates(self) -> Int[np.ndarray, "cells 2"]:
        """Each cell's row and column."""
        return np.indices((self.size, self.size)).reshape(2, -1).T

    @property
    def next_cells(self) -> Int[np.ndarray, "cells actions"]:
        """The cell that each action leads to. A move into a wall leaves the cell unchanged."""
        shifts = np.zeros((self.actions.count, 2), int)
        shifts[[NORTH, SOUTH, EAST, WEST]] = (1, 0), (-1, 0), (0, 1), (0, -1)
        return np.clip(self.coordinates[:, None] + shifts, 0, self.size - 1) @ (self.size, 1)

    @property
    def sensor_accuracies(self) -> Float[np.ndarray, "cells rocks"]:
        """The probability that a check of each rock from each cell is correct."""
        euclidean_distances = np.linalg.norm(self._offsets, axis=-1)
        return (1 + 2 ** -(euclidean_distances / HALF_EFFICIENCY_DISTANCE)) / 2

    @property
    def rock_distances(self) -> Int[np.ndarray, "cells rocks"]:
        """The number of moves from each cell to each rock."""
        return np.abs(self._offsets).sum(-1)

    @property
    def exit_distances(self) -> Int[np.ndarray, " cells"]:
        """The number of moves from each cell to the east side, without the move that exits."""
        return self.size - 1 - self.coordinates[:, 1]

    @property
    def _offsets(self) -> Int[np.ndarray, "cells rocks 2"]:
        return self.coordinates[:, None] - self.coordinates[self.rock_cells]

    def is_exit(self, cell: Any, action: Any) -> Any:
        """Return whether `action` in `cell` drives off the east side, which ends the episode."""
        return (action == EAST) & (cell % self.size == self.size - 1)

    def make_observation(
        self, cell: Array, action: Array, reads_good: Array
    ) -> Float[Array, " features"]:
        """Return the observation in `cell` after `action`, whose reading is `reads_good`."""
        row, column = jnp.divmod(cell, self.size)
        indices = np.arange(self.observation_size)
        position = (indices == row) | (indices == self.size + column)
        is_checked = (action >= FIRST_CHECK) & (indices == 2 * self.size + action - FIRST_CHECK)
        return jnp.float32(position + is_checked * jnp.where(reads_good, 1, -1))

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Array, RockSampleState]:
        good = jnp.int32(jax.random.bits(key, dtype=jnp.uint32) >> (32 - self.rocks))
        state = RockSampleState(jnp.int32(0), jnp.int32(self.start_cell), good)
        return self.make_observation(state.cell, jnp.int32(WEST), jnp.bool(False)), state

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, shape, jnp.float32)

    def step_with_noise(self, noise: Array, state: RockSampleState, action: Array) -> StepResult:
        is_exit = self.is_exit(state.cell, action)
        action = jnp.int32(action)
        rock_bit_by_cell = (self.rock_distances == 0) @ (1 << np.arange(self.rocks))
        sampled_bit = jnp.int32(rock_bit_by_cell)[state.cell] * (action == SAMPLE)
        sample_reward = jnp.where(state.good & sampled_bit, ROCK_REWARD, -ROCK_REWARD)
        reward = jnp.float32(jnp.where(sampled_bit, sample_reward, EXIT_REWARD * is_exit))

        checked_rock = jnp.maximum(action - FIRST_CHECK, 0)
        is_reading_correct = noise < jnp.float32(self.sensor_accuracies)[state.cell, checked_rock]
        reads_good = ((state.good >> checked_rock) & 1) == is_reading_correct

        cell = jnp.int32(self.next_cells)[state.cell, action]
        next_state = RockSampleState(state.time + 1, cell, state.good & ~sampled_bit)
        observation = self.make_observation(cell, action, reads_good)
        return StepResult(observation, next_state, reward, is_exit)


@functools.cache
def _get_rock_cells(env: RockSample) -> tuple[int, ...]:
    """Return the rocks of the standard instance of this size, or else a fixed random layout."""
    if positions := _STANDARD_LAYOUTS.get((env.size, env.rocks)):
        return tuple(row * env.size + column for column, row in positions)
    free_cells = np.delete(np.arange(env.size**2), env.start_cell)
    # Unlike a Generator's, the stream of a RandomState is the same in every version of NumPy.
    return tuple(sorted(np.random.RandomState(0).permutation(free_cells)[: env.rocks]))
