"""The built-in task `gridworld`."""

import functools

from pcmeta.bayes.gridworld import GridBayes, can_plan_grid
from pcmeta.config.specs import MAX_HORIZON
from pcmeta.envs.gridworld import GoalGrid, Gridworld
from pcmeta.errors import check_input
from pcmeta.tasks.task import SpaceLabels, TaskComponents

_LABELS = SpaceLabels(("stay", "north", "south", "east", "west"))


def build_components(size: int, episode_length: int, episode_count: int) -> TaskComponents:
    """Build VariBAD's gridworld. The arguments are those of `GoalGrid`."""
    return build_grid_components(Gridworld(size, episode_length, episode_count))


def build_grid_components(env: GoalGrid) -> TaskComponents:
    """Return `env` with its planner and labels, or raise `PcmetaError` if it has too many steps."""
    step_count = env.episode_count * env.episode_length
    check_input(
        step_count <= MAX_HORIZON,
        f"episode_count * episode_length must be at most {MAX_HORIZON}, not {step_count}",
    )
    planner = functools.partial(GridBayes.plan, env=env) if can_plan_grid(env) else None
    return TaskComponents(env, planner, _LABELS)
