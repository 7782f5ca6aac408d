"""Validation of a user's gymnax environment by tracing. Each failure raises a `PcmetaError`."""

import functools
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jaxtyping import PRNGKeyArray, PyTree

from pcmeta.envs.actions import ActionSpace, DiscreteActions
from pcmeta.envs.gymnax_stepping import (
    call_action_mask,
    call_reset,
    call_step,
    describe_results,
    has_custom_step,
)
from pcmeta.envs.rollout import ResetResult
from pcmeta.errors import PcmetaError, check_input, wrap_user_errors


class TracedStep(NamedTuple):
    """What tracing an environment's `step` shows.

    Attributes:
        uses_legacy_api: Whether it expects gymnax 0.0.x, whose `step` has five results.
        state_shapes: The shapes and dtypes of the next state.
    """

    uses_legacy_api: bool
    state_shapes: PyTree


def check_methods(env: Any) -> None:
    """Check that `env` has the methods of a gymnax environment."""
    # An adapter to another library may define `reset` and `step` without the `_env` methods.
    has_reset_and_step = hasattr(env, "reset") and hasattr(env, "step")
    dynamics_methods = () if has_reset_and_step else ("reset_env", "step_env")
    for method in (*dynamics_methods, "action_space", "observation_space"):
        check_input(
            hasattr(env, method),
            f"{type(env).__name__} has no {method} method; expected a gymnax environment",
        )


def trace_reset(env: Any, params: Any, key: PRNGKeyArray) -> ResetResult:
    """Return the shapes of the results of `env.reset(key, params)`, after checking them."""
    with wrap_method_errors(env, "reset"):
        shapes = jax.eval_shape(lambda key: call_reset(env, key, params), key)
    check_input(
        isinstance(shapes, tuple | list) and len(shapes) == 2,
        f"{type(env).__name__}.{_get_method_name(env, 'reset')} must return (observation, state), "
        f"not {describe_results(shapes)}",
    )
    return ResetResult(*shapes)


def trace_step(
    env: Any, params: Any, key: PRNGKeyArray, reset_shapes: ResetResult, action: Any
) -> TracedStep:
    """Trace `env.step` under the current gymnax API or else the legacy one, and check the results.

    Args:
        env: A gymnax environment, with any wrappers.
        params: Its parameters.
        key: An example PRNG key.
        reset_shapes: The result of `trace_reset`.
        action: An example action in the environment's own space, or its shape.
    """
    errors = []
    for uses_legacy_api in (False, True):
        step = functools.partial(call_step, env, uses_legacy_api, params=params)
        try:
            with wrap_method_errors(env, "step"):
                step_shapes = jax.eval_shape(step, key, reset_shapes.state, action)
        except PcmetaError as error:
            errors.append(error)
        else:
            _check_step_shapes(env, reset_shapes, step_shapes)
            return TracedStep(uses_legacy_api, state_shapes=step_shapes[1])
    # An unpacking error may only mean that the other API was expected, so prefer any other error.
    raise min(errors, key=lambda error: "values to unpack" in str(error))


def detect_action_mask(env: Any, params: Any, state_shapes: PyTree, space: ActionSpace) -> bool:
    """Return whether `env` offers an action mask, after checking the mask's shape.

    Args:
        env: A gymnax environment, with any wrappers.
        params: Its parameters.
        state_shapes: The shapes and dtypes of its state.
        space: The action space that policies sample from.
    """
    with wrap_method_errors(env, "get_action_mask"):
        mask = jax.eval_shape(lambda state: call_action_mask(env, state, params), state_shapes)
    if mask is None:
        return False
    method_name = f"{type(env).__name__}.get_action_mask"
    check_input(isinstance(space, DiscreteActions), f"{method_name} requires discrete actions")
    shapes = jax.tree.map(lambda leaf: leaf.shape, mask)
    check_input(
        getattr(mask, "shape", None) == (space.head_size,),
        f"{method_name} returns shape {shapes}; expected an array of shape ({space.head_size},)",
    )
    return True


def wrap_method_errors(env: Any, method: str) -> AbstractContextManager:
    """Return a context that reports any exception as a failure of `method` of `env`."""
    return wrap_user_errors(f"{type(env).__name__}.{_get_method_name(env, method)} fails")


def _check_step_shapes(env: Any, reset_shapes: ResetResult, step_shapes: Any) -> None:
    env_name = type(env).__name__
    check_input(
        isinstance(step_shapes, tuple | list) and len(step_shapes) in (5, 6),
        f"{env_name}.step must return (observation, state, reward, terminated, truncated, info), "
        f"not {describe_results(step_shapes)}",
    )
    step_name, reset_name = _get_method_name(env, "step"), _get_method_name(env, "reset")
    observation, state, *scalars, _ = step_shapes
    for name, actual in {"observation": observation, "state": state}.items():
        actual_shapes, expected_shapes = map(_list_shapes, (actual, getattr(reset_shapes, name)))
        check_input(
            actual_shapes == expected_shapes,
            f"{env_name}: the {name} from {step_name} has shapes {actual_shapes}; "
            f"expected {expected_shapes}, as from {reset_name}",
        )
    for name, value in zip(("reward", "terminated", "truncated"), scalars, strict=False):
        check_input(
            getattr(value, "size", None) == 1,
            f"{env_name}: {name} must be one number, but has shapes {_list_shapes(value)}",
        )


def _get_method_name(env: Any, method: str) -> str:
    """Return the name under which the user wrote `method`, such as `step_env` for `step`."""
    is_inherited = method in ("reset", "step") and not has_custom_step(env)
    return f"{method}_env" if is_inherited else method


def _list_shapes(tree: PyTree) -> list[tuple[str, tuple[int, ...]]]:
    leaves = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path), leaf.shape) for path, leaf in leaves]
