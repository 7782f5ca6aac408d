"""Saves the fingerprints of a run's tasks and agents, and compares later versions against them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pcmeta.config.run_config import Condition
from pcmeta.config.specs import FILE_FAMILY
from pcmeta.errors import PcmetaError
from pcmeta.storage import models
from pcmeta.storage.fingerprints.fingerprint import Fingerprint
from pcmeta.storage.fingerprints.tasks import fingerprint_task
from pcmeta.tasks import Task
from pcmeta.utils.files import write_atomically

TASK_FINGERPRINT_FILE = "fingerprints.json"


class TaskMatch(NamedTuple):
    """The result of comparing a given task with one of a run.

    Attributes:
        trained_task: The task that the run trained on, or None if it was given another.
        change: A description of how the given task differs from the run's, or None if it does not.
    """

    trained_task: Task | None
    change: str | None


def save_task_records(task: Task, model_directory: Path) -> None:
    """Write the fingerprints of `task`, and the model of a finite one, to `model_directory`."""
    models.save_model(task, model_directory)
    save_fingerprints(fingerprint_task(task), model_directory / TASK_FINGERPRINT_FILE)


def save_fingerprints(fingerprints: Mapping[str, Fingerprint], path: Path) -> None:
    """Write `fingerprints`, which are keyed by component, to `path`, unless there are none."""
    if fingerprints:
        content = {name: fingerprint.to_dict() for name, fingerprint in fingerprints.items()}
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(content))


def describe_code_change(fingerprints: Mapping[str, Fingerprint], path: Path) -> str | None:
    """Name the first of `fingerprints` that differs from the one saved in `path`, if any does."""
    saved = _read_fingerprints(path) if path.exists() else {}
    for component, fingerprint in fingerprints.items():
        if component in saved and not saved[component].is_equivalent_to(fingerprint):
            return f"the code or the parameters of its {component} have changed"
    return None


def describe_option_change(task: Task, condition: Condition) -> str | None:
    """Describe how `task` differs from `condition` in its horizon or gamma, if it does."""
    if task.horizon != condition.horizon:
        return f"its horizon was {condition.horizon}, not {task.horizon}"
    if task.gamma != condition.gamma:
        return f"its gamma was {condition.gamma}, not {task.gamma}"
    return None


def describe_task_change(task: Task, condition: Condition, model_directory: Path) -> str | None:
    """Describe how `task` differs from the task of a saved condition.

    Args:
        task: The task as it is now.
        condition: A condition of the run.
        model_directory: The directory with the records of the condition's task.

    Returns:
        A clause for an error message, or None if the task is the same.
    """
    if change := describe_option_change(task, condition):
        return change
    fingerprint_path = model_directory / TASK_FINGERPRINT_FILE
    if fingerprint_path.exists():
        saved_options = condition.identity.rpartition(":")[2]
        options = task.identity.rpartition(":")[2]
        if saved_options != options:
            return f"it had {saved_options}, not {options}"
        return describe_code_change(fingerprint_task(task), fingerprint_path)
    if task.identity == condition.identity or models.matches_saved_model(task, model_directory):
        return None
    if task.family == condition.family == FILE_FAMILY:
        copy_path = model_directory / models.MODEL_TEXT_FILE
        return f"the file has been edited; the run's copy is {copy_path}"
    return "its definition has changed"


def _read_fingerprints(path: Path) -> dict[str, Fingerprint]:
    try:
        content = json.loads(path.read_bytes())
        return {name: Fingerprint.from_dict(saved) for name, saved in content.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise PcmetaError(f"{path} is damaged: {error!r}") from error
