"""A cart on a rail, with continuous actions and a hidden goal."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments.environment import EnvParams, EnvState
from jaxtyping import Array, PRNGKeyArray

from pcmeta.envs.actions import ContinuousActions
from pcmeta.envs.base import Environment, StepResult

MAX_START_POSITION = 0.1
MAX_POSITION = 2.0
SPEED = 0.1  # the distance that an action of 1 moves the cart
ACTION_COST = 0.01
REWARD_NOISE_STD = 0.1


@struct.dataclass
class CartState(EnvState):
    """The step count `time`, the cart's `position`, and the position of the `goal`."""

    time: Array
    position: Array
    goal: Array


@dataclass(frozen=True)
class Cart(Environment):
    """The goal is at −1 or +1, and the position x is observed.

    The reward is −(x′ − goal)² − 0.01 a², plus Gaussian noise. It implements `ObservationDynamics`.
    """

    actions = ContinuousActions((-1.0,), (1.0,))
    observation_size = 1
    observation_range = (-MAX_POSITION, MAX_POSITION)
    default_params = EnvParams(max_steps_in_episode=30)

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Array, CartState]:
        position_noise, goal_noise = jax.random.uniform(key, (2,), jnp.float32, -1, 1)
        position = MAX_START_POSITION * position_noise
        goal = jnp.float32(jnp.where(goal_noise < 0, -1, 1))
        return position[None], CartState(jnp.int32(0), position, goal)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, shape, jnp.float32)

    def step_with_noise(self, noise: Array, state: CartState, action: Array) -> StepResult:
        action = jnp.clip(jnp.reshape(action, ()), -1, 1)
        position = jnp.clip(state.position + SPEED * action, -MAX_POSITION, MAX_POSITION)
        reward = REWARD_NOISE_STD * noise - (position - state.goal) ** 2 - ACTION_COST * action**2
        return StepResult(position[None], CartState(state.time + 1, position, state.goal), reward)

    def predict_observation(self, observation: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Return the position that follows `observation` and `action`."""
        return np.clip(observation + SPEED * action, -MAX_POSITION, MAX_POSITION)

    def infer_first_observation(
        self, action: np.ndarray, next_observation: np.ndarray
    ) -> np.ndarray:
        """Undo the first `action` from `next_observation`. It cannot reach the end of the rail."""
        return np.clip(next_observation - SPEED * action, -MAX_START_POSITION, MAX_START_POSITION)
