"""The base class of the environments that rollouts run."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from pcmeta.envs.actions import ActionSpace, DiscreteActions


class StepResult(NamedTuple):
    """The result of one environment step.

    Attributes:
        observation: The next observation.
        state: The next environment state.
        reward: The reward.
        terminated: Whether the episode ends for a reason other than reaching the horizon.
    """

    observation: Float[Array, " features"]
    state: Any
    reward: Float[Array, ""]
    terminated: Array | bool = False


class ObservationDynamics(Protocol):
    """An environment whose next observation is a known function of the last one and the action.

    Recorded trials are checked against that function, and may omit each episode's first
    observation. The methods take and return NumPy arrays, with one row for each step or episode.
    """

    def predict_observation(self, observation: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Return the observation that follows `observation` and `action`."""

    def infer_first_observation(
        self, action: np.ndarray, next_observation: np.ndarray
    ) -> np.ndarray:
        """Return the valid first observation that best fits `action` and `next_observation`."""


class Environment(environment.Environment):
    """A gymnax environment whose step is split into `sample_noise` and a pure `step_with_noise`.

    A rollout samples all of its noise in one call before its scan, which is much faster on a CPU.
    Subclasses are frozen dataclasses, so that equal environments share compiled programs.

    Attributes:
        binary_rewards: Whether every reward is 0 or 1.
        can_end_early: Whether an episode can terminate before the horizon.
        episode_count: The number of consecutive episodes that share the hidden task and the agent's
            memory. Rollouts treat them as one. If there are several, the last entry of an
            observation is 1 at the start of each, and otherwise 0.
        has_first_observation: False if an episode's first observation is a placeholder of zeros.
        observation_size: The length of an observation, which is a float32 vector.
        observation_category_count: The number of categories if an observation is the one-hot
            encoding of a discrete value, and otherwise 0.
        observation_range: The bounds of each entry of an observation.
    """

    binary_rewards = False
    can_end_early = False
    episode_count = 1
    has_first_observation = True
    observation_size = 0
    observation_category_count = 0
    observation_range = (0.0, 1.0)

    @property
    def actions(self) -> ActionSpace:
        """The action space that policies sample from."""
        raise NotImplementedError

    @property
    def unwrapped(self) -> Environment:
        """The environment that this one repeats, or else this one."""
        return self

    @property
    def reward_levels(self) -> tuple[float, ...]:
        """The possible rewards in ascending order, if there are few, and otherwise none."""
        return (0.0, 1.0) if self.binary_rewards else ()

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> PyTree:
        """Sample the noise of several steps. A deterministic environment has none.

        Args:
            key: The PRNG key.
            shape: The leading axes of the result, with one entry for each step.
        """
        return ()

    def step_with_noise(self, noise: PyTree, state: Any, action: Array) -> StepResult:
        """Take one step, without an automatic reset.

        Args:
            noise: One step's entry of `sample_noise`.
            state: The environment state.
            action: The action, clipped to the action space.
        """
        raise NotImplementedError

    # The remaining methods implement gymnax's interface.

    def step_env(
        self, key: PRNGKeyArray, state: Any, action: Array, params: Any
    ) -> tuple[Array, Any, Array, Array, dict]:
        result = self.step_with_noise(self.sample_noise(key, ()), state, action)
        # The horizon is part of the task, so reaching it is a termination and not a truncation.
        terminated = jnp.logical_or(result.terminated, self.is_truncated(result.state, params))
        return result.observation, result.state, result.reward, terminated, {}

    @property
    def num_actions(self) -> int:
        actions = self.actions
        return actions.count if isinstance(actions, DiscreteActions) else len(actions.low)

    def action_space(self, params: Any = None) -> spaces.Space:
        if isinstance(self.actions, DiscreteActions):
            return spaces.Discrete(self.actions.count)
        low, high = np.array([self.actions.low, self.actions.high], np.float32)
        return spaces.Box(low, high, low.shape)

    def observation_space(self, params: Any = None) -> spaces.Box:
        return spaces.Box(*self.observation_range, (self.observation_size,))
