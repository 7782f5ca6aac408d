"""The built-in task `reversal`."""

import functools

from pcmeta.bayes.switching import SwitchingBayes
from pcmeta.envs.switching import SwitchingBandit
from pcmeta.tasks.task import TaskComponents


def build_components(p: float, switch: float) -> TaskComponents:
    """Build a bandit whose arms pay with probability `p` and 1 − `p`, and swap at rate `switch`."""
    env = SwitchingBandit(p, switch)
    return TaskComponents(env, functools.partial(SwitchingBayes.plan, env=env))
