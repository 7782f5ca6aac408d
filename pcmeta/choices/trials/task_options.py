"""Look up a task's options, and format them for error messages."""

from collections.abc import Mapping

from pcmeta.config.specs import BUILT_IN_FAMILIES, MAX_HORIZON, TaskSpec
from pcmeta.tasks import Task
from pcmeta.tasks.task import OBJECT_FAMILY


def get_max_horizon(task: Task) -> int:
    """Return the largest horizon that the family of `task` accepts."""
    family = BUILT_IN_FAMILIES.get(task.family)
    return family.options["horizon"].allowed[1] if family else MAX_HORIZON


def format_task_spec(task: Task, overrides: Mapping[str, float]) -> str:
    """Return the spec of `task`, with the option values in `overrides`."""
    if task.family == OBJECT_FAMILY:  # it has no spec
        options = ", ".join(f"{name}={value}" for name, value in overrides.items())
        return f"{task.name} with {options}"
    return TaskSpec.from_string(task.name).format_with_options(overrides)


def describe_task_options(task: Task) -> str:
    """Return a phrase that lists the options that determine the outcomes of `task`."""
    family = BUILT_IN_FAMILIES.get(task.family)
    names = [name for name in family.options if name not in ("horizon", "gamma")] if family else []
    return f"the task's options ({', '.join(names)})" if names else "the task's definition"
