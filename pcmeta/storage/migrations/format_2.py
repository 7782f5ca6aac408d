"""Users' environments in runs of formats 1 and 2.

Those releases identified an environment by the numbers and strings in its attributes and
parameters, guessed its horizon, and bypassed its wrappers.
"""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pcmeta.config.run_config import Condition
from pcmeta.config.specs import TaskSpec
from pcmeta.envs.gymnax_stepping import unwrap_env
from pcmeta.storage.fingerprints.tasks import ENVIRONMENT, fingerprint_task
from pcmeta.storage.migrations.legacy_envs import adapt_legacy_environment
from pcmeta.tasks import Task, make_task
from pcmeta.tasks.parameters import extend_time_limit
from pcmeta.tasks.time_limits import NoHorizonError

_HASHED_TYPES = (int, float, str, np.ndarray, np.generic, jax.Array)


class _UnwrappedEnv:
    """Exposes only `reset_env` and `step_env`, which wrappers forward to the inner environment."""

    def __init__(self, env: Any) -> None:
        self.reset_env, self.step_env = env.reset_env, env.step_env
        self.action_space, self.observation_space = env.action_space, env.observation_space


def make_task_from_saved_spec(spec: TaskSpec, saved_horizon: int, model_file: Path) -> Task:
    """Return `make_task(spec, model_file)`, with `saved_horizon` if the run guessed its horizon."""
    try:
        return make_task(spec, model_file)
    except NoHorizonError:
        options = spec.given_options | {"horizon": saved_horizon}
        return make_task(dataclasses.replace(spec, given_options=options))


def make_format_2_task(task: Task, condition: Condition) -> Task | None:
    """Return `task` as those releases ran it, or None if `condition` was trained on another."""
    if task.original_env is None:
        return None
    env, params = task.original_env
    leaves = jax.tree.leaves((vars(env), extend_time_limit(params, condition.horizon)))
    values = [np.asarray(leaf).tolist() for leaf in leaves if isinstance(leaf, _HASHED_TYPES)]
    digest = hashlib.sha256(repr(values).encode()).hexdigest()[:16]
    options_after_horizon = task.identity.rpartition(":")[2].partition(",")[2]
    identity = f"{type(env).__name__}-{digest}:horizon={condition.horizon},{options_after_horizon}"
    if not condition.identity.endswith(identity):
        return None
    adapted = adapt_legacy_environment(_UnwrappedEnv(env), params, condition.horizon)
    return dataclasses.replace(task, env=adapted, horizon=condition.horizon)


def describe_wrapper_change(task: Task, unwrapped_task: Task) -> str | None:
    """Return a message if `task` behaves differently from `unwrapped_task`, and otherwise None."""
    assert task.original_env is not None
    env, _ = task.original_env
    wrapped = fingerprint_task(task)[ENVIRONMENT]
    unwrapped = fingerprint_task(unwrapped_task)[ENVIRONMENT]
    # A wrapper with no effect forwards its PRNG key, but an overridden `step` may split it.
    if unwrap_env(env) is env:
        is_same = wrapped.has_same_behavior(unwrapped)
    else:
        is_same = np.allclose(wrapped.statistics, unwrapped.statistics, atol=0)
    return None if is_same else "an earlier release trained it without its wrappers or its own step"
