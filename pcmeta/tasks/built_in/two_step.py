"""The built-in task `two_step`."""

import functools

from pcmeta.bayes.switching import SwitchingBayes
from pcmeta.envs.switching import TwoStep
from pcmeta.tasks.task import TaskComponents


def build_components(p: float, switch: float, common: float) -> TaskComponents:
    """Build the two-step task. `p`, `switch` and `common` are those of `SwitchingBandit`."""
    env = TwoStep(p, switch, common)
    return TaskComponents(env, functools.partial(SwitchingBayes.plan, env=env))
