"""A run's copy of a finite task, which is either its .POMDP file or its arrays."""

import dataclasses
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from scipy import sparse

from pcmeta.config.run_config import Condition
from pcmeta.config.specs import BUILT_IN_FAMILIES, TaskSpec
from pcmeta.config.trust import CodeSpec, TrustPolicy
from pcmeta.envs.finite import FiniteEnvironment
from pcmeta.errors import PcmetaError, check_input
from pcmeta.pomdp.model import POMDP
from pcmeta.storage.migrations.format_2 import make_task_from_saved_spec
from pcmeta.storage.migrations.models import migrate_model_arrays
from pcmeta.tasks import Task
from pcmeta.tasks.finite import pomdp_task
from pcmeta.tasks.task import OBJECT_FAMILY
from pcmeta.utils.files import write_atomically

MODEL_TEXT_FILE = "model.POMDP"
MODEL_ARRAYS_FILE = "model.npz"
_SPARSE_FIELDS = ("transitions", "observations", "rewards")


def is_saved_as_arrays(task: Task) -> bool:
    """Return whether a run rebuilds `task` from model.npz, with no import."""
    is_finite = isinstance(task.env, FiniteEnvironment)
    return is_finite and not task.model_file_content and task.family not in BUILT_IN_FAMILIES


def save_model(task: Task, model_directory: Path) -> None:
    """Write the .POMDP file or the arrays of `task` to `model_directory`, if it has either."""
    if task.model_file_content:
        with write_atomically(model_directory / MODEL_TEXT_FILE) as temporary_path:
            temporary_path.write_bytes(task.model_file_content)
    elif is_saved_as_arrays(task):
        arrays = _convert_to_arrays(task.env.model)
        with write_atomically(model_directory / MODEL_ARRAYS_FILE) as temporary_path:
            np.savez_compressed(temporary_path, allow_pickle=False, **arrays)


def matches_saved_model(task: Task, model_directory: Path) -> bool:
    """Return whether `task` has the arrays in `model_directory`, up to rounding error."""
    path = model_directory / MODEL_ARRAYS_FILE
    if not (isinstance(task.env, FiniteEnvironment) and path.exists()):
        return False
    arrays = _convert_to_arrays(task.env.model)
    saved_arrays = _convert_to_arrays(_load_model(path))
    return arrays.keys() == saved_arrays.keys() and all(
        arrays[name].shape == saved.shape and np.allclose(arrays[name], saved, rtol=1e-12, atol=0)
        for name, saved in saved_arrays.items()
    )


def load_saved_task(
    condition: Condition, model_directory: Path, trust: TrustPolicy, run_directory: Path
) -> Task:
    """Rebuild a run's task from its saved model if there is one, and otherwise from its spec.

    Args:
        condition: A condition on that task.
        model_directory: The directory with the task's records.
        trust: Which specs may be imported.
        run_directory: The run's directory, for error messages.

    Raises:
        PcmetaError: If the task has no spec, its spec is not trusted, or its model is damaged.
    """
    arrays_path = model_directory / MODEL_ARRAYS_FILE
    if arrays_path.exists():
        model = _load_model(arrays_path)
        task = pomdp_task(model, condition.horizon, condition.gamma, condition.task)
        return dataclasses.replace(task, family=condition.family, identity=condition.identity)
    check_input(
        condition.family != OBJECT_FAMILY,
        f"{condition.task} was made in Python, so open its run there: Run(path, tasks=[task])",
    )
    trust.check_spec(CodeSpec("task", condition.task), run_directory)
    spec = TaskSpec.from_string(condition.task)
    return make_task_from_saved_spec(spec, condition.horizon, model_directory / MODEL_TEXT_FILE)


def _convert_to_arrays(model: POMDP) -> dict[str, np.ndarray]:
    """Return the fields of `model`, each sparse one as its values, coordinates and shape."""
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    for name in _SPARSE_FIELDS:
        table = fields[name]
        fields |= {name: table.data, f"{name}_coords": table.coords, f"{name}_shape": table.shape}
    return {name: np.asarray(value) for name, value in fields.items() if value is not None}


def _load_model(path: Path) -> POMDP:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = migrate_model_arrays(dict(file), _SPARSE_FIELDS)
        for name in _SPARSE_FIELDS:
            coordinates = tuple(arrays.pop(f"{name}_coords"))
            shape = tuple(arrays.pop(f"{name}_shape"))
            arrays[name] = sparse.coo_array((arrays[name], coordinates), shape)
        return POMDP(discount=float(arrays.pop("discount")), **arrays)
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise PcmetaError(f"{path} is damaged: {error!r}") from error
