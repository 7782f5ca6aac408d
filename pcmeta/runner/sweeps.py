"""The sweep, which turns options into a finished run or a grid of runs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import pandas as pd

from pcmeta.backend import hosts
from pcmeta.backend.executors import Executor, detect_executor
from pcmeta.config.agents import AgentSpec
from pcmeta.config.grid import GridAxes
from pcmeta.config.presets import resolve_settings
from pcmeta.config.setting_values import PYTHON_PREFIX, serialize_setting_value
from pcmeta.config.settings import Settings
from pcmeta.config.specs import PYTHON_FAMILY, TaskSpec
from pcmeta.config.trust import CodeSpec, TrustPolicy, record_trusted_specs
from pcmeta.errors import check_input
from pcmeta.runner import rounds, writing
from pcmeta.runner.memory import check_memory_available, reserve_state_memory
from pcmeta.runner.planning import (
    PlannedGrid,
    PlannedRun,
    SweepPlan,
    check_initial_weights,
    plan_run,
)
from pcmeta.runner.request import SavedTask, SweepRequest
from pcmeta.runner.rounds import Progress
from pcmeta.runner.training_group import TrainingGroup, TrainingJob
from pcmeta.runner.warm_start import WarmStartRun
from pcmeta.runner.writing import list_runs
from pcmeta.storage.grids import Grid
from pcmeta.storage.locks import LockHeldError, ReadOnlyError
from pcmeta.storage.models import is_saved_as_arrays
from pcmeta.storage.runs import Run, open_run
from pcmeta.tasks import Task, check_tasks_distinct, make_task
from pcmeta.utils.blas import limit_blas_threads


@overload
def sweep(out: str | Path | None = ..., *, grid: None = None, **options: Any) -> Run: ...
@overload
def sweep(out: str | Path | None = ..., *, grid: GridAxes, **options: Any) -> Grid: ...
def sweep(
    out: str | Path | None = None,
    *,
    grid: GridAxes | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_chunk: Callable[[pd.DataFrame], None] | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> Run | Grid:
    """Train agents on tasks, many seeds at once. Training that `out` already holds is not repeated.

    Args:
        out: The output directory; by default runs/sweep. It may hold this sweep unfinished, or the
            same with fewer seeds, agents, tasks or grid points. The parts of an unfinished growth
            of a run that this sweep does not include are deleted.
        grid: Values of settings, each combination of which is trained (a hyperparameter search).
        on_progress: Called every few seconds with the `fraction` done, `steps_per_second` and
            `seconds_left`.
        on_chunk: Called every few seconds with the new rows of the curves, if there are any.
        executor: The CPU cores or GPUs to train on; by default all.
        **options: The command's options, with underscores: `tasks`, `agents`, `seeds`, `config`,
            `trust_code`, any setting, and so on. Tasks and agents may be objects as well as specs.

    Returns:
        The finished run, or with `grid` the finished grid.

    Raises:
        PcmetaError: If an option is invalid, the sweep does not fit in memory, or `out` is locked
            or holds something else.
    """
    request = SweepRequest.from_options(out=out, grid=grid, **options)
    return run_sweep(request, on_progress, on_chunk, executor)


def preset_settings(task: str | Task, agent: str | AgentSpec, preset: str = "fast") -> Settings:
    """Return the settings with which a sweep would train `agent` on `task`.

    Args:
        task: A task or its spec.
        agent: An agent or its spec.
        preset: `fast` or `paper`.

    Returns:
        Every setting, as the fields of a dataclass.
    """
    spec = SweepRequest.from_options(agents=[agent], preset=preset).agents[0].resolve_import()
    return resolve_settings(preset, make_task(task), spec.kind, spec.options)


def run_sweep(
    request: SweepRequest,
    on_progress: Callable[[Progress], None] | None = None,
    on_chunk: Callable[[pd.DataFrame], None] | None = None,
    executor: Executor | None = None,
) -> Run | Grid:
    """Run the validated `request`. The other arguments and the result are those of `sweep`."""
    warm_start = open_warm_start(request)
    plan = plan_in_all_processes(request, warm_start)
    runs: list[PlannedRun] = list_runs(plan)
    if all(hosts.gather_results(lambda: _is_finished(plan))):
        hosts.run_on_primary(_repair_finished_sweep, plan)
        return plan

    # Everything that can reject the request comes before the first write.
    executor = executor or detect_executor()
    hosts.gather_results(lambda: check_memory_available(runs, executor))
    if warm_start:
        hosts.gather_results(lambda: check_initial_weights(runs, warm_start))
    for name in runs[0].config.tasks:
        _ = runs[0].task(name).reference_returns  # plans the Bayes reference

    def report_round(progress: Progress, groups: Sequence[TrainingGroup]) -> None:
        if on_chunk and (tables := _collect_new_rows(groups, isinstance(plan, Grid))):
            hosts.run_on_primary(on_chunk, pd.concat(tables, ignore_index=True))
        if on_progress:
            on_progress(progress)

    with contextlib.ExitStack() as locks, limit_blas_threads():
        hosts.run_on_primary(writing.lock_and_save_plan, locks, plan)
        if jobs := _list_unfinished_jobs(runs, warm_start):
            rounds.train_in_rounds(jobs, reserve_state_memory(runs, executor), report_round)
        hosts.run_on_primary(writing.finalize_sweep, plan)
    return plan


def open_warm_start(request: SweepRequest) -> WarmStartRun | None:
    """Return the run that `request.init_from` names, or None if it names none."""
    if not request.init_from:
        return None
    seeds = range(request.first_seed, request.first_seed + request.seeds)
    return WarmStartRun(request.init_from, seeds, request.trust)


def plan_in_all_processes(request: SweepRequest, warm_start: WarmStartRun | None) -> SweepPlan:
    """Plan in every process, and check that the plans agree. An error in one is raised in all."""
    plan: SweepPlan | None = None

    def plan_locally() -> list[dict[str, Any]]:
        nonlocal plan
        plan = _plan_sweep(request, warm_start)
        return [run.config.to_dict() | {"path": str(run.path)} for run in list_runs(plan)]

    first_configs, *other_configs = hosts.gather_results(plan_locally)
    check_input(
        all(configs == first_configs for configs in other_configs),
        "the processes have different options; give --processes 1 to run them independently",
    )
    assert plan is not None
    return plan


def _plan_sweep(request: SweepRequest, warm_start: WarmStartRun | None) -> SweepPlan:
    tasks = [_load_task(task, request.trust) for task in request.tasks]
    agents = [agent.resolve_import() for agent in request.agents]
    check_tasks_distinct(tasks)
    request.check_conditions_exist([task.name for task in tasks])
    # An agent that has been imported is trusted, and so is the cell that its code names.
    imported_agents = [agent for agent in agents if agent.name.startswith(PYTHON_PREFIX)]
    cells = [CodeSpec("cell", agent.options.get("cell")) for agent in imported_agents]
    request = dataclasses.replace(request, trust=request.trust.add_specs(cells))

    directory = request.output_directory
    plan: SweepPlan
    if request.grid_points is None:
        plan = plan_run(directory, request, tasks, agents, request.settings, warm_start)
    else:
        plan = PlannedGrid(directory, request.grid_points)
        for label in plan.points:
            overrides = {**request.settings, **request.grid_points[label]}
            plan.runs[label] = plan_run(
                directory / label, request, tasks, agents, overrides, warm_start
            )
    record_trusted_specs(_list_imported_specs(request, tasks, list_runs(plan)))
    return plan


def _load_task(task: TaskSpec | SavedTask | Task, trust: TrustPolicy) -> Task:
    if not isinstance(task, SavedTask):
        return make_task(task)
    directory = task.manifest.parent
    if (directory / "checkpoints").exists():  # otherwise the manifest was copied out of its run
        return open_run(directory, trust=trust).task(task.name)
    trust.check_spec(CodeSpec("task", task.name), task.manifest)
    return make_task(task.name)


def _list_imported_specs(
    request: SweepRequest, tasks: Sequence[Task], runs: Sequence[Run]
) -> Iterator[CodeSpec]:
    """Yield the specs of the code that a sweep has loaded, which its runs may import again."""
    for requested_task, task in zip(request.tasks, tasks, strict=True):
        # A task that was rebuilt from a run's arrays has that run's spec, which nothing checked.
        was_imported = task.family == PYTHON_FAMILY and not is_saved_as_arrays(task)
        if isinstance(requested_task, TaskSpec) or was_imported:
            yield CodeSpec("task", task.name)
    for agent in request.agents:
        yield CodeSpec("agent", agent.name)
    for run in runs:
        for condition in run.config.conditions:
            yield CodeSpec("cell", serialize_setting_value(condition.settings.cell))


def _is_finished(plan: SweepPlan) -> bool:
    has_work = any(run.has_additions or run.unfinished_conditions for run in list_runs(plan))
    return not (has_work or plan.has_additions)


def _list_unfinished_jobs(
    runs: Sequence[PlannedRun], warm_start: WarmStartRun | None
) -> list[TrainingJob]:
    return [
        TrainingJob(run, condition, block, warm_start)
        for run in runs
        for condition in run.config.conditions
        for block in run.get_seed_blocks(condition)
        if block.checkpoints.get_latest_updates() != condition.update_count
    ]


def _collect_new_rows(groups: Sequence[TrainingGroup], is_grid: bool) -> list[pd.DataFrame]:
    """Return each job's new rows of the curves. In a grid they have the label of their run."""
    return [
        rows.assign(setting=run.path.name) if is_grid else rows
        for group in groups
        for run, rows in group.collect_new_rows()
    ]


def _repair_finished_sweep(plan: SweepPlan) -> None:
    """Roll back an unfinished growth, and write missing results.

    Reporting needs only the checkpoints, so a read-only or locked directory is left unchanged.
    """
    has_pending_growth = any(run.pending_growth for run in list_runs(plan))
    if writing.has_results(plan.path) and not has_pending_growth:
        return
    with contextlib.suppress(ReadOnlyError, LockHeldError), contextlib.ExitStack() as locks:
        writing.lock_and_save_plan(locks, plan)
        if not writing.has_results(plan.path):
            writing.finalize_sweep(plan)
