"""Out-of-distribution evaluation of a run's agents, with two Bayes agents as baselines."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pcmeta.agents.bayes import MisspecifiedBayesAgent
from pcmeta.agents.learned import LearnedAgent
from pcmeta.backend.executors import detect_executor
from pcmeta.config.run_config import Condition
from pcmeta.config.validation import validate_number
from pcmeta.envs.action_masks import MaskedActions
from pcmeta.envs.actions import DiscreteActions
from pcmeta.errors import PcmetaError, check_input
from pcmeta.evaluation.returns import MAX_EVAL_STEPS, evaluate, evaluate_agents
from pcmeta.protocols import Agent
from pcmeta.storage.runs import Run, open_run
from pcmeta.storage.task_matching import find_compatible_tasks
from pcmeta.tasks import Task, check_tasks_distinct, make_task

BAYES_AGENT_NAME = "bayes"  # optimal for the evaluation task
MISSPECIFIED_BAYES_AGENT_NAME = "old bayes"  # optimal for the training task

# Concurrent jobs keep the cores busy with episodes while one job's program compiles.
_CONCURRENT_JOB_COUNT = 3

MetricColumns = dict[str, Any]


class _EvaluationJob(NamedTuple):
    """The evaluation of one agent, with all its seeds, on one task."""

    key_columns: dict[str, str]
    compute_metrics: Callable[[], MetricColumns]

    def compute_table(self) -> pd.DataFrame:
        return pd.DataFrame(self.key_columns | self.compute_metrics())


def evaluate_run(
    run: Run | str | Path,
    task: str | Task | Sequence[str | Task],
    *,
    trained_on: str | None = None,
    eval_steps: int | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> pd.DataFrame:
    """Evaluate a run's latest checkpoints on one or more tasks, without training.

    Args:
        run: A run, or the path of its directory. Its files are not modified.
        task: A spec or a `Task`, or a sequence of them. Each must have the action and observation
            spaces of one of the run's tasks.
        trained_on: The run's task whose agents are evaluated. By default, every task with the
            family and the spaces of `task`, or if there is none, every task with its spaces.
        eval_steps: The environment steps for each seed. By default the run's.
        on_progress: Called with the completed fraction of the evaluations, from 0 to 1.

    Returns:
        One row for each `trained_on`, `task`, `agent` and `seed`, with the metrics of summary.csv.
        The agents "bayes" and "old bayes" are optimal for `task` and for `trained_on`. Each has one
        row with no seed, if its task has a Bayes reference.

    Raises:
        PcmetaError: If no trained task has the spaces of `task`, or a seed has no checkpoint.
    """
    task_specs = [task] if isinstance(task, str | Task) else list(task)
    run = open_run(run, typed_tasks=[trained_on, *task_specs])
    eval_steps = run.config.eval_steps if eval_steps is None else eval_steps
    eval_steps = validate_number("eval_steps", eval_steps, int, 1, MAX_EVAL_STEPS)
    task_pairs = [
        (training_task, eval_task)
        for eval_task in _make_tasks(task_specs)
        for training_task in _find_training_tasks(run, eval_task, trained_on)
    ]
    for training_task, _ in task_pairs:
        _check_checkpoints_exist(run, training_task)

    jobs = [
        job
        for training_task, eval_task in task_pairs
        for job in _make_jobs(run, training_task, eval_task, eval_steps)
    ]
    tables = []
    with ThreadPoolExecutor(_CONCURRENT_JOB_COUNT) as pool:
        for table in pool.map(_EvaluationJob.compute_table, jobs):
            tables.append(table)
            if on_progress:
                on_progress(len(tables) / len(jobs))
    table = pd.concat(tables, ignore_index=True).astype({"seed": "Int64", "updates": "Int64"})
    return table.assign(status=np.where(table["return"].isna(), "diverged", "ok"))


def _make_tasks(specs: Sequence[str | Task]) -> list[Task]:
    tasks = [make_task(spec) for spec in specs]
    check_input(tasks, "task is empty; expected at least one task")
    for first, second in itertools.combinations(tasks, 2):
        # Rows are keyed by name, so two different specs of the same task are allowed.
        if first.name == second.name:
            check_tasks_distinct([first, second])
    return tasks


def _find_training_tasks(run: Run, task: Task, trained_on: str | None) -> list[str]:
    """Return the names of the run's tasks whose agents are evaluated on `task`."""
    names = run.config.tasks
    if trained_on is not None:
        check_input(
            trained_on in names,
            f"{run.path} was not trained on {trained_on}, only on {' and '.join(names)}",
        )
        names = [trained_on]
    if compatible_names := find_compatible_tasks(run, task, names):
        return compatible_names
    same_family = [name for name in names if _list_conditions(run, name)[0].family == task.family]
    trained_spaces = ", and ".join(
        _describe_spaces(run.task(name)) for name in same_family or names
    )
    raise PcmetaError(
        f"task must have the spaces that the agents were trained with: {_describe_spaces(task)}, "
        f"but {trained_spaces}"
    )


def _list_conditions(run: Run, task_name: str) -> list[Condition]:
    return [condition for condition in run.config.conditions if condition.task == task_name]


def _check_checkpoints_exist(run: Run, task_name: str) -> None:
    for condition in _list_conditions(run, task_name):
        check_input(
            run.get_saved_updates(condition) is not None,
            f"{run.path} has no checkpoint of {condition.agent} on {task_name}; resume the sweep",
        )


def _describe_spaces(task: Task) -> str:
    actions, observation_size = task.spaces
    if isinstance(actions, DiscreteActions):
        kind = "masked actions" if isinstance(actions, MaskedActions) else "actions"
        action_text = f"{actions.count} {kind}"
    else:
        action_text = f"actions from {list(actions.low)} to {list(actions.high)}"
    if observation_size:
        return f"{task.name} has {action_text} and observations of size {observation_size}"
    return f"{task.name} has {action_text} and no observations"


def _make_jobs(
    run: Run, training_task: str, eval_task: Task, step_count: int
) -> Iterator[_EvaluationJob]:
    """Yield a job for each agent. Weights and references load here, once, before jobs run."""
    reference_returns = eval_task.reference_returns

    def evaluate_learned(agents: LearnedAgent, updates: np.ndarray) -> MetricColumns:
        metrics = evaluate_agents(eval_task, agents, run.seeds, step_count, detect_executor())
        columns = metrics.to_columns(reference_returns, eval_task.horizon, eval_task.gamma)
        return {"seed": run.seeds, "updates": updates} | columns

    def evaluate_baseline(agent: Agent) -> MetricColumns:
        columns = evaluate(eval_task, agent, step_count, run.config.first_seed)
        return {"seed": [np.nan], "updates": np.nan} | columns

    keys = {"trained_on": training_task, "task": eval_task.name}
    for condition in _list_conditions(run, training_task):
        agents = run.agent(training_task, condition.agent)
        updates = run.get_updates_per_seed(training_task, condition.agent)
        compute_metrics = functools.partial(evaluate_learned, agents, updates)
        yield _EvaluationJob(keys | {"agent": condition.agent}, compute_metrics)
    for name, agent in _make_baselines(run.task(training_task), eval_task).items():
        yield _EvaluationJob(keys | {"agent": name}, functools.partial(evaluate_baseline, agent))


def _make_baselines(training_task: Task, eval_task: Task) -> dict[str, Agent]:
    baselines: dict[str, Agent] = {}
    if eval_task.has_reference:
        baselines[BAYES_AGENT_NAME] = eval_task.bayes_agent()
    if training_task.has_reference:
        baselines[MISSPECIFIED_BAYES_AGENT_NAME] = MisspecifiedBayesAgent(
            training_task.bayes, training_task.horizon
        )
    return baselines
