"""A wrapper that repeats an environment for several episodes with the same hidden task."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from gymnax.environments.environment import EnvParams
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from pcmeta.envs.actions import ActionSpace
from pcmeta.envs.base import Environment, StepResult
from pcmeta.utils.pytrees import select_tree


class RepeatedState(NamedTuple):
    """The state of a `RepeatedEnvironment`.

    Attributes:
        time: The number of steps taken in all episodes.
        episode_index: The number of episodes that have ended.
        inner_state: The state of the wrapped environment.
        initial_state: Its state at the start of every episode.
        first_observation: Its observation in that state.
    """

    time: Array
    episode_index: Array
    inner_state: PyTree
    initial_state: PyTree
    first_observation: Array


@dataclass(frozen=True)
class RepeatedEnvironment(Environment):
    """Restarts an environment from the state of its first reset, as a reset with the same key does.

    So whatever a reset samples is shared by all episodes, and the noise of the steps is not. An
    episode that terminates early is followed at once by the next, and the last one terminates the
    rollout. An observation is the wrapped environment's, followed by an episode-start flag.

    Attributes:
        inner: The wrapped environment.
        episode_length: The maximum number of steps in each episode.
        episode_count: The number of episodes.
    """

    inner: Environment
    episode_length: int
    episode_count: int

    @property
    def unwrapped(self) -> Environment:
        return self.inner

    @property
    def actions(self) -> ActionSpace:
        return self.inner.actions

    @property
    def binary_rewards(self) -> bool:  # type: ignore[override]
        return self.inner.binary_rewards

    @property
    def reward_levels(self) -> tuple[float, ...]:
        return self.inner.reward_levels

    @property
    def can_end_early(self) -> bool:  # type: ignore[override]
        return self.inner.can_end_early

    @property
    def observation_size(self) -> int:  # type: ignore[override]
        return self.inner.observation_size + 1

    @property
    def observation_range(self) -> tuple[float, float]:  # type: ignore[override]
        low, high = self.inner.observation_range
        return min(low, 0.0), max(high, 1.0)

    @property
    def default_params(self) -> EnvParams:
        return EnvParams(max_steps_in_episode=self.episode_count * self.episode_length)

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Array, RepeatedState]:
        observation, inner_state = self.inner.reset_env(key, params)
        state = RepeatedState(jnp.int32(0), jnp.int32(0), inner_state, inner_state, observation)
        return append_start_flag(observation, jnp.bool(True)), state

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> PyTree:
        return self.inner.sample_noise(key, shape)

    def step_with_noise(self, noise: PyTree, state: RepeatedState, action: Array) -> StepResult:
        result = self.inner.step_with_noise(noise, state.inner_state, action)
        is_restart = jnp.logical_or(result.terminated, result.state.time >= self.episode_length)
        observation = result.observation
        if self.inner.has_first_observation:  # otherwise the last observation need not be lost
            observation = jnp.where(is_restart, state.first_observation, observation)
        next_state = state._replace(
            time=state.time + 1,
            episode_index=state.episode_index + is_restart,
            inner_state=select_tree(is_restart, state.initial_state, result.state),
        )
        terminated = self.can_end_early and next_state.episode_index >= self.episode_count
        observation = append_start_flag(observation, is_restart)
        return StepResult(observation, next_state, result.reward, terminated)


def append_start_flag(observation: Float[Array, " features"], is_start: Array) -> Array:
    """Return `observation`, followed by `is_start` as 0 or 1."""
    return jnp.append(observation, jnp.asarray(is_start, observation.dtype))
