"""The built-in task `rocksample`."""

import functools

from pcmeta.bayes.rocksample import RockSampleBayes
from pcmeta.envs.rocksample import RockSample
from pcmeta.errors import check_input
from pcmeta.tasks.task import SpaceLabels, TaskComponents


def build_components(size: int, rocks: int) -> TaskComponents:
    """Build RockSample on a `size` × `size` grid with `rocks` rocks."""
    max_rocks = size**2 - 1  # the start cell has no rock
    check_input(
        rocks <= max_rocks,
        f"rocks must be at most {max_rocks} on a grid of size {size}, not {rocks}",
    )
    check_labels = (f"check-{rock}" for rock in range(rocks))
    labels = SpaceLabels(("north", "south", "east", "west", "sample", *check_labels))
    env = RockSample(size, rocks)
    return TaskComponents(env, functools.partial(RockSampleBayes.plan, env=env), labels)
