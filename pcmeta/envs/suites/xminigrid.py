"""The adapter of XLand-MiniGrid (Nikulin et al., 2024)."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import xminigrid
from jaxtyping import Array, PRNGKeyArray
from xminigrid import benchmarks
from xminigrid.core.constants import NUM_COLORS, NUM_TILES

from pcmeta.config.validation import validate_choice, validate_number
from pcmeta.envs.suites.base import (
    MAX_OBSERVATION_SIZE,
    SuiteAdapter,
    SuiteParams,
    SuiteState,
    encode_grid,
    flatten_features,
)
from pcmeta.errors import check_input


class XMiniGridAdapter(SuiteAdapter):
    """An XLand-MiniGrid environment with gymnax's interface, for `custom_task`.

    Args:
        env: The environment, as from `xminigrid.make`.
        env_params: Its parameters.
        benchmark: An `xminigrid.benchmarks.Benchmark`, from which each reset samples a ruleset.
    """

    library = "xminigrid"

    def __init__(self, env: Any, env_params: Any, benchmark: Any = None) -> None:
        super().__init__(env.num_actions(env_params), env_params.max_steps)
        self.env, self.env_params, self.benchmark = env, env_params, benchmark

    def reset_env(self, key: PRNGKeyArray, params: SuiteParams) -> tuple[Array, SuiteState]:
        env_params = self.env_params
        if self.benchmark is not None:
            key, ruleset_key = jax.random.split(key)
            env_params = env_params.replace(ruleset=self.benchmark.sample_ruleset(ruleset_key))
        return _convert_timestep(self.env.reset(env_params, key))

    def step_env(
        self, key: PRNGKeyArray, state: SuiteState, action: Array, params: SuiteParams
    ) -> tuple:
        # The state holds the ruleset. The reward decreases with time, relative to `max_steps`.
        env_params = self.env_params.replace(max_steps=params.max_steps_in_episode)
        timestep = self.env.step(env_params, state.inner_state, action)
        return *_convert_timestep(timestep), timestep.reward, timestep.discount == 0, {}


def list_names() -> list[str]:
    """Return the names of the registered environments."""
    return list(xminigrid.registered_environments())


def make_env(name: str, view_size: int | None = None, benchmark: str = "") -> XMiniGridAdapter:
    """Construct a registered environment.

    Args:
        name: One of `list_names()`.
        view_size: The side of the agent's view, in cells. By default it is the library's.
        benchmark: The name of a benchmark of rulesets, which XLand environments require.
    """
    env, env_params = xminigrid.make(name)
    if view_size is not None:
        view_size = validate_number("view_size", view_size, int, 3, MAX_OBSERVATION_SIZE)
        check_input(view_size % 2, f"view_size must be odd, not {view_size}")
        env_params = env_params.replace(view_size=view_size)
    if not hasattr(env_params, "ruleset"):
        check_input(not benchmark, f"{name} has no rulesets; remove benchmark={benchmark}")
        return XMiniGridAdapter(env, env_params)
    check_input(
        benchmark,
        f"{name} has no goal without a ruleset; give benchmark= one of "
        + ", ".join(benchmarks.registered_benchmarks()),
    )
    return XMiniGridAdapter(env, env_params, _load_cached_benchmark(benchmark))


def _load_cached_benchmark(name: str) -> Any:
    """Load the benchmark `name` from the library's cache, without a download.

    A benchmark is a pickle, and a run's config may name one, so `name` cannot be a path.
    """
    validate_choice("benchmark", name, benchmarks.registered_benchmarks())
    path = Path(benchmarks.DATA_PATH, benchmarks.NAME2HFFILENAME[name])
    check_input(
        path.is_file(),
        f"benchmark={name} needs the file {path}; download it with "
        f"python -c \"import xminigrid; xminigrid.load_benchmark('{name}')\"",
    )
    return benchmarks.load_benchmark_from_path(str(path))


def _convert_timestep(timestep: Any) -> tuple[Array, SuiteState]:
    grid = encode_grid(timestep.observation, (NUM_TILES, NUM_COLORS))
    observation = flatten_features([grid], "Give a smaller view_size")
    time = jnp.int32(timestep.state.step_num)
    return observation, SuiteState(time, timestep.replace(observation=None))
