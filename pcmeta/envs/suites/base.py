"""What the adapters share: gymnax's spaces and time limit, and one-hot observations."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from jaxtyping import Array, PyTree

from pcmeta.errors import check_input

# Rollouts store every observation as float32, so their memory is proportional to this.
MAX_OBSERVATION_SIZE = 4096


class SuiteParams(NamedTuple):
    """The time limit, under gymnax's name. Reaching it truncates an episode."""

    max_steps_in_episode: int


class SuiteState(NamedTuple):
    """The step count `time`, the library's `inner_state`, and any `action_mask` in that state."""

    time: Array
    inner_state: PyTree
    action_mask: Array | None = None


class SuiteAdapter:
    """The base class of the adapters, which add gymnax's `reset_env` and `step_env`.

    `step_env` reports only true terminations. `custom_task` applies the time limit.

    Attributes:
        library: The name of the library's distribution.
        action_count: The number of discrete actions.
        default_params: The library's time limit, or None if it has none.
    """

    library: ClassVar[str]

    def __init__(self, action_count: int, time_limit: int | None) -> None:
        self.action_count = action_count
        self.default_params = None if time_limit is None else SuiteParams(int(time_limit))

    def action_space(self, params: Any = None) -> spaces.Discrete:
        """Return the action space, which does not depend on `params`."""
        return spaces.Discrete(self.action_count)

    def observation_space(self, params: Any = None) -> spaces.Box:
        """Return an unbounded box. The size of an observation is found by tracing `reset_env`."""
        return spaces.Box(-math.inf, math.inf, ())


def encode_grid(grid: Array, category_counts: Sequence[int]) -> Array:
    """Return the one-hot encoding of each channel of a symbolic grid, concatenated in each cell.

    Args:
        grid: Integers of shape (rows, columns, channels).
        category_counts: The number of values of each channel.
    """
    channels = zip(jnp.unstack(grid, axis=-1), category_counts, strict=True)
    return jnp.concatenate([jax.nn.one_hot(channel, count) for channel, count in channels], -1)


def flatten_features(features: Sequence[Array], remedy: str) -> Array:
    """Concatenate the arrays `features` into one observation vector.

    Raises:
        PcmetaError: If that exceeds `MAX_OBSERVATION_SIZE`. The message ends with `remedy`.
    """
    size = sum(feature.size for feature in features)
    check_input(
        size <= MAX_OBSERVATION_SIZE,
        f"the one-hot observation has {size:,} entries; expected at most "
        f"{MAX_OBSERVATION_SIZE:,}. {remedy}",
    )
    return jnp.concatenate([jnp.float32(feature).ravel() for feature in features])
