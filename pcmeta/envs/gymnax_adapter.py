"""The adapter that validates a user's gymnax environment and converts it to an `Environment`.

Saved runs record a signature of the operations that `reset_fn` and `step_fn` trace. Changing those
operations, or their order, makes every saved run on a user's environment look changed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from gymnax.environments import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree

from pcmeta.backend.tracing import freeze_function
from pcmeta.envs import gymnax_checks
from pcmeta.envs.action_masks import MaskedActions
from pcmeta.envs.actions import ActionSpace, DiscreteActions
from pcmeta.envs.base import Environment, StepResult
from pcmeta.envs.gymnax_actions import ActionAdapter, adapt_action_space
from pcmeta.envs.gymnax_stepping import call_action_mask, call_reset, call_step


class GymnaxAdapterState(NamedTuple):
    """The step count `time`, and `inner_state`, the state of the user's environment."""

    time: Array
    inner_state: PyTree


class GymnaxStep(NamedTuple):
    """One step of a user's environment, with converted dtypes and without an automatic reset."""

    observation: Array
    state: PyTree
    reward: Array
    terminated: Array
    truncated: Array


@dataclass(frozen=True, eq=False)
class GymnaxAdapter(Environment):
    """A user's environment, traced once. Later changes to it or to its params have no effect.

    Observations are flattened to float32 vectors, one-hot if discrete, and rewards are cast to
    float32. PRNG keys in the state are stored as key data, which NumPy and checkpoints can hold.
    If the environment has `get_action_mask`, its result is appended to each observation.

    Attributes:
        reset_fn: Maps a Threefry key to an observation and an inner state.
        step_fn: Maps a Threefry key, an inner state and an action to a `GymnaxStep`.
        policy_space: The action space that policies sample from.
        horizon: The task's horizon.
    """

    reset_fn: Callable[[PRNGKeyArray], tuple[Array, PyTree]]
    step_fn: Callable[[PRNGKeyArray, PyTree, Array], GymnaxStep]
    policy_space: ActionSpace
    horizon: int
    observation_size: int = 0
    observation_category_count: int = 0

    can_end_early = True

    @classmethod
    def from_env(
        cls,
        env: Any,
        params: Any,
        horizon: int,
        *,
        termination_params: Any = None,
        adapt_actions: Callable[[str, Any], ActionAdapter] = adapt_action_space,
    ) -> Self:
        """Validate and wrap `env`. This only traces it, and compiles nothing.

        Args:
            env: A gymnax environment, with any wrappers.
            params: Its parameters.
            horizon: The task's horizon.
            termination_params: `params` with a later time limit. If given, a step that terminates
                under `params` but not under these counts as truncated.
            adapt_actions: Converts the declared action space.

        Raises:
            PcmetaError: If `env` lacks a method, cannot be traced, or returns invalid results.
        """
        gymnax_checks.check_methods(env)
        with gymnax_checks.wrap_method_errors(env, "action_space"):
            action_space = env.action_space(params)
        with gymnax_checks.wrap_method_errors(env, "observation_space"):
            observation_space = env.observation_space(params)
        category_count = (
            observation_space.n if isinstance(observation_space, spaces.Discrete) else 0
        )
        policy_space, decode_action = adapt_actions(type(env).__name__, action_space)

        key = jax.random.key(0, impl="threefry2x32")
        action = cast_action(policy_space, policy_space.example_action)
        reset_shapes = gymnax_checks.trace_reset(env, params, key)
        traced_step = gymnax_checks.trace_step(
            env, params, key, reset_shapes, jax.eval_shape(decode_action, action)
        )
        has_mask = gymnax_checks.detect_action_mask(env, params, reset_shapes.state, policy_space)
        step_env = functools.partial(call_step, env, traced_step.uses_legacy_api)
        # A state often holds integers after a reset, and floats after a step.
        dtypes = jax.tree.map(_promote_dtypes, reset_shapes.state, traced_step.state_shapes)

        def convert_results(observation: PyTree, state: PyTree) -> tuple[Array, PyTree]:
            observation = _flatten_observation(observation, category_count)
            if has_mask:
                observation = jnp.append(observation, call_action_mask(env, state, params) != 0)
            return observation, jax.tree.map(_encode_leaf, state, dtypes)

        def reset(key: PRNGKeyArray) -> tuple[Array, PyTree]:
            return convert_results(*call_reset(env, key, params))

        def step(key: PRNGKeyArray, state: PyTree, action: Array) -> GymnaxStep:
            arguments = key, jax.tree.map(_decode_leaf, state, dtypes), decode_action(action)
            observation, state, reward, *done_flags, _ = step_env(*arguments, params)
            terminated = _cast_flag(done_flags[0])
            truncated = _cast_flag(done_flags[1] if len(done_flags) > 1 else False)
            if termination_params is not None:
                is_terminal = _cast_flag(step_env(*arguments, termination_params)[3])
                truncated |= terminated & ~is_terminal
                terminated &= is_terminal
            observation, state = convert_results(observation, state)
            reward = jnp.float32(reward).reshape(())
            return GymnaxStep(observation, state, reward, terminated, truncated)

        reset_fn = freeze_function(reset, key)
        observation, state = jax.eval_shape(reset_fn, key)
        with gymnax_checks.wrap_method_errors(env, "step"):
            step_fn = freeze_function(step, key, state, action)
        if not has_mask:
            return cls(reset_fn, step_fn, policy_space, horizon, observation.size, category_count)
        action_count = policy_space.head_size
        masked_space = MaskedActions(action_count, mask_start=observation.size - action_count)
        return cls(reset_fn, step_fn, masked_space, horizon, observation.size)

    @property
    def actions(self) -> ActionSpace:
        return self.policy_space

    def reset_env(self, key: PRNGKeyArray, params: Any) -> tuple[Array, GymnaxAdapterState]:
        observation, inner_state = self.reset_fn(_derive_threefry_key(key))
        return observation, GymnaxAdapterState(jnp.int32(0), inner_state)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.split(_derive_threefry_key(key), shape)

    def step_with_noise(self, noise: Array, state: GymnaxAdapterState, action: Array) -> StepResult:
        step = self.step_fn(noise, state.inner_state, cast_action(self.policy_space, action))
        time = state.time + 1
        # A truncation at the horizon is no termination: `Task.bootstrap` decides how it is valued.
        terminated = step.terminated | (step.truncated & (time < self.horizon))
        next_state = GymnaxAdapterState(time, step.state)
        return StepResult(step.observation, next_state, step.reward, terminated)


def cast_action(space: ActionSpace, action: Any) -> Array:
    """Return `action` with the dtype and the shape that `step_fn` expects for `space`."""
    dtype = jnp.int32 if isinstance(space, DiscreteActions) else jnp.float32
    return jnp.asarray(action, dtype).reshape(space.example_action.shape)


def _cast_flag(flag: Any) -> Array:
    return jnp.bool(flag).reshape(())


def _flatten_observation(observation: PyTree, category_count: int) -> Array:
    if category_count:
        one_hot = jax.nn.one_hot(observation, category_count)
        # A value outside the space would be all zeros. As NaN, `detect_nonfinite` reports it.
        observation = jnp.where(one_hot.any(-1, keepdims=True), one_hot, jnp.nan)
    vectors = [jnp.float32(jnp.asarray(leaf)).ravel() for leaf in jax.tree.leaves(observation)]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *vectors])


def _derive_threefry_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Return a Threefry key, the only kind that all of `jax.random` accepts, such as `poisson`."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def _encode_leaf(leaf: Any, dtype: Any) -> Array:
    """Convert a leaf of the environment's state to a numeric array."""
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else jnp.asarray(leaf, dtype)


def _decode_leaf(leaf: Array, dtype: Any) -> Array:
    """Invert `_encode_leaf`."""
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(leaf, dtype=dtype) if is_key else leaf


def _promote_dtypes(first: Any, second: Any) -> Any:
    if first.dtype == second.dtype:  # `promote_types` does not accept the dtype of a PRNG key
        return first.dtype
    return jnp.promote_types(first.dtype, second.dtype)
