"""Bandits with two reward sources, a good one and a bad one, that swap at random times."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments.environment import EnvParams, EnvState
from jaxtyping import Array, Float, PRNGKeyArray

from pcmeta.envs.actions import DiscreteActions
from pcmeta.envs.base import Environment, StepResult


@struct.dataclass
class SwitchingState(EnvState):
    """The step count `time`, and `good`, the index of the source with the higher mean reward."""

    time: Array
    good: Array


@dataclass(frozen=True)
class SwitchingBandit(Environment):
    """Two actions that lead to two reward sources. An observation, if any, is the source reached.

    Attributes:
        p: The probability of a reward of 1 at the good source. At the other it is 1 − p.
        switch: The probability that the sources swap after a step.
        common: The probability that action i leads to source i, and not to the other.
    """

    p: float
    switch: float
    common: float = 1.0

    actions = DiscreteActions(2)
    binary_rewards = True
    has_first_observation = False
    default_params = EnvParams(max_steps_in_episode=100)

    @property
    def source_probabilities(self) -> Float[np.ndarray, "actions sources"]:
        """P(source | action)."""
        return np.where(np.eye(2), self.common, 1 - self.common)

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Array, SwitchingState]:
        good = jax.random.randint(key, (), 0, 2, jnp.int32)
        return jnp.zeros(self.observation_size, jnp.float32), SwitchingState(jnp.int32(0), good)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, (*shape, 3), jnp.float32)

    def step_with_noise(self, noise: Array, state: SwitchingState, action: Array) -> StepResult:
        source = jnp.where(noise[0] < self.common, action, 1 - action)
        is_rewarded = noise[1] < jnp.where(source == state.good, self.p, 1 - self.p)
        good = jnp.where(noise[2] < self.switch, 1 - state.good, state.good)
        observation = jax.nn.one_hot(source, self.observation_size, dtype=jnp.float32)
        return StepResult(
            observation, SwitchingState(state.time + 1, good), jnp.float32(is_rewarded)
        )


@dataclass(frozen=True)
class TwoStep(SwitchingBandit):
    """The two-step task. The sources are second-stage states, and the one reached is observed."""

    observation_size = 2
    observation_category_count = 2
