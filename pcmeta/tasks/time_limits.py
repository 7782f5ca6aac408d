"""Reconciliation of a task's horizon with its environment's time limit, `max_steps_in_episode`."""

import contextlib
import enum
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from pcmeta.agents.uniform import get_cached_random_episodes
from pcmeta.config.specs import MAX_HORIZON
from pcmeta.config.validation import validate_number
from pcmeta.envs import gymnax_stepping
from pcmeta.envs.gymnax_adapter import GymnaxAdapter, cast_action
from pcmeta.errors import PcmetaError, check_input
from pcmeta.tasks.parameters import (
    extend_time_limit,
    get_default_params,
    get_time_limit,
    set_time_limit,
)
from pcmeta.tasks.signatures import trace_environment_signature
from pcmeta.tasks.task import Task

_PLACEHOLDER_LIMIT = 1  # the default of gymnax's base `EnvParams`
# The smallest limit at which two joined episodes outlast one that ends on `time > limit`.
_PROBE_LIMIT = 2
_SIGNIFICANCE_LEVEL = 1e-6  # of the test in `check_bootstrap`


class NoHorizonError(PcmetaError):
    """Neither the user nor the environment has declared a horizon that can be used."""


class _LimitScope(enum.Enum):
    """What the time limit applies to."""

    EPISODE = enum.auto()  # it ends the task's episodes
    INNER = enum.auto()  # episodes depend on it but outlast it, as when a wrapper joins several
    UNUSED = enum.auto()


class EpisodeTiming(NamedTuple):
    """A horizon, and the environment parameters to run with."""

    horizon: int
    params: Any


def resolve_timing(
    name: str, env: Any, params: Any, horizon: int | None, explicit_limit: int | None
) -> EpisodeTiming:
    """Return the horizon and the parameters of a task.

    The horizon extends only a default time limit that ends the task's episodes. A limit that the
    user has set caps the horizon instead, and an inner limit is independent of it.

    Args:
        name: The task's name, for error messages.
        env: The environment, with any wrappers.
        params: Its parameters.
        horizon: The requested horizon, or None to infer it.
        explicit_limit: A value for `params.max_steps_in_episode`, if the user has given one.

    Raises:
        NoHorizonError: If `horizon` is None and cannot be inferred.
    """
    if explicit_limit is not None:
        check_input(
            hasattr(params, "max_steps_in_episode"),
            f"the parameters of {name} have no field max_steps_in_episode",
        )
        limit = validate_number("max_steps_in_episode", explicit_limit, int, 1, math.inf)
        params = set_time_limit(params, limit)
    limit = get_time_limit(params)
    is_placeholder = explicit_limit is None and limit <= _PLACEHOLDER_LIMIT
    if horizon is None:
        horizon = _infer_horizon(name, env, params, math.inf if is_placeholder else limit)
    horizon = validate_number("horizon", horizon, int, 1, MAX_HORIZON)
    if is_placeholder or limit >= horizon:
        return EpisodeTiming(horizon, extend_time_limit(params, horizon))
    if _find_limit_scope(env, params) is _LimitScope.INNER:
        return EpisodeTiming(horizon, params)
    default_limit = get_time_limit(get_default_params(env))
    if explicit_limit is not None or limit != default_limit:
        return EpisodeTiming(math.ceil(limit), params)
    return EpisodeTiming(horizon, extend_time_limit(params, horizon))


def adapt_environment(env: Any, timing: EpisodeTiming, bootstrap: bool) -> GymnaxAdapter:
    """Wrap a user's environment in the interface of the built-in ones.

    Args:
        env: The environment, with any wrappers.
        timing: A result of `resolve_timing`.
        bootstrap: Whether a time limit at the horizon counts as truncation, not as termination.

    Returns:
        The adapter.
    """
    horizon, params = timing
    if bootstrap and get_time_limit(params) == horizon:
        # This fails if the state's shape depends on the limit. `check_bootstrap` covers that case.
        with contextlib.suppress(PcmetaError):
            termination_params = set_time_limit(params, 2 * horizon + 1)
            return GymnaxAdapter.from_env(
                env, params, horizon, termination_params=termination_params
            )
    return GymnaxAdapter.from_env(env, params, horizon)


def check_bootstrap(task: Task) -> None:
    """Raise `PcmetaError` if `task` sets `bootstrap`, but a hard-coded time limit terminates it.

    Such a limit is detected in the uniform policy's episodes: all of the longest ones terminate on
    the same step, although termination is rare on earlier steps.
    """
    if not (task.bootstrap and task.original_env):
        return
    history = task.random_episodes
    is_active = np.asarray(history.mask) > 0
    is_ending = is_active & np.asarray(history.ended)
    max_length = int(is_active.sum(0).max())
    limit = get_time_limit(task.original_env.params)
    cutoff = task.horizon if limit <= _PLACEHOLDER_LIMIT else min(task.horizon, limit)
    last_step = max_length - 1
    if max_length < cutoff or is_ending[last_step].sum() < is_active[last_step].sum():
        return
    # Test whether the earlier steps' hazard rate, with Laplace smoothing, can explain that.
    hazard_rate = (is_ending[:last_step].sum() + 1) / (is_active[:last_step].sum() + 2)
    check_input(
        hazard_rate ** is_active[last_step].sum() > _SIGNIFICANCE_LEVEL,
        f"bootstrap=true has no effect on {task.name}, whose done flag terminates every episode "
        f"by step {max_length}. Give a horizon below {max_length}, or omit bootstrap",
    )


def _find_limit_scope(env: Any, params: Any) -> _LimitScope:
    """Run `env` with a time limit of a few steps, and check whether its episodes end there."""
    step_count = _PROBE_LIMIT + 2
    try:
        limited = GymnaxAdapter.from_env(env, set_time_limit(params, _PROBE_LIMIT), step_count)
    except PcmetaError:  # the environment rejects a limit this small
        return _LimitScope.EPISODE
    if not get_cached_random_episodes(limited, step_count).mask[-1].any():
        return _LimitScope.EPISODE
    other = GymnaxAdapter.from_env(env, extend_time_limit(params, _PROBE_LIMIT + 1), step_count)
    digests = {trace_environment_signature(adapter).digest for adapter in (limited, other)}
    return _LimitScope.UNUSED if len(digests) == 1 else _LimitScope.INNER


def _infer_horizon(name: str, env: Any, params: Any, limit: float) -> int:
    """Return the episodes' fixed length if they have one, or else the time limit `limit`."""
    max_length = int(min(limit, MAX_HORIZON))
    adapter = GymnaxAdapter.from_env(env, params, max_length)
    if length := _find_fixed_length(adapter, max_length):
        return length
    advice = f"so it needs a horizon of at most {MAX_HORIZON:,}"
    if limit > MAX_HORIZON:
        description = "no step limit" if math.isinf(limit) else f"a limit of {limit:,.0f} steps"
        raise NoHorizonError(f"{name} has {description}, {advice}")
    if (
        not gymnax_stepping.has_custom_step(env)
        or _find_limit_scope(env, params) is not _LimitScope.INNER
    ):
        return max_length
    if length := _find_fixed_length(adapter, MAX_HORIZON, include_truncation=True):
        return length
    raise NoHorizonError(f"the episodes of {name} outlast max_steps_in_episode={limit:g}, {advice}")


def _find_fixed_length(
    env: GymnaxAdapter, max_length: int, include_truncation: bool = False
) -> int | None:
    """Return the step that ends every episode, if it depends on neither actions nor PRNG keys.

    `vmap` checks that: `out_axes=None` raises ValueError if the result depends on a batched input.
    """

    def compute_done_flags(key: PRNGKeyArray, action: Array) -> Array:
        def step_env(state: PyTree, _: None) -> tuple[PyTree, Array]:
            _observation, state, _reward, terminated, truncated = env.step_fn(key, state, action)
            return state, terminated | truncated if include_truncation else terminated

        return jax.lax.scan(step_env, env.reset_fn(key)[1], length=max_length)[1]

    keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), 1)
    actions = cast_action(env.actions, env.actions.example_action)[None]
    try:
        is_done = np.asarray(jax.jit(jax.vmap(compute_done_flags, out_axes=None))(keys, actions))
    except ValueError:
        return None
    return int(is_done.argmax()) + 1 if is_done.any() else None
