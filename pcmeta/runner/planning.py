"""Plans a run or a grid from a request and the current content of its directory, with no write."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pcmeta.config.agents import AgentConfig, AgentSpec
from pcmeta.config.run_config import Condition, RunConfig
from pcmeta.config.setting_values import serialize_setting_value
from pcmeta.errors import PcmetaError, check_input
from pcmeta.runner.condition_planning import ConditionPlanner
from pcmeta.runner.config_differences import check_no_differences, describe_run_differences
from pcmeta.runner.request import DEFAULT_KEEP, SweepRequest
from pcmeta.runner.warm_start import WarmStartRun
from pcmeta.storage import directories
from pcmeta.storage.fingerprints.agents import compute_code_digest, fingerprint_agent
from pcmeta.storage.fingerprints.change_detection import describe_code_change
from pcmeta.storage.fingerprints.fingerprint import Fingerprint
from pcmeta.storage.grids import Grid
from pcmeta.storage.growth import PendingGrowth
from pcmeta.storage.manifests import GRID_MANIFEST, RUN_MANIFEST, RunManifest, read_grid_points
from pcmeta.storage.runs import Run
from pcmeta.tasks import Task


class PlannedRun(Run):
    """A run as it will be once a request is fulfilled. Its config holds the user's objects.

    Args:
        path: The run's directory.
        config: The planned config.
        tasks: The tasks, by their names in `config`.
        retained_block_counts: For each condition, the number of leading seed blocks whose saved
            checkpoints are valid.
        saved_run: The run that the directory already holds, if any.
        pending_growth: The unfinished growth of that run, if any.
        manifest_bytes: The result of `read_manifest_bytes` that the plan is based on.

    Attributes:
        agent_fingerprints: The fingerprints of each condition's user code, by (task, agent).
        deleted_block_count: The number of the pending growth's blocks that the sweep has deleted.
    """

    def __init__(
        self,
        path: Path,
        config: RunConfig,
        tasks: Mapping[str, Task],
        *,
        retained_block_counts: Sequence[int],
        saved_run: Run | None,
        pending_growth: PendingGrowth | None,
        manifest_bytes: bytes | None,
    ) -> None:
        versions = saved_run.versions if saved_run else directories.get_library_versions()
        self._planned_manifest = RunManifest(config, versions)
        super().__init__(path)
        self._tasks |= tasks
        self.saved_run = saved_run
        self.pending_growth = pending_growth
        self.manifest_bytes = manifest_bytes
        self.deleted_block_count = 0
        self._retained_block_counts = retained_block_counts
        self.agent_fingerprints: dict[tuple[str, str], dict[str, Fingerprint]] = {
            (condition.task, condition.agent): fingerprint_agent(
                tasks[condition.task], condition.agent_config
            )
            for condition in config.conditions
        }

    @functools.cached_property
    def retained_directories(self) -> set[Path]:
        """The checkpoint directories of the retained blocks.

        This allocates an array of all seeds, so it is not computed before the memory check.
        """
        conditions, counts = self.config.conditions, self._retained_block_counts
        return {
            block.checkpoints.path
            for condition, count in zip(conditions, counts, strict=True)
            for block in self.get_seed_blocks(condition)[:count]
        }

    @property
    def has_additions(self) -> bool:
        """Whether the plan has conditions or seeds that the directory lacks."""
        if self.saved_run is None:
            return True
        saved, planned = self.saved_run.config, self.config
        return (saved.seeds, len(saved.conditions)) != (planned.seeds, len(planned.conditions))

    def get_agent_config(self, condition: Condition) -> AgentConfig:
        """Return the agent of `condition`, with the digest of its user code."""
        digest = compute_code_digest(self.agent_fingerprints[condition.task, condition.agent])
        return dataclasses.replace(condition.agent_config, code_digest=digest)

    def _read_manifest(self) -> RunManifest:
        return self._planned_manifest


class PlannedGrid(Grid):
    """A grid as it will be once a request is fulfilled. The caller fills in its `runs`.

    Args:
        path: The grid's directory.
        points: The requested settings of each combination, by its label.

    Attributes:
        has_additions: Whether the directory holds a grid that lacks some of the points.

    Raises:
        PcmetaError: If the directory holds a grid with a label that `points` lacks, or other files.
    """

    def __init__(self, path: Path, points: Mapping[str, Mapping[str, Any]]) -> None:
        self.path = path
        self.runs = {}
        self.manifest_bytes = directories.read_manifest_bytes(path / GRID_MANIFEST)
        self.has_additions = False
        self.points = {
            label: {name: serialize_setting_value(value) for name, value in point.items()}
            for label, point in points.items()
        }
        if self.manifest_bytes is None:
            return
        saved_points = read_grid_points(path / GRID_MANIFEST)
        if omitted_labels := saved_points.keys() - points.keys():
            raise PcmetaError(
                f"{path} holds a different grid, which has {min(omitted_labels)}; "
                "list its old values as well as the new ones"
            )
        self.has_additions = len(points) > len(saved_points)
        self.points = self.points | saved_points if self.has_additions else saved_points


SweepPlan = PlannedRun | PlannedGrid


def plan_run(
    path: Path,
    request: SweepRequest,
    tasks: Sequence[Task],
    agents: Sequence[AgentSpec],
    overrides: Mapping[str, Any],
    warm_start: WarmStartRun | None,
) -> PlannedRun:
    """Plan a new run, or the resumption or growth of a saved one.

    Args:
        path: The run's directory.
        request: The sweep's options.
        tasks: The request's tasks, loaded.
        agents: The request's agents, imported.
        overrides: The settings that are given for all agents, including those of a grid point.
        warm_start: The run of `--init-from`, if any.

    Raises:
        PcmetaError: If the request would change anything that the directory already holds.
    """
    manifest_bytes = directories.read_manifest_bytes(path / RUN_MANIFEST)
    saved_run = None if manifest_bytes is None else Run(path)
    pending_growth = PendingGrowth.from_directory(path)
    tasks_by_name = {_resolve_task_name(task, saved_run, pending_growth): task for task in tasks}
    check_input(len(tasks_by_name) == len(tasks), f"a task of {path} is listed twice")

    planner = ConditionPlanner(request, overrides, warm_start, saved_run, pending_growth)
    plans = [
        planner.plan_condition(name, task, request.specialize_agent(agent, task.name))
        for name, task in tasks_by_name.items()
        for agent in agents
    ]
    config = RunConfig(
        preset=request.preset,
        seeds=request.seeds,
        first_seed=request.first_seed,
        eval_steps=request.eval_steps,
        curve_points=request.curve_points,
        keep=request.keep or (saved_run.config.keep if saved_run else DEFAULT_KEEP),
        started_from=str(request.init_from.resolve()) if request.init_from else None,
        overridden=saved_run.config.overridden if saved_run else tuple(sorted(overrides)),
        conditions=tuple(plan.condition for plan in plans),
    )
    if saved_run:
        check_no_differences(path, describe_run_differences(saved_run.config, config))

    run = PlannedRun(
        path,
        config,
        tasks_by_name,
        retained_block_counts=[plan.retained_block_count for plan in plans],
        saved_run=saved_run,
        pending_growth=pending_growth,
        manifest_bytes=manifest_bytes,
    )
    run.trust = request.trust
    _check_code_unchanged(run)
    return run


def check_initial_weights(runs: Sequence[PlannedRun], warm_start: WarmStartRun) -> None:
    """Load from `warm_start` the weights that `runs` need, so that a failure precedes any write."""
    for run in runs:
        for condition in run.config.conditions:
            for seeds, checkpoints in run.get_seed_blocks(condition):
                is_resumed = (
                    checkpoints.path in run.retained_directories
                    and checkpoints.get_latest_updates() is not None
                )
                if condition.origin and not is_resumed:
                    warm_start.load_weights(condition.origin, seeds)


def _resolve_task_name(
    task: Task, saved_run: Run | None, pending_growth: PendingGrowth | None
) -> str:
    """Return the name of `task` in the run. A task keeps the spelling that it was first given."""
    if saved_run:
        if name := saved_run.find_task_name(task):
            return name
        if task.name in saved_run.config.tasks:
            change = saved_run.describe_task_change(task, task.name)
            raise PcmetaError(
                f"{saved_run.path} holds a run on another {task.name}: {change}. "
                "Restore that, or choose another directory"
            )
    pending_name = pending_growth.find_task_name(task) if pending_growth else None
    return pending_name or task.name


def _check_code_unchanged(run: PlannedRun) -> None:
    """Raise `PcmetaError` if the user code of a saved condition has changed."""
    for saved in run.saved_run.config.conditions if run.saved_run else ():
        fingerprints = run.agent_fingerprints[saved.task, saved.agent]
        change = describe_code_change(fingerprints, run.get_agent_fingerprint_path(saved))
        check_input(
            not change,
            f"{run.path} holds a run of another {saved.agent}: {change}. "
            "Restore that, or choose another directory",
        )
