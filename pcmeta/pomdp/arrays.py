"""Validation of user-supplied arrays of numbers and probabilities, for POMDPs and MDPs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import sparse

from pcmeta.errors import PcmetaError, check_input

SUM_TOLERANCE = 1e-5
# The largest error of a probability that is written with six decimals.
_ENTRY_TOLERANCE = 5e-7
# Sparse rows are converted to dense ones in blocks of about this many entries.
_DENSE_BLOCK_ENTRIES = 1 << 20


def as_real_array(values: ArrayLike, name: str) -> np.ndarray:
    """Convert `values` to an array of finite real numbers, or raise an error that names `name`."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise PcmetaError(f"{name} has rows of different lengths") from error
    check_input(
        array.dtype.kind in "biuf", f"{name} has dtype {array.dtype}; expected real numbers"
    )
    check_input(
        np.isfinite(array).all(), f"{name} contains NaN or infinity; expected finite numbers"
    )
    return array


def as_sparse_array(values: Any, name: str, axes: Sequence[str]) -> sparse.coo_array:
    """Copy `values` to a read-only COO array with sorted indices and no explicit zeros.

    Args:
        values: A dense or a sparse array, or a list of sparse matrices to stack.
        name: The parameter's name, for error messages.
        axes: The name of each expected axis.

    Returns:
        The array, in float64.

    Raises:
        PcmetaError: If an entry is not a finite real number, or an axis is missing or empty.
    """
    if isinstance(values, list | tuple) and any(map(sparse.issparse, values)):
        values = _stack_matrices(values, name)
    if sparse.issparse(values):
        values = sparse.coo_array(values)
        as_real_array(values.data, name)
    else:
        values = as_real_array(values, name)
    check_input(
        values.ndim == len(axes) and all(values.shape),
        f"{name} has shape {values.shape}; expected the non-empty axes ({', '.join(axes)})",
    )
    array = sparse.coo_array(values.astype(float))
    array.sum_duplicates()
    array.eliminate_zeros()
    array.data.flags.writeable = False
    return array


def _stack_matrices(matrices: list | tuple, name: str) -> sparse.coo_array:
    check_input(
        all(sparse.issparse(matrix) and matrix.shape == matrices[0].shape for matrix in matrices),
        f"the matrices of {name} must all be sparse and have the same shape",
    )
    return sparse.coo_array(sparse.vstack(matrices)).reshape(len(matrices), *matrices[0].shape)


def gather_sparse(array: sparse.coo_array, indices: tuple[np.ndarray, ...]) -> np.ndarray:
    """Return `array[indices]` for a result of `as_sparse_array`. Axes of size 1 broadcast."""
    requested = np.ravel_multi_index(indices, array.shape, mode="clip")
    # An index that is not stored selects the sentinel at position -1, whose value is 0.
    stored = np.append(np.ravel_multi_index(array.coords, array.shape), -1)
    positions = np.searchsorted(stored[:-1], requested)
    return np.append(array.data, 0)[np.where(stored[positions] == requested, positions, -1)]


def check_shape(array: np.ndarray, expected_shape: tuple[int, ...], name: str) -> None:
    """Raise a `PcmetaError` that names `name` unless `array` has `expected_shape`."""
    check_input(
        array.shape == expected_shape, f"{name} has shape {array.shape}; expected {expected_shape}"
    )


def normalize_distributions(values: ArrayLike, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Validate an array of probability distributions, and return a renormalised copy.

    Args:
        values: Distributions along the last axis.
        shape: The expected shape.
        name: The parameter's name, for error messages.

    Returns:
        A float64 array whose rows sum to 1.

    Raises:
        PcmetaError: If the shape differs, an entry is negative, or a row's sum is not near 1.
    """
    rows = as_real_array(values, name).astype(float)
    _check_distributions(rows, shape, name)
    return rows / _compute_normalizers(rows.sum(-1, keepdims=True))


def normalize_sparse_distributions(
    array: sparse.coo_array, shape: tuple[int, ...], name: str
) -> sparse.coo_array:
    """Apply `normalize_distributions` to a sparse `array`, with bit-identical results."""
    _check_distributions(array, shape, name)
    rows = array.reshape(-1, shape[-1]).tocsr()
    sums = rows.sum(1)
    # A dense sum rounds differently from a sparse one, and `POMDP.digest` depends on the last bit.
    inexact_rows = np.flatnonzero(np.abs(sums - 1) > 1e-15)
    block_count = 1 + len(inexact_rows) * shape[-1] // _DENSE_BLOCK_ENTRIES
    for block in np.array_split(inexact_rows, block_count):
        sums[block] = rows[block].toarray().sum(1)
    data = array.data / _compute_normalizers(sums).repeat(np.diff(rows.indptr))
    data.flags.writeable = False
    return sparse.coo_array((data, array.coords), shape)


def _compute_normalizers(sums: np.ndarray) -> np.ndarray:
    # Rows that are already normalised stay unchanged, so a reloaded model keeps its digest.
    return np.where(np.abs(sums - 1) < 1e-14, 1.0, sums)


def _check_distributions(rows: Any, shape: tuple[int, ...], name: str) -> None:
    check_shape(rows, shape, name)
    minimum = (rows.data if sparse.issparse(rows) else rows).min(initial=0)
    check_input(minimum >= 0, f"{name} contains a negative probability, {minimum:g}")
    if (row := find_unnormalized_row(rows)) is not None:
        raise PcmetaError(f"{name}{list(row) or ''} sums to {sum_rows(rows)[row]:.8g}, not 1")


def sum_rows(rows: Any) -> np.ndarray:
    """Sum `rows`, a dense or a sparse array, along its last axis."""
    return rows.reshape(-1, rows.shape[-1]).sum(1).reshape(rows.shape[:-1])


def find_unnormalized_row(rows: Float[np.ndarray, "*rows outcomes"]) -> tuple[int, ...] | None:
    """Return the index of the first of `rows` that does not sum to 1, or None if all do.

    The tolerance grows with a row's number of non-zeros. `rows` may be sparse.
    """
    tolerance = np.maximum(SUM_TOLERANCE, _ENTRY_TOLERANCE * sum_rows(rows.astype(bool)))
    # 1e-12 admits a row whose decimal entries miss 1 by exactly the tolerance.
    invalid_rows = np.argwhere(np.abs(sum_rows(rows) - 1) > tolerance + 1e-12)
    return tuple(invalid_rows[0].tolist()) if len(invalid_rows) else None
