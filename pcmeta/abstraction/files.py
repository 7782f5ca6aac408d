"""Loading of MDPs from .npz files."""

import zipfile
import zlib
from os import PathLike
from pathlib import Path

import numpy as np

from pcmeta.abstraction.config import DEFAULT_DISCOUNT
from pcmeta.abstraction.mdp import MDP
from pcmeta.errors import PcmetaError, check_input
from pcmeta.pomdp.arrays import as_real_array

# The number of axes of each array, without the optional task axis.
_ARRAY_RANKS = {"transitions": 3, "rewards": 2, "discount": 0, "start": 1}


def load_mdps(path: str | PathLike) -> list[MDP]:
    """Load MDPs from an .npz file.

    Args:
        path: A file with the arrays `transitions` and `rewards`, and optionally `discount` and
            `start`, as `MDP` takes them. Any array may have a leading task axis. An array without
            one is shared by all tasks.

    Returns:
        One MDP for each task.

    Raises:
        PcmetaError: If the file is not an .npz file, or its arrays do not define valid MDPs.
    """
    arrays = _load_arrays(Path(path))
    check_input(
        {"transitions", "rewards"} <= arrays.keys() <= _ARRAY_RANKS.keys(),
        f"{path} must hold transitions and rewards, and may hold discount and start; "
        f"it holds {', '.join(arrays) or 'nothing'}",
    )
    per_task = {
        name: array for name, array in arrays.items() if array.ndim == _ARRAY_RANKS[name] + 1
    }
    task_counts = {name: len(array) for name, array in per_task.items()}
    check_input(
        len(set(task_counts.values())) <= 1,
        f"{path}: the task axes have lengths {task_counts}; expected equal lengths",
    )
    check_input(all(task_counts.values()), f"{path} holds 0 tasks; expected at least 1")

    mdps = []
    for index in range(max(task_counts.values(), default=1)):
        arguments = arrays | {name: array[index] for name, array in per_task.items()}
        try:
            discount = as_real_array(arguments.pop("discount", DEFAULT_DISCOUNT), "discount")
            check_input(
                discount.ndim == 0,
                f"discount has shape {discount.shape}; expected a scalar, or one for each task",
            )
            mdps.append(MDP(**arguments, discount=float(discount)))
        except PcmetaError as error:
            raise PcmetaError(f"{path}, task {index}: {error}") from error
    return mdps


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        try:
            return {name: np.asarray(array) for name, array in np.lib.npyio.NpzFile(file).items()}
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
            raise PcmetaError(f"{path} is not an .npz file of numeric arrays: {error}") from error
