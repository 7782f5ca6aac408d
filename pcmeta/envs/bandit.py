"""The base class of bandits whose arm means are sampled again for each episode."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from gymnax.environments.environment import EnvState
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from pcmeta.envs.base import Environment, StepResult


@struct.dataclass
class BanditState(EnvState):
    """The step count `time`, and `means`, the hidden expected reward of each arm."""

    time: Array
    means: Float[Array, " arms"]


class Bandit(Environment):
    """A multi-armed bandit. Its observations are empty arrays."""

    def sample_means(self, key: PRNGKeyArray) -> Float[Array, " arms"]:
        """Sample each arm's expected reward for one episode, from `key`."""
        raise NotImplementedError

    def compute_reward(self, noise: PyTree, mean: Float[Array, ""]) -> Float[Array, ""]:
        """Return the reward of an arm with this `mean`, given one step's `noise`."""
        return mean

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Array, BanditState]:
        state = BanditState(time=jnp.int32(0), means=self.sample_means(key))
        return jnp.zeros(0, jnp.float32), state

    def step_with_noise(self, noise: PyTree, state: BanditState, action: Array) -> StepResult:
        chosen_mean = jnp.sum(state.means * self.actions.encode_action(action))
        reward = self.compute_reward(noise, chosen_mean)
        next_state = BanditState(time=state.time + 1, means=state.means)
        return StepResult(jnp.zeros(0, jnp.float32), next_state, reward)
