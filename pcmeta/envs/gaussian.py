"""The Gaussian bandit."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from gymnax.environments.environment import EnvParams
from jaxtyping import Array, PRNGKeyArray

from pcmeta.envs.actions import DiscreteActions
from pcmeta.envs.bandit import Bandit


@dataclass(frozen=True)
class GaussianBandit(Bandit):
    """A two-armed bandit with Gaussian means and Gaussian rewards.

    Attributes:
        prior: The standard deviation with which each episode samples an arm's mean.
        noise: The standard deviation of a reward around its arm's mean.
        mean: The prior mean of each arm.
    """

    prior: float
    noise: float
    mean: float = 0.0

    actions = DiscreteActions(2)
    default_params = EnvParams(max_steps_in_episode=10)

    def sample_means(self, key: PRNGKeyArray) -> Array:
        return self.mean + self.prior * jax.random.normal(key, (2,), jnp.float32)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, shape, jnp.float32)

    def compute_reward(self, noise: Array, mean: Array) -> Array:
        return mean + self.noise * noise
