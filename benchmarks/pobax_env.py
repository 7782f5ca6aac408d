"""An adapter from a pcmeta task to the gymnax 0.0 interface, which pobax expects."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from jaxtyping import Array, PRNGKeyArray

from pcmeta.tasks import Task
from pcmeta.utils.pytrees import select_tree


class AutoResetEnvironment:
    """Starts a new episode when one ends. The last reward is appended to each observation."""

    def __init__(self, task: Task) -> None:
        self._env = task.env

    def action_space(self, params: Any) -> spaces.Space:
        return self._env.action_space(params)

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (self._env.observation_size + 1,))

    def reset(self, key: PRNGKeyArray, params: Any) -> tuple[Array, Any]:
        observation, state = self._env.reset_env(key, params)
        return jnp.append(observation, 0.0), state

    def step(
        self, key: PRNGKeyArray, state: Any, action: Array, params: Any
    ) -> tuple[Array, Any, Array, Array, dict]:
        step_key, reset_key = jax.random.split(key)
        action = self._env.actions.clip_action(action)
        observation, state, reward, done, _ = self._env.step_env(step_key, state, action, params)
        continued = jnp.append(observation, reward), state
        observation, state = select_tree(done, self.reset(reset_key, params), continued)
        return observation, state, reward, done, {}
