"""The adapter of Jumanji's single-agent environments (Bonnet et al., 2024)."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from jumanji import specs

from pcmeta.envs.gymnax_actions import MAX_ENUMERATED_ACTIONS
from pcmeta.envs.suites.base import SuiteAdapter, SuiteParams, SuiteState, flatten_features
from pcmeta.errors import check_input

_MASK_FIELD = "action_mask"
_COUNTER_FIELDS = ("step_count", "num_mines")  # bounded integers that are not categories
# The length of the longest episode, for the classes that have a bound but no `time_limit`.
_MAX_EPISODE_LENGTHS: dict[str, Callable[[Any], int]] = {
    "BinPack": lambda env: env.generator.max_num_items,
    "CVRP": lambda env: 2 * env.num_nodes,
    "GraphColoring": lambda env: env.num_nodes,
    "Knapsack": lambda env: env.num_items,
    "Minesweeper": lambda env: env.num_rows * env.num_cols - env.num_mines,
    "Sudoku": lambda env: math.prod(env.observation_spec.board.shape),
    "TSP": lambda env: env.num_cities,
}


class JumanjiAdapter(SuiteAdapter):
    """A Jumanji environment with gymnax's interface, for `custom_task`.

    A multi-discrete action is flattened to its index in row-major order.

    Args:
        env: The environment, as from `jumanji.make`, without wrappers.

    Raises:
        PcmetaError: If `env` has several agents, or actions that cannot be enumerated.
    """

    library = "jumanji"

    def __init__(self, env: Any) -> None:
        check_input(
            env.unwrapped is env,
            f"env is the wrapper {type(env).__name__}; expected env.unwrapped",
        )
        self.action_shape = _get_action_shape(env)
        super().__init__(math.prod(self.action_shape), _get_time_limit(env))
        self.env = copy.copy(env)
        if hasattr(env, "time_limit"):
            # Jumanji reports its limit as a termination. `SuiteParams` truncates there instead.
            self.env.time_limit = np.iinfo(np.int32).max

    def reset_env(self, key: PRNGKeyArray, params: SuiteParams | None) -> tuple[Array, SuiteState]:
        inner_state, timestep = self.env.reset(key)
        return self._convert_results(jnp.int32(0), inner_state, timestep.observation)

    def step_env(
        self, key: PRNGKeyArray, state: SuiteState, action: Array, params: SuiteParams | None
    ) -> tuple:
        spec = self.env.action_spec
        action = jnp.stack(jnp.unravel_index(action, self.action_shape)).reshape(spec.shape)
        inner_state, timestep = self.env.step(
            state.inner_state.replace(key=key), action.astype(spec.dtype)
        )
        results = self._convert_results(state.time + 1, inner_state, timestep.observation)
        return *results, timestep.reward, timestep.last(), {}

    def get_action_mask(self, state: SuiteState, params: SuiteParams | None) -> Array | None:
        """Return whether each flattened action is valid in `state`. None if there is no mask."""
        return state.action_mask

    def _convert_results(
        self, time: Array, inner_state: Any, observation: Any
    ) -> tuple[Array, SuiteState]:
        mask = getattr(observation, _MASK_FIELD, None)
        if mask is not None:
            check_input(
                mask.shape == self.action_shape,
                f"the action_mask of {type(self.env).__name__} has shape {mask.shape}; expected "
                f"{self.action_shape}, with an entry for each joint action",
            )
            mask = mask.ravel()
        features = list(_encode_fields(self.env.observation_spec, observation))
        vector = flatten_features(features, "Construct a smaller instance of the environment")
        return vector, SuiteState(time, inner_state, mask)


def list_names() -> list[str]:
    """Return the names of the registered environments."""
    return sorted(jumanji.registered_environments())


def make_env(name: str, **options: Any) -> JumanjiAdapter:
    """Construct a registered environment.

    Args:
        name: One of `list_names()`.
        **options: Arguments of the environment's class.
    """
    check_input(
        not name.startswith("Sokoban"),
        f"{name} downloads its levels, which a spec may not do; construct it in Python, and pass "
        "pcmeta.envs.suites.jumanji.JumanjiAdapter(env) to custom_task",
    )
    check_input(
        "time_limit" not in options,
        f"{name}: give max_steps_in_episode instead of time_limit={options.get('time_limit')}",
    )
    return JumanjiAdapter(jumanji.make(name, **options))


def _get_action_shape(env: Any) -> tuple[int, ...]:
    """Return the number of values of each component of an action, after checking the space."""
    env_name, spec = type(env).__name__, env.action_spec
    # MultiCVRP, which has one action for each vehicle, does not declare `num_agents`.
    is_multi_agent = hasattr(env, "num_agents") or env_name == "MultiCVRP"
    check_input(
        not is_multi_agent and env.reward_spec.shape == (),
        f"{env_name} is a multi-agent environment; expected one with a single agent",
    )
    check_input(
        isinstance(spec, specs.DiscreteArray | specs.MultiDiscreteArray),
        f"the action_spec of {env_name} is a {type(spec).__name__}; expected a DiscreteArray or a "
        "MultiDiscreteArray",
    )
    shape = tuple(np.ravel(spec.num_values).tolist())
    check_input(
        math.prod(shape) <= MAX_ENUMERATED_ACTIONS,
        f"{env_name} has {math.prod(shape):,} joint actions, the product of {shape}; expected at "
        f"most {MAX_ENUMERATED_ACTIONS:,}",
    )
    return shape


def _get_time_limit(env: Any) -> int | None:
    if get_max_length := _MAX_EPISODE_LENGTHS.get(type(env).__name__):
        return get_max_length(env)
    return getattr(env, "time_limit", None)


def _encode_fields(spec: Any, observation: Any) -> Iterator[Array]:
    """Yield the features of each field of a nested `observation`, except its action mask."""
    for name, field_spec in vars(spec).items():
        if name == _MASK_FIELD or not isinstance(field_spec, specs.Spec):
            continue
        value = getattr(observation, name)
        if not isinstance(field_spec, specs.Array):
            yield from _encode_fields(field_spec, value)
        elif name in _COUNTER_FIELDS:
            yield jnp.asarray(value)
        else:
            yield _encode_array(field_spec, jnp.asarray(value))


def _encode_array(spec: Any, value: Array) -> Array:
    """Return `value` as one-hot if `spec` declares over two integers, and otherwise unchanged."""
    if not (isinstance(spec, specs.BoundedArray) and jnp.issubdtype(spec.dtype, jnp.integer)):
        return value
    minimum, maximum = int(np.asarray(spec.minimum).min()), int(np.asarray(spec.maximum).max())
    category_count = maximum - minimum + 1
    return jax.nn.one_hot(value - minimum, category_count) if category_count > 2 else value
