"""The built-in task `bernoulli`."""

from pcmeta.bayes import bernoulli
from pcmeta.bayes.gittins import GittinsReference
from pcmeta.envs.bernoulli import BernoulliBandit
from pcmeta.protocols import BayesReference
from pcmeta.tasks.task import TaskComponents


def build_components(arms: int, alpha: float, beta: float) -> TaskComponents:
    """Build a bandit with `arms` arms, whose means have a Beta(`alpha`, `beta`) prior."""
    bandit = BernoulliBandit(arms, alpha, beta)

    def plan_reference(horizon: int, gamma: float) -> BayesReference:
        if bernoulli.can_plan_exactly(arms, horizon):
            return bernoulli.BernoulliBayes.plan(horizon, gamma, bandit)
        return GittinsReference.plan(horizon, gamma, bandit)

    return TaskComponents(bandit, plan_reference)
