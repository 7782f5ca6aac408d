"""The built-in task `dark_room`."""

from pcmeta.envs.gridworld import DarkRoom
from pcmeta.tasks.built_in.gridworld import build_grid_components
from pcmeta.tasks.task import TaskComponents


def build_components(size: int, episode_length: int, episode_count: int) -> TaskComponents:
    """Build Dark Room. The arguments are those of `GoalGrid`."""
    return build_grid_components(DarkRoom(size, episode_length, episode_count))
