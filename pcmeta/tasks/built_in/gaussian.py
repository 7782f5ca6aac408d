"""The built-in task `gaussian`."""

import functools

from pcmeta.bayes.gaussian import GaussianBayes
from pcmeta.envs.gaussian import GaussianBandit
from pcmeta.tasks.task import TaskComponents


def build_components(prior: float, noise: float, mean: float) -> TaskComponents:
    """Build a bandit whose means are Normal(`mean`, `prior`²), with reward noise of std `noise`."""
    bandit = GaussianBandit(prior, noise, mean)
    return TaskComponents(bandit, functools.partial(GaussianBayes.plan, bandit=bandit))
