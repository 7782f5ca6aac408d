"""Padding to a fixed batch size, so that any number of rows needs one compiled program."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Int, PyTree

from pcmeta.utils.pytrees import concatenate_trees, copy_to_host, count_rows, index_tree


def make_batch_indices(row_count: int, batch_size: int) -> Int[np.ndarray, "batches batch_size"]:
    """Return `range(row_count)` in batches of `batch_size`, padded by repeating the last index."""
    padded_count = row_count + -row_count % batch_size
    return np.minimum(np.arange(padded_count), row_count - 1).reshape(-1, batch_size)


def map_in_batches(function: Callable[[PyTree], PyTree], rows: PyTree, batch_size: int) -> PyTree:
    """Apply a batched function to any positive number of rows.

    Args:
        function: Maps a pytree with leaves of shape (batch_size, ...) to another, row by row.
        rows: A pytree whose leaves have shape (rows, ...).
        batch_size: The number of rows in every call of `function`.

    Returns:
        The results as NumPy arrays of shape (rows, ...), without the padding.
    """
    row_count = count_rows(rows)
    results = [
        copy_to_host(function(index_tree(rows, indices)))
        for indices in make_batch_indices(row_count, batch_size)
    ]
    return index_tree(concatenate_trees(results), slice(row_count))
