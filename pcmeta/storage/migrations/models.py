"""Migration of the arrays in model.npz."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse


def migrate_model_arrays(
    arrays: dict[str, np.ndarray], sparse_names: Iterable[str]
) -> dict[str, np.ndarray]:
    """Return `arrays` with each of `sparse_names` in COO form. Early releases saved them dense."""
    migrated = dict(arrays)
    for name in sparse_names:
        if f"{name}_coords" not in arrays:
            table = sparse.coo_array(arrays[name])
            migrated[name] = table.data
            migrated[f"{name}_coords"] = np.asarray(table.coords)
            migrated[f"{name}_shape"] = np.asarray(table.shape)
    return migrated
