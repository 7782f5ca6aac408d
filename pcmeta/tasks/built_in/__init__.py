"""The built-in tasks. Each has a module here and an entry in `config.specs.BUILT_IN_FAMILIES`.

A module's `build_components` takes the task's options, except `horizon` and `gamma`, and returns
`TaskComponents`.
"""

import importlib
from typing import Any

from pcmeta.config.specs import BUILT_IN_FAMILIES, TaskSpec
from pcmeta.envs.base import Environment
from pcmeta.errors import PcmetaError, check_input
from pcmeta.tasks.task import Task


def make_built_in_task(spec: TaskSpec) -> Task:
    """Construct the task of `spec`, whose family is one of `BUILT_IN_FAMILIES`."""
    options = spec.options
    horizon, gamma = options.pop("horizon"), options.pop("gamma")
    module = importlib.import_module(f"{__name__}.{spec.family}")
    try:
        env, planner, labels = module.build_components(**options)
        if BUILT_IN_FAMILIES[spec.family].options["horizon"].default is None:
            horizon = _resolve_horizon(env, horizon)
    except PcmetaError as error:
        raise PcmetaError(f"{spec.name}: {error}") from None
    identity = _format_identity(spec.family, spec.options | {"horizon": horizon})
    return Task(spec.name, spec.family, identity, env, horizon, gamma, planner, labels=labels)


def _resolve_horizon(env: Environment, requested_horizon: int | None) -> int:
    """Return the horizon for an environment with a maximum length, such as a card game."""
    max_length = env.default_params.max_steps_in_episode
    horizon = requested_horizon or max_length
    check_input(
        horizon <= max_length,
        f"horizon must be at most the game's {max_length} steps, not {horizon}",
    )
    return horizon


def _format_identity(family: str, options: dict[str, Any]) -> str:
    declared = BUILT_IN_FAMILIES[family].options
    assignments = [
        f"{name}={value}"
        for name, value in options.items()
        if not (declared[name].omit_default_from_identity and value == declared[name].default)
    ]
    return f"{family}:{','.join(assignments)}"
