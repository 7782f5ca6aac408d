"""Recognition of a user's task in a run of a release that adapted environments differently."""

from pathlib import Path

from pcmeta.config.run_config import Condition
from pcmeta.storage.fingerprints.change_detection import (
    TASK_FINGERPRINT_FILE,
    TaskMatch,
    describe_option_change,
    describe_task_change,
)
from pcmeta.storage.migrations.format_2 import describe_wrapper_change, make_format_2_task
from pcmeta.storage.migrations.legacy_envs import make_legacy_task
from pcmeta.tasks import Task


def match_legacy_task(task: Task, condition: Condition, model_directory: Path) -> TaskMatch | None:
    """Match `task`, as an earlier release would have run it, against a saved condition.

    Args:
        task: A task that does not match `condition` as it runs today.
        condition: A condition of the run.
        model_directory: The directory with the records of the condition's task.

    Returns:
        The task that the run trained on and its difference from `task`, or None if the run was
        given another task.
    """
    if not (model_directory / TASK_FINGERPRINT_FILE).exists():
        unwrapped_task = make_format_2_task(task, condition)
        if unwrapped_task is None:
            return None
        change = describe_option_change(task, condition)
        return TaskMatch(unwrapped_task, change or describe_wrapper_change(task, unwrapped_task))
    legacy_task = make_legacy_task(task, condition.horizon)
    if legacy_task is None or describe_task_change(legacy_task, condition, model_directory):
        return None
    return TaskMatch(
        legacy_task,
        "an earlier release trained it with horizon and max_steps_in_episode made equal, "
        "or with fractional actions in an integer Box",
    )
