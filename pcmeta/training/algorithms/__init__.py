"""Training algorithms. Each is a `Trainer` subclass with an entry in `pcmeta.config.registry`."""

import pkgutil

from pcmeta.config.agents import AgentConfig
from pcmeta.config.registry import ALGORITHMS
from pcmeta.tasks import Task
from pcmeta.training.trainer import Trainer


def make_trainer(
    task: Task, agent: AgentConfig, batched: bool = False, earlier_updates: int = 0
) -> Trainer:
    """Return a trainer of the class that the `algorithm` setting names.

    Args:
        task: The task to train on.
        agent: The agent's configuration.
        batched: Whether to vectorize over microbatches, as suits a GPU.
        earlier_updates: The updates that the initial weights received in earlier runs.
    """
    trainer_class = pkgutil.resolve_name(ALGORITHMS[agent.settings.algorithm])
    return trainer_class.create(task, agent, batched, earlier_updates)
