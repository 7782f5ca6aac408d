"""The option `episode_count`, which repeats a task with the same hidden task."""

import dataclasses
import functools

from pcmeta.bayes.repeated.bandit import RepeatedBanditBayes
from pcmeta.bayes.repeated.finite import RepeatedFiniteBayes, can_plan_repeated_pomdp
from pcmeta.config.specs import BUILT_IN_FAMILIES, MAX_EPISODE_COUNT
from pcmeta.config.validation import validate_number
from pcmeta.envs.bandit import Bandit
from pcmeta.envs.repeated import RepeatedEnvironment
from pcmeta.errors import check_input
from pcmeta.tasks.task import ReferencePlanner, Task

MAX_TOTAL_STEPS = 10_000


def repeat_task(task: Task, episode_count: int) -> Task:
    """Return a task of `episode_count` episodes of `task`, or `task` itself if that is 1.

    Its horizon is the sum of the episodes' horizons, and the discount continues across them. It
    has a Bayes reference if `task` is a built-in bandit or a small finite POMDP.

    Raises:
        PcmetaError: If `episode_count` is out of range, or `task` cannot be repeated.
    """
    episode_count = validate_number("episode_count", episode_count, int, 1, MAX_EPISODE_COUNT)
    if episode_count == 1:
        return task
    _check_repeatable(task, episode_count)
    env = RepeatedEnvironment(task.env, task.horizon, episode_count)
    return dataclasses.replace(
        task,
        identity=f"{task.identity},{episode_count=}",
        env=env,
        horizon=episode_count * task.horizon,
        planner=_select_planner(task, env),
    )


def _check_repeatable(task: Task, episode_count: int) -> None:
    check_input(
        task.env.episode_count == 1,
        f"{task.name}: episode_count must be 1, not {episode_count}, because the task already has "
        f"{task.env.episode_count} episodes",
    )
    check_input(
        not task.bootstrap,
        f"{task.name}: bootstrap must be false with episode_count={episode_count}, because an "
        "episode is followed by the next one, and is not truncated",
    )
    check_input(
        episode_count * task.horizon <= MAX_TOTAL_STEPS,
        f"{task.name}: episode_count * horizon must be at most {MAX_TOTAL_STEPS}, "
        f"not {episode_count} * {task.horizon}",
    )


def _select_planner(task: Task, env: RepeatedEnvironment) -> ReferencePlanner | None:
    """Return the planner of `env`, which repeats `task`, or None if it has none."""
    if can_plan_repeated_pomdp(env):
        return functools.partial(RepeatedFiniteBayes.plan, env=env)
    plan_bandit, family = task.planner, BUILT_IN_FAMILIES.get(task.family)
    if not (isinstance(task.env, Bandit) and plan_bandit and family):
        return None
    _, max_horizon = family.options["horizon"].allowed
    if env.episode_count * env.episode_length > max_horizon:
        return None
    return lambda horizon, gamma: RepeatedBanditBayes(plan_bandit(horizon, gamma), task.horizon)
