"""The Bernoulli bandit."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from gymnax.environments.environment import EnvParams
from jaxtyping import Array, PRNGKeyArray

from pcmeta.envs.actions import DiscreteActions
from pcmeta.envs.bandit import Bandit


@dataclass(frozen=True)
class BernoulliBandit(Bandit):
    """Has `arms` arms with rewards of 0 or 1. Each episode's means are Beta(`alpha`, `beta`)."""

    arms: int = 2
    alpha: float = 1.0
    beta: float = 1.0

    binary_rewards = True
    default_params = EnvParams(max_steps_in_episode=40)

    @property
    def actions(self) -> DiscreteActions:
        return DiscreteActions(self.arms)

    def sample_means(self, key: PRNGKeyArray) -> Array:
        if self.alpha == self.beta == 1:  # the same distribution, without rejection sampling
            return jax.random.uniform(key, (self.arms,), jnp.float32)
        return jax.random.beta(key, self.alpha, self.beta, (self.arms,), jnp.float32)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, shape, jnp.float32)

    def compute_reward(self, noise: Array, mean: Array) -> Array:
        return (noise < mean).astype(jnp.float32)
