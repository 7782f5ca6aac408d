"""The random agent, whose episodes give a task's statistics before any training."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from pcmeta.backend.prng import Stream, derive_key
from pcmeta.envs.action_masks import ActionMask, mask_policy, read_action_mask
from pcmeta.envs.actions import ActionSpace
from pcmeta.envs.base import Environment
from pcmeta.envs.rollout import collect_episodes
from pcmeta.protocols import Experience, History

_MIN_EPISODE_COUNT, _MAX_EPISODE_COUNT = 8, 256
_MAX_ELEMENT_COUNT = 10_000_000  # of all rewards and observations in one call


@jax.tree_util.register_static
@dataclass(frozen=True)
class UniformAgent:
    """A memoryless `Agent` with the policy of a head that outputs zeros.

    Attributes:
        actions: The action space. Discrete actions are uniform over the valid ones, and continuous
            ones are Gaussian around the center of their box.
    """

    actions: ActionSpace

    def initial_state(self, observation: Array) -> ActionMask | None:
        """Return the state: the action mask in `observation`, or None if the task has no masks."""
        return read_action_mask(self.actions, observation)

    def update(self, state: ActionMask | None, experience: Experience) -> ActionMask | None:
        """Return the state after `experience`, which does not depend on the previous `state`."""
        return self.initial_state(experience.observation)

    def policy(self, state: ActionMask | None) -> Any:
        """Return the action distribution in `state`."""
        return mask_policy(self.actions.make_distribution(jnp.zeros(self.actions.head_size)), state)


def collect_random_episodes(env: Environment, horizon: int, seed: ArrayLike) -> History:
    """Collect episodes of `UniformAgent`, which is close to an untrained agent.

    Args:
        env: The environment.
        horizon: The maximum length of an episode.
        seed: The integer from which the PRNG key is derived.

    Returns:
        256 episodes, or as few as 8 if they are long or have large observations.
    """
    episode_size = horizon * (env.observation_size + 1)
    count = min(max(_MAX_ELEMENT_COUNT // episode_size, _MIN_EPISODE_COUNT), _MAX_EPISODE_COUNT)
    key = derive_key(seed, Stream.PROBE)
    history, _ = collect_episodes(UniformAgent(env.actions), env, key, horizon, count)
    return history


@functools.lru_cache(maxsize=8)
@jax.enable_x64(False)
def get_cached_random_episodes(env: Environment, horizon: int) -> History:
    """Return `collect_random_episodes(env, horizon, seed=0)` as NumPy arrays, computed once."""
    return jax.device_get(jax.jit(lambda: collect_random_episodes(env, horizon, 0))())
