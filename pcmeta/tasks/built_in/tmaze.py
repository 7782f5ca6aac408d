"""The built-in task `tmaze`."""

import functools

from pcmeta.bayes.tmaze import TMazeBayes
from pcmeta.envs.tmaze import TMaze
from pcmeta.tasks.task import SpaceLabels, TaskComponents

_LABELS = SpaceLabels(
    ("up", "down", "right", "left"), ("cue-up", "cue-down", "corridor", "junction")
)


def build_components(length: int) -> TaskComponents:
    """Build a T-maze whose corridor has `length` cells."""
    maze = TMaze(length)
    return TaskComponents(maze, functools.partial(TMazeBayes.plan, maze=maze), _LABELS)
