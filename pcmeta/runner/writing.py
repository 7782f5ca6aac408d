"""What a sweep writes besides checkpoints: manifests and fingerprints first, and results last."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from pcmeta.errors import check_input
from pcmeta.plotting.curves import draw_curves
from pcmeta.plotting.diagnostics import draw_diagnostics, select_diagnostic_columns
from pcmeta.runner.planning import PlannedGrid, PlannedRun, SweepPlan
from pcmeta.storage import directories
from pcmeta.storage.fingerprints.change_detection import save_fingerprints, save_task_records
from pcmeta.storage.grids import Grid
from pcmeta.storage.growth import commit_growth, delete_blocks_except
from pcmeta.storage.manifests import GRID_MANIFEST, GROWTH_MANIFEST, RUN_MANIFEST
from pcmeta.storage.runs import Run
from pcmeta.utils.csv_files import write_csv
from pcmeta.utils.files import write_atomically

_RESULT_FILES = ("curves.csv", "curves.png", "summary.csv")


def list_runs(run_or_grid: Run | Grid) -> list[Any]:
    """Return the runs of a grid, or a list of the one run. Those of a plan are `PlannedRun`s."""
    return list(run_or_grid.runs.values()) if isinstance(run_or_grid, Grid) else [run_or_grid]


def lock_and_save_plan(locks: contextlib.ExitStack, plan: SweepPlan) -> None:
    """Lock the directories of `plan` until `locks` closes, and save what is new in the plan."""
    if isinstance(plan, PlannedGrid):
        manifest_path = plan.path / GRID_MANIFEST
        locks.enter_context(directories.lock_directory(manifest_path, plan.manifest_bytes))
        if plan.manifest_bytes is None:
            _save_grid_manifest(plan)
    runs = list_runs(plan)
    for run in runs:
        locks.enter_context(directories.lock_directory(run.path / RUN_MANIFEST, run.manifest_bytes))
    for run in runs:
        _save_config(run)
        _save_new_fingerprints(run)


def has_results(directory: Path) -> bool:
    """Return whether `directory` has its tables and curves, and no interrupted write of them."""
    is_interrupted = (directory / directories.STAGING_DIRECTORY).exists()
    return not is_interrupted and all((directory / name).exists() for name in _RESULT_FILES)


def finalize_sweep(plan: SweepPlan) -> None:
    """Write the tables and curves of the trained `plan`, and commit its growth.

    The results are staged first, so a failure to compute or write them leaves the old run intact.
    """
    runs = list_runs(plan)
    for run in runs:
        for condition in run.config.conditions:
            for block in run.get_seed_blocks(condition):
                block.checkpoints.delete_old_checkpoints()

    staging_directory = plan.path / directories.STAGING_DIRECTORY
    check_input(not staging_directory.is_symlink(), f"{staging_directory} is a symlink; remove it")
    staging_directory.mkdir(0o700, exist_ok=True)  # the results that it replaces may be private
    for stale_file in _list_files(staging_directory):
        stale_file.unlink()
    _write_results(plan, staging_directory)

    for run in runs:
        commit_growth(run.path)
    if isinstance(plan, PlannedGrid) and plan.has_additions:
        _save_grid_manifest(plan)  # until now, readers have seen only the old points
    for staged_file in _list_files(staging_directory):
        destination = plan.path / staged_file.relative_to(staging_directory)
        with write_atomically(destination) as temporary_path:
            shutil.move(staged_file, temporary_path)  # figures/ may link to another file system
    shutil.rmtree(staging_directory)


def _save_grid_manifest(grid: PlannedGrid) -> None:
    directories.write_manifest(grid.path / GRID_MANIFEST, {"points": grid.points})


def _save_config(run: PlannedRun) -> None:
    """Write the manifest of a new run or of a growth, or roll a pending growth back."""
    content = {"config": run.config.to_dict()}
    if run.saved_run is None:
        directories.write_manifest(run.path / RUN_MANIFEST, content)
        return
    if run.pending_growth:
        run.deleted_block_count = delete_blocks_except(run.pending_growth, run.retained_directories)
    if run.has_additions:
        # If a growth manifest was deleted, its checkpoints may be in the new blocks' directories.
        delete_blocks_except(run, run.retained_directories)
        directories.write_manifest(run.path / GROWTH_MANIFEST, content)
    else:
        (run.path / GROWTH_MANIFEST).unlink(missing_ok=True)


def _save_new_fingerprints(run: PlannedRun) -> None:
    """Save the fingerprints and models of the conditions and tasks that have no checkpoint yet."""
    started_tasks = set()
    for condition in run.config.conditions:
        first_block = run.get_seed_blocks(condition)[0]
        if first_block.checkpoints.get_latest_updates() is None:
            fingerprints = run.agent_fingerprints[condition.task, condition.agent]
            save_fingerprints(fingerprints, run.get_agent_fingerprint_path(condition))
        else:
            started_tasks.add(condition.task)
    for name in set(run.config.tasks) - started_tasks:
        save_task_records(run.task(name), run.get_task_directory("models", name))


def _write_results(plan: SweepPlan, directory: Path) -> None:
    config = list_runs(plan)[0].config
    curves = plan.curves()
    write_csv(curves, directory / "curves.csv")
    draw_curves(curves, directory / "curves", f"preset {config.preset}")
    if select_diagnostic_columns(curves, config.diagnostic_columns):
        draw_diagnostics(curves, directory / "figures" / "diagnostics", config.diagnostic_columns)
    write_csv(plan.summary(), directory / "summary.csv")


def _list_files(directory: Path) -> list[Path]:
    """Return the files under `directory` in sorted order, in which summary.csv is last."""
    return sorted(path for path in directory.rglob("*") if path.is_file())
