"""Calls to `reset` and `step` of any gymnax environment, through all of its wrappers.

gymnax's `step` replaces an episode's last observation with that of an automatic reset. It has five
results in the legacy API of 0.0.x, and six since. This module copies the user's objects, and gives
the copies a replacement for gymnax's base class. The user's own methods run unchanged.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment
from jaxtyping import Array, PRNGKeyArray, PyTree

from pcmeta.errors import check_input
from pcmeta.utils.pytrees import select_tree

_RESET_STREAM = 0x5EED  # far from the small counters that `split` uses for the step's own keys


class _StepMixin:
    """Replaces gymnax's base class, below the user's class in the method resolution order."""

    _auto_resets: bool
    _uses_legacy_api: bool
    reset_env: Callable
    step_env: Callable
    is_terminal: Callable

    def reset(self, key: PRNGKeyArray, params: Any = None) -> tuple:
        return self.reset_env(key, self._resolve_params(params))

    def step(self, key: PRNGKeyArray, state: PyTree, action: Array, params: Any = None) -> tuple:
        params = self._resolve_params(params)
        results = self.step_env(key, state, action, params)
        check_input(
            isinstance(results, tuple | list) and len(results) == 5,
            f"{type(self).__name__}.step_env must return "
            f"(observation, state, reward, terminated, info), not {describe_results(results)}",
        )
        final_observation, state, reward, terminated, info = results
        # In 0.0.x `step_env` applies the time limit, but the installed gymnax's classes do not.
        applies_limit = self._uses_legacy_api and not _inherits_gymnax_dynamics(type(self))
        truncated = False if applies_limit else self.is_truncated(state, params)
        done, observation = jnp.logical_or(terminated, truncated), final_observation
        if self._auto_resets:
            reset_results = self.reset_env(jax.random.fold_in(key, _RESET_STREAM), params)
            observation, state = select_tree(done, reset_results, (final_observation, state))
        flags = {"terminated": terminated, "truncated": truncated}
        done_flags = [done] if self._uses_legacy_api else flags.values()
        info = {**(info or {}), **flags, "final_observation": final_observation}
        return observation, state, reward, *done_flags, info

    def is_truncated(self, state: PyTree, params: Any) -> Any:
        """Return whether the time limit is reached. Without one, only the horizon applies."""
        has_limit = hasattr(state, "time") and hasattr(params, "max_steps_in_episode")
        return has_limit and state.time >= params.max_steps_in_episode

    def is_terminated(self, state: PyTree, params: Any) -> Array:
        """Call the user's `is_terminal`, which was this method's name in 0.0.x."""
        if getattr(type(self), "is_terminal", None) in (None, Environment.is_terminal):
            raise NotImplementedError
        return self.is_terminal(state, params)

    def _resolve_params(self, params: Any) -> Any:
        return getattr(self, "default_params", None) if params is None else params


class _GymnaxStepMixin(_StepMixin, Environment):
    """`_StepMixin` for subclasses of gymnax's `Environment`, which it must precede."""


def call_reset(env: Any, key: PRNGKeyArray, params: Any) -> Any:
    """Return the results of `env.reset(key, params)`, unchecked."""
    return _copy_env(env, uses_legacy_api=False, auto_resets=False).reset(key, params)


def call_step(
    env: Any, uses_legacy_api: bool, key: PRNGKeyArray, state: PyTree, action: Array, params: Any
) -> Any:
    """Return the results of `env.step`, with the true last observation at an episode's end.

    Args:
        env: A gymnax environment, with any wrappers.
        uses_legacy_api: Whether the user's code expects a `step` with five results.
        key: The step's PRNG key.
        state: The environment's state.
        action: An action in the environment's own space.
        params: The environment's parameters.
    """
    arguments = key, state, action, params
    if not has_custom_step(env):
        return _copy_env(env, uses_legacy_api, auto_resets=False).step(*arguments)
    # A wrapper may rely on the reset, to join several trials into one episode. So the step runs
    # twice, and only the last observation comes from the run without resets. The compiler merges
    # the operations that the two have in common.
    results = _copy_env(env, uses_legacy_api, auto_resets=True).step(*arguments)
    if not isinstance(results, tuple | list) or len(results) not in (5, 6):
        return results  # `trace_step` reports the error
    observation, state, reward, *done_flags, info = results
    without_resets = _copy_env(env, uses_legacy_api, auto_resets=False, disables_user_resets=True)
    final_observation = without_resets.step(*arguments)[0]
    done = functools.reduce(jnp.logical_or, done_flags)
    return select_tree(done, final_observation, observation), state, reward, *done_flags, info


def call_action_mask(env: Any, state: PyTree, params: Any) -> Any:
    """Return the result of `env.get_action_mask`, unchecked, or None if `env` has no such method.

    If a wrapper does not define the method, it is called on the wrapped environment. gymnax's
    wrappers that have a state of their own keep that environment's in the field `env_state`.
    """
    if inspect.getattr_static(env, "get_action_mask", None):
        return env.get_action_mask(state, params)
    attribute = _find_wrapped_attribute(env)
    if attribute is None:
        return None
    return call_action_mask(getattr(env, attribute), getattr(state, "env_state", state), params)


def unwrap_env(env: Any) -> Any:
    """Return the environment inside all wrappers of `env`."""
    attribute = _find_wrapped_attribute(env)
    return unwrap_env(getattr(env, attribute)) if attribute else env


def has_custom_step(env: Any) -> bool:
    """Return whether `env` is wrapped or overrides `step`, which may then differ from gymnax's."""
    step_method = inspect.getattr_static(env, "step", None)
    return unwrap_env(env) is not env or step_method not in (None, vars(Environment)["step"])


def describe_results(results: Any) -> str:
    """Describe the `results` of a user's method by their count, for an error message."""
    return f"{len(results)} values" if isinstance(results, tuple | list) else "a single value"


def _find_wrapped_attribute(env: Any) -> str | None:
    """Return the name of the attribute that holds a wrapper's environment, or None.

    An object with its own `reset_env` or `step_env` is not a wrapper.
    """
    for method in ("reset_env", "step_env"):
        if inspect.getattr_static(env, method, None) not in (None, vars(Environment)[method]):
            return None
    attributes = getattr(env, "__dict__", {}).items()
    return next((name for name, value in attributes if _has_gymnax_interface(value)), None)


def _has_gymnax_interface(candidate: Any) -> bool:
    """Return whether `candidate` is a gymnax environment or wrapper, not one of another library."""
    if not (hasattr(candidate, "step") and hasattr(candidate, "reset")):
        return False
    return hasattr(candidate, "step_env") or _find_wrapped_attribute(candidate) is not None


def _inherits_gymnax_dynamics(env_class: type) -> bool:
    """Return whether `env_class` is or extends one of the environments that gymnax ships."""
    return any(
        base.__module__.startswith("gymnax.")
        and base is not Environment
        and "step_env" in vars(base)
        for base in env_class.__mro__
    )


def _copy_env(
    env: Any, uses_legacy_api: bool, auto_resets: bool, disables_user_resets: bool = False
) -> Any:
    """Copy `env` and the environments that it wraps, with `_StepMixin` under the innermost.

    Each call makes new objects, because `jit` caches a method's trace by its object.
    """
    attribute = _find_wrapped_attribute(env)
    env_class: type = type(env)
    copy: Any = object.__new__(_make_subclass(env_class, not attribute, disables_user_resets))
    vars(copy).update(
        getattr(env, "__dict__", {}), _uses_legacy_api=uses_legacy_api, _auto_resets=auto_resets
    )
    if attribute:
        inner_env = getattr(env, attribute)
        inner_copy = _copy_env(inner_env, uses_legacy_api, auto_resets, disables_user_resets)
        vars(copy)[attribute] = inner_copy
    return copy


@functools.lru_cache(maxsize=256)
def _make_subclass(env_class: type, is_innermost: bool, disables_user_resets: bool) -> type:
    """Return a subclass of `env_class` with the same name, whose instances compare by identity."""
    mixin = _GymnaxStepMixin if issubclass(env_class, Environment) else _StepMixin
    bases = (env_class, mixin) if is_innermost else (env_class,)
    identity_methods: dict[str, Any] = {"__eq__": object.__eq__, "__hash__": object.__hash__}
    subclass = type(env_class.__name__, bases, identity_methods)
    if not disables_user_resets:
        return subclass
    overrides: dict[str, Callable] = {}
    for step_name, reset_name in [("step", "reset"), ("step_env", "reset_env")]:
        if hasattr(subclass, step_name) and hasattr(subclass, reset_name):
            overrides |= _disable_reset_after_step(subclass, step_name, reset_name)
    return type(env_class.__name__, (subclass,), overrides)


def _disable_reset_after_step(
    env_class: type, step_name: str, reset_name: str
) -> dict[str, Callable]:
    """Return overrides with which a reset after a step returns that step's observation and state.

    This cancels an automatic reset that the user's own `step` performs.
    """
    cache_attribute = f"_last_{step_name}_results"

    def step_and_cache(self: Any, *args: Any, **kwargs: Any) -> Any:
        vars(self).pop(cache_attribute, None)
        results = getattr(env_class, step_name)(self, *args, **kwargs)
        vars(self)[cache_attribute] = tuple(results[:2])
        return results

    def reset_unless_cached(self: Any, *args: Any, **kwargs: Any) -> Any:
        cached = vars(self).get(cache_attribute)
        return cached or getattr(env_class, reset_name)(self, *args, **kwargs)

    return {step_name: step_and_cache, reset_name: reset_unless_cached}
