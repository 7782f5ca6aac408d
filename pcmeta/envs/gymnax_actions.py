"""Conversion of a gymnax action space to the space that a policy samples from."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from jaxtyping import Array

from pcmeta.envs.actions import ActionSpace, ContinuousActions, DiscreteActions
from pcmeta.errors import check_input

# Sampling from a categorical policy costs the square of its size.
MAX_ENUMERATED_ACTIONS = 1024


class ActionAdapter(NamedTuple):
    """The result of converting a gymnax action space.

    Attributes:
        space: The space that a policy samples from.
        decode: Maps an action of `space` to an action of the environment.
    """

    space: ActionSpace
    decode: Callable[[Array], Array]


def adapt_action_space(env_name: str, declared: Any) -> ActionAdapter:
    """Return the adapter for `declared`, the gymnax action space of the environment `env_name`.

    Raises:
        PcmetaError: If the space is empty, unbounded, or neither `Discrete` nor `Box`.
    """
    if isinstance(declared, spaces.Discrete):
        check_input(
            declared.n >= 1,
            f"{env_name}: action_space is Discrete({declared.n}); expected at least 1",
        )
        return ActionAdapter(
            DiscreteActions(int(declared.n)), lambda index: index.reshape(declared.shape)
        )
    check_input(
        isinstance(declared, spaces.Box),
        f"{env_name}: actions must be Discrete or Box, not {type(declared).__name__}",
    )
    if jnp.issubdtype(declared.dtype, jnp.floating):
        return adapt_float_box(env_name, declared)
    return _adapt_integer_box(env_name, declared)


def adapt_float_box(env_name: str, box: spaces.Box) -> ActionAdapter:
    """Return the adapter to a continuous space with the bounds of `box`. Errors name `env_name`."""
    low, high = _flatten_bounds(box)
    check_input(
        np.all(np.isfinite(high - low) & (low < high)),
        f"{env_name}: a Box of actions needs finite bounds with low < high, "
        f"not low={low.tolist()} and high={high.tolist()}",
    )
    space = ContinuousActions(tuple(low.tolist()), tuple(high.tolist()))
    return ActionAdapter(space, lambda action: action.reshape(box.shape))


def _adapt_integer_box(env_name: str, box: spaces.Box) -> ActionAdapter:
    """Enumerate the elements of `box` in row-major order, or round samples if there are too many.

    Both bounds are inclusive, as in `Box.contains`.
    """
    low, high = _flatten_bounds(box)
    low, high = np.ceil(low), np.floor(high)
    check_input(
        np.all(np.isfinite(high - low) & (low <= high)),
        f"{env_name}: an integer Box of actions needs finite bounds with low <= high, "
        f"not low={low.tolist()} and high={high.tolist()}",
    )
    dtype = jax.dtypes.canonicalize_dtype(box.dtype)
    sizes = [int(size) for size in high - low + 1]
    if math.prod(sizes) <= MAX_ENUMERATED_ACTIONS:
        offsets = np.array(list(np.ndindex(*sizes)))
        elements = (low + offsets).astype(dtype).reshape(len(offsets), *box.shape)
        return ActionAdapter(
            DiscreteActions(len(elements)), lambda index: jnp.asarray(elements)[index]
        )

    def round_action(action: Array) -> Array:
        return jnp.clip(jnp.round(action), low, high).astype(dtype).reshape(box.shape)

    # Each integer gets an interval of width 1, including those at the bounds.
    space = ContinuousActions(tuple((low - 0.5).tolist()), tuple((high + 0.5).tolist()))
    return ActionAdapter(space, round_action)


def _flatten_bounds(box: spaces.Box) -> list[np.ndarray]:
    return [
        np.broadcast_to(bound, box.shape).ravel().astype(float) for bound in (box.low, box.high)
    ]
