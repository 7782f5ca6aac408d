"""Access to gymnax environment parameters, which are a dataclass, named tuple or object."""

import copy
import dataclasses
import math
from typing import Any


def get_default_params(env: Any) -> Any:
    """Return `env.default_params`, or None if there are none."""
    return getattr(env, "default_params", None)


def get_fields(params: Any) -> dict[str, Any]:
    """Return the fields of `params` by name."""
    return params._asdict() if hasattr(params, "_asdict") else getattr(params, "__dict__", {})


def replace_fields(params: Any, **overrides: Any) -> Any:
    """Return a copy of `params` with the fields `overrides` replaced."""
    if dataclasses.is_dataclass(params):
        return dataclasses.replace(params, **overrides)  # type: ignore[type-var]
    if hasattr(params, "_replace"):
        return params._replace(**overrides)
    updated = copy.copy(params)
    vars(updated).update(overrides)
    return updated


def get_time_limit(params: Any) -> float:
    """Return `params.max_steps_in_episode`, or infinity if there is none."""
    limit = getattr(params, "max_steps_in_episode", None)
    return math.inf if limit is None else float(limit)


def set_time_limit(params: Any, limit: int) -> Any:
    """Return a copy of `params` with `max_steps_in_episode=limit`. A float field stays a float."""
    is_float = isinstance(params.max_steps_in_episode, float)
    return replace_fields(params, max_steps_in_episode=float(limit) if is_float else limit)


def extend_time_limit(params: Any, horizon: int) -> Any:
    """Return `params` with a time limit of at least `horizon`."""
    return params if get_time_limit(params) >= horizon else set_time_limit(params, horizon)
