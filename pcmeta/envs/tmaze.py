"""Bakker's T-maze: a cue at the start says which way to turn at the end."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments.environment import EnvParams, EnvState
from jaxtyping import Array, PRNGKeyArray

from pcmeta.envs.actions import DiscreteActions
from pcmeta.envs.base import Environment, StepResult

UP, DOWN, RIGHT, LEFT = range(4)
CORRIDOR, JUNCTION = 2, 3  # observation indices. 0 and 1 are the two cues
GOAL_REWARD, WRONG_TURN_REWARD = 4.0, -0.1


@struct.dataclass
class TMazeState(EnvState):
    """The step count `time`, the agent's `cell` from 0, and the `goal` direction, UP or DOWN."""

    time: Array
    cell: Array
    goal: Array


@dataclass(frozen=True)
class TMaze(Environment):
    """A first cell that shows the cue, `length` identical corridor cells, and a junction."""

    length: int = 10

    actions = DiscreteActions(4)
    observation_size = 4
    can_end_early = True
    default_params = EnvParams(max_steps_in_episode=1000)

    @property
    def junction_cell(self) -> int:
        """The index of the last cell."""
        return self.length + 1

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Array, TMazeState]:
        goal = jnp.int32(jax.random.bits(key, dtype=jnp.uint32) & 1)
        state = TMazeState(jnp.int32(0), jnp.int32(0), goal)
        return self.make_observation(state.cell, goal), state

    def step_with_noise(self, noise: Any, state: TMazeState, action: Array) -> StepResult:
        reward = jnp.float32(self.compute_reward(state.cell, state.goal, action))
        next_state = TMazeState(state.time + 1, self.get_next_cell(state.cell, action), state.goal)
        terminated = self.is_final_turn(state.cell, action)
        observation = self.make_observation(next_state.cell, next_state.goal)
        return StepResult(observation, next_state, reward, terminated)

    def get_next_cell(self, cell: Array, action: Array) -> Array:
        """Return the cell that `action` leads to from `cell`."""
        return jnp.clip(cell + (action == RIGHT) - (action == LEFT), 0, self.junction_cell)

    def is_final_turn(self, cell: Array, action: Array) -> Array:
        """Return whether `action` in `cell` turns at the junction, which ends the episode."""
        return (cell == self.junction_cell) & (action <= DOWN)

    def compute_reward(self, cell: Array, goal: Array, action: Array) -> Array:
        """Return the reward of `action` in `cell`, if the correct turn is `goal`."""
        turn_reward = jnp.where(action == goal, GOAL_REWARD, WRONG_TURN_REWARD)
        return self.is_final_turn(cell, action) * turn_reward

    def make_observation(self, cell: Array, goal: Array) -> Array:
        """Return the one-hot observation in `cell`. The first cell shows `goal`."""
        cell_type = jnp.where(cell == self.junction_cell, JUNCTION, CORRIDOR)
        index = jnp.where(cell == 0, goal, cell_type)
        return jax.nn.one_hot(index, self.observation_size, dtype=jnp.float32)
