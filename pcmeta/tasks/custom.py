"""Construction of a task from a user's gymnax environment."""

import functools
from typing import Any

import jax

from pcmeta.config.specs import GYMNASIUM_REFUSAL
from pcmeta.config.validation import validate_number
from pcmeta.envs.nonfinite import check_finite, detect_nonfinite
from pcmeta.errors import check_input
from pcmeta.tasks.parameters import get_default_params
from pcmeta.tasks.reference_checks import check_reference
from pcmeta.tasks.repeated import repeat_task
from pcmeta.tasks.signatures import trace_environment_signature
from pcmeta.tasks.task import OBJECT_FAMILY, OriginalEnv, ReferencePlanner, Task
from pcmeta.tasks.time_limits import adapt_environment, resolve_timing


@jax.enable_x64(False)  # as in training, regardless of the caller's setting
def custom_task(
    env: Any,
    params: Any = None,
    *,
    horizon: int | None = None,
    max_steps_in_episode: int | None = None,
    gamma: float = 0.95,
    reference: ReferencePlanner | None = None,
    bootstrap: bool = False,
    episode_count: int = 1,
    name: str | None = None,
) -> Task:
    """Validate a gymnax environment, and construct a task from it.

    Args:
        env: The environment, with any wrappers. It is traced now, so later changes to it do not
            affect the task.
        params: Its parameters; by default `env.default_params`.
        horizon: The maximum number of steps in an episode. By default it is the environment's time
            limit, or the step at which its code ends every episode.
        max_steps_in_episode: Sets that field of `params`. The horizon never extends this limit.
        gamma: The discount γ.
        reference: Builds a Bayes reference from the horizon and the discount. Its `value`, `random`
            and `gaps` are checked by simulation.
        bootstrap: Whether the horizon truncates episodes, so that the critic bootstraps there.
            Otherwise it terminates them.
        episode_count: The number of episodes that start from the same reset and share the agent's
            memory. With several, the task has no Bayes reference.
        name: The task's name in tables; by default the name of the environment's class.

    Returns:
        A task for `sweep`, `evaluate` and `solve`.

    Raises:
        PcmetaError: If the environment or the reference fails a check, or an argument is invalid.
    """
    name = name or type(env).__name__
    check_input(not _is_gymnasium_env(env), f"{name}: {GYMNASIUM_REFUSAL}")
    gamma = validate_number("gamma", gamma, float, 0, 1)
    params = get_default_params(env) if params is None else params
    timing = resolve_timing(name, env, params, horizon, max_steps_in_episode)
    adapter = adapt_environment(env, timing, bootstrap)
    action_size = adapter.actions.example_action.size
    check_input(
        action_size == 1 or reference is None,
        f"a Bayes reference needs discrete or one-dimensional actions, but the actions of {name} "
        f"have {action_size} dimensions",
    )
    options = f"horizon={timing.horizon},{gamma=},{bootstrap=},reference={reference is not None}"
    task = Task(
        name=name,
        family=OBJECT_FAMILY,
        identity=f"{type(env).__name__}-{trace_environment_signature(adapter).digest}:{options}",
        env=adapter,
        horizon=timing.horizon,
        gamma=gamma,
        # Cached, so that copies of the task reuse the plan that is checked here.
        planner=None if reference is None else functools.cache(reference),
        bootstrap=bootstrap,
        original_env=OriginalEnv(env, params),
        requested_horizon=horizon,
    )
    check_finite(name, adapter, detect_nonfinite(adapter, task.random_episodes))
    if task.has_reference:
        check_reference(task)
    return repeat_task(task, episode_count)


def _is_gymnasium_env(env: Any) -> bool:
    """Return whether `env` derives from a class of Gymnasium or Gym, without importing either."""
    packages = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    return not packages.isdisjoint({"gymnasium", "gym"})
