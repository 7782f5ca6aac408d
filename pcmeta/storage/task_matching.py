"""Finds the tasks of a run whose trained agents can act in another task."""

from collections.abc import Sequence

from pcmeta.storage.runs import Run
from pcmeta.tasks import Task


def find_compatible_tasks(
    run: Run, task: Task, names: Sequence[str] | None = None, *, same_family_only: bool = False
) -> list[str]:
    """Return the names of the run's tasks that have the action and observation spaces of `task`.

    If any of them is in the family of `task`, only those are returned, and no other is loaded.

    Args:
        run: The trained run.
        task: The task that its agents are to act in.
        names: The candidates; by default all of the run's tasks.
        same_family_only: Whether to exclude the tasks of other families in any case.
    """

    def select_compatible(candidates: Sequence[str]) -> list[str]:
        return [name for name in candidates if run.task(name).spaces == task.spaces]

    names = run.config.tasks if names is None else names
    families = {condition.task: condition.family for condition in run.config.conditions}
    in_family = select_compatible([name for name in names if families[name] == task.family])
    return in_family if in_family or same_family_only else select_compatible(names)
