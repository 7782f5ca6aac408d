"""Tasks: an environment with a horizon, a discount and, optionally, a Bayes reference."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from pcmeta.config.specs import (
    BUILT_IN_FAMILIES,
    FILE_FAMILY,
    GYMNAX_FAMILY,
    SUITE_FAMILIES,
    TaskSpec,
)
from pcmeta.errors import check_input
from pcmeta.tasks.built_in import make_built_in_task
from pcmeta.tasks.finite import load_file_task
from pcmeta.tasks.loading import load_gymnax_task, load_python_task, load_suite_task
from pcmeta.tasks.repeated import repeat_task
from pcmeta.tasks.task import Task

__all__ = ["Task", "check_tasks_distinct", "make_task"]


def make_task(spec: str | TaskSpec | Task, model_file: Path | None = None) -> Task:
    """Construct the task that a spec describes.

    Args:
        spec: Such as `oracle:horizon=4` or `maze.POMDP:horizon=30`. A task is returned unchanged.
        model_file: A file to read instead of the .POMDP file that `spec` names.

    Returns:
        The task. Its Bayes reference is planned on first use.

    Raises:
        PcmetaError: If `spec` is invalid, or its file or environment cannot be loaded.
    """
    if isinstance(spec, Task):
        return spec
    check_input(
        isinstance(spec, str | TaskSpec),
        f"a task is a spec, or comes from custom_task or pomdp_task, not a {type(spec).__name__}",
    )
    if isinstance(spec, str):
        spec = TaskSpec.from_string(spec)
    return repeat_task(_load_family_task(spec, model_file), spec.episode_count)


def _load_family_task(spec: TaskSpec, model_file: Path | None) -> Task:
    if spec.family in BUILT_IN_FAMILIES:
        return make_built_in_task(spec)
    if spec.family == FILE_FAMILY:
        return load_file_task(spec, model_file or Path(spec.source))
    if spec.family in SUITE_FAMILIES:
        return load_suite_task(spec)
    return load_gymnax_task(spec) if spec.family == GYMNAX_FAMILY else load_python_task(spec)


def check_tasks_distinct(tasks: Sequence[Task]) -> None:
    """Raise `PcmetaError` if two of `tasks` have the same identity or the same name."""
    for first, second in itertools.combinations(tasks, 2):
        # An identity does not describe a user's reference, so such tasks are compared by name only.
        has_custom_reference = first.original_env is not None and first.has_reference
        check_input(
            first.identity != second.identity or has_custom_reference,
            f"a task is listed twice, as {first.name} and as {second.name}",
        )
        check_input(
            first.name != second.name,
            f"two tasks are called {first.name}; give each its own with name=",
        )
