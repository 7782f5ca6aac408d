"""A user's environment as releases up to 0.6.1 ran it, so that their saved runs still open.

Those releases raised every time limit to the horizon, and sampled an integer Box as a float one.
"""

import dataclasses
from typing import Any

import jax
from gymnax.environments import spaces

from pcmeta.envs.gymnax_actions import adapt_action_space, adapt_float_box
from pcmeta.envs.gymnax_adapter import GymnaxAdapter
from pcmeta.errors import PcmetaError
from pcmeta.tasks.parameters import extend_time_limit, get_time_limit
from pcmeta.tasks.task import Task


@jax.enable_x64(False)
def adapt_legacy_environment(env: Any, params: Any, horizon: int) -> GymnaxAdapter:
    """Adapt `env` with `params` for episodes of `horizon` steps, as releases up to 0.6.1 did."""
    params = extend_time_limit(params, horizon)
    is_box = isinstance(env.action_space(params), spaces.Box)
    adapt_actions = adapt_float_box if is_box else adapt_action_space
    return GymnaxAdapter.from_env(env, params, horizon, adapt_actions=adapt_actions)


def make_legacy_task(task: Task, saved_horizon: int) -> Task | None:
    """Return `task` as releases up to 0.6.1 built it, or None unless it had `saved_horizon`."""
    if task.original_env is None:
        return None
    env, params = task.original_env
    if saved_horizon != (task.requested_horizon or min(task.horizon, get_time_limit(params))):
        return None
    try:
        adapted = adapt_legacy_environment(env, params, saved_horizon)
    except PcmetaError:  # those releases rejected it, so they saved no run of it
        return None
    return dataclasses.replace(
        task,
        env=adapted,
        horizon=saved_horizon,
        identity=task.identity.replace(f":horizon={task.horizon},", f":horizon={saved_horizon},"),
    )
