"""The built-in task `oracle`."""

from pcmeta.bayes.oracle import OracleBayes
from pcmeta.envs.oracle import OracleBandit
from pcmeta.tasks.task import TaskComponents


def build_components() -> TaskComponents:
    """Build the oracle bandit, which has no options."""
    return TaskComponents(OracleBandit(), OracleBayes.plan)
