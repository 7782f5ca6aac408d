"""Resolve the task of recorded trials, and load the agents of a run that were trained for it."""

import warnings
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from pcmeta.agents.learned import LearnedAgent, detect_divergence
from pcmeta.choices.extrapolation import ExtrapolationResult, ValidityLimit, measure_extrapolation
from pcmeta.choices.trials.belief_filter import filter_beliefs, make_filter_task
from pcmeta.choices.trials.mismatch import describe_mismatch
from pcmeta.choices.trials.recording import Recording
from pcmeta.config.specs import TaskSpec
from pcmeta.errors import check_input
from pcmeta.storage.runs import Run, open_run
from pcmeta.storage.task_matching import find_compatible_tasks
from pcmeta.tasks import Task, make_task
from pcmeta.tasks.task import OBJECT_FAMILY
from pcmeta.utils.pytrees import index_tree


class StackedSeeds(NamedTuple):
    """The `seeds` of one agent that did not diverge, and their `agents`, stacked along axis 0."""

    seeds: Int[np.ndarray, " seeds"]
    agents: LearnedAgent


class TaskAndAgents(NamedTuple):
    """The task of recorded trials, and the trained agents to compare with the subjects.

    Attributes:
        task: The task of the trials.
        min_horizon: The horizon that the task's spec gives explicitly, or 1.
        agents: The trained agents, by their names in the run. Empty if there is no run.
        training_task: The task that `agents` were trained on, whose options may differ.
    """

    task: Task
    min_horizon: int
    agents: dict[str, StackedSeeds]
    training_task: Task

    @classmethod
    def from_arguments(cls, task: Any, run: Any) -> Self:
        """Resolve the arguments `task` and `run` of `fit`. Either may be None, but not both."""
        if run is None:
            check_input(task is not None, "neither task nor run is given; pass --task or --run")
            trials_task = make_task(task)
            return cls(trials_task, _get_explicit_horizon(task, trials_task), {}, trials_task)
        run = open_run(run, typed_tasks=[task])
        if task is None or task in run.config.tasks:
            task_name = resolve_task_name(run, task)
            trials_task = run.task(task_name)
        else:
            trials_task = make_task(task)
            task_name = run.find_task_name(trials_task) or _find_training_task(run, trials_task)
        warn_if_unfinished(run, task_name)
        loaded = {name: _load_stable_seeds(run, task_name, name) for name in run.config.agents}
        agents = {name: stacked for name, stacked in loaded.items() if len(stacked.seeds)}
        min_horizon = _get_explicit_horizon(task, trials_task)
        return cls(trials_task, min_horizon, agents, run.task(task_name))

    def validate_agents(
        self, names: Collection[str], recording: Recording, allow_mismatch: bool
    ) -> dict[str, list[ExtrapolationResult]]:
        """Find the number of steps for which each seed of an agent is valid on recorded trials.

        Args:
            names: The agents to test.
            recording: The trials, whose longest episode is the length of the test.
            allow_mismatch: Whether to accept trials that contradict the training task. Otherwise
                no step is valid on them.

        Returns:
            For each agent, a result per seed.
        """
        agents = {name: stacked for name, stacked in self.agents.items() if name in names}
        task, session_length = self.training_task, recording.max_episode_length
        if agents and not allow_mismatch and self._contradicts_training_task(recording):
            limit = ValidityLimit(0, f"the trials contradict its training task, {task.name}")
            invalid = ExtrapolationResult(policy=limit, state=limit)
            return {name: [invalid] * len(stacked.seeds) for name, stacked in agents.items()}
        return {
            name: measure_extrapolation(task, stacked.agents, stacked.seeds, session_length)
            for name, stacked in agents.items()
        }

    def _contradicts_training_task(self, recording: Recording) -> bool:
        task, trials = self.training_task, recording.trials
        if task.env == self.task.env:  # `Recording.from_source` has tested this environment
            return False
        beliefs = filter_beliefs(make_filter_task(task, recording.max_episode_length), trials)
        return describe_mismatch(task, trials, beliefs, observation_codes=None) is not None


def resolve_task_name(run: Run, task: Any) -> str:
    """Return the task name `task`, or the only task of `run` if it is None."""
    names = run.config.tasks
    if task is None:
        check_input(
            len(names) == 1, f"{run.path} has the tasks {', '.join(names)}; choose one with --task"
        )
        return names[0]
    check_input(
        isinstance(task, str),
        f"task must be one name among {', '.join(names)}, not {type(task).__name__}",
    )
    return task


def warn_if_unfinished(run: Run, task_name: str) -> None:
    """Warn if `run` has not finished training an agent on the task `task_name`."""
    if any(condition.task == task_name for condition in run.unfinished_conditions):
        warnings.warn(f"{run.path} is unfinished, so its agents are partly trained", stacklevel=4)


def _get_explicit_horizon(spec: Any, task: Task) -> int:
    """Return the `horizon` option that `spec`, the source of `task`, gives explicitly, or 1."""
    is_spec = isinstance(spec, str) and "horizon" in spec and task.family != OBJECT_FAMILY
    return TaskSpec.from_string(spec).given_options.get("horizon", 1) if is_spec else 1


def _find_training_task(run: Run, task: Task) -> str:
    """Return the name of the one task of `run` with the family and the spaces of `task`."""
    names = find_compatible_tasks(run, task, same_family_only=True)
    check_input(
        len(names) == 1,
        f"{run.path} has {'several tasks' if names else 'no task'} compatible with {task.name}; "
        f"choose from {', '.join(names or run.config.tasks)} with --task",
    )
    return names[0]


def _load_stable_seeds(run: Run, task_name: str, agent_name: str) -> StackedSeeds:
    """Load the seeds of an agent that did not diverge, and warn about the others."""
    agents = run.agent(task_name, agent_name)
    is_diverged = detect_divergence(agents)
    if is_diverged.any():
        seeds = ", ".join(map(str, run.seeds[is_diverged]))
        message = f"these seeds of {agent_name} diverged, and are excluded: {seeds}"
        warnings.warn(message, stacklevel=2)
    return StackedSeeds(run.seeds[~is_diverged], index_tree(agents, ~is_diverged))
