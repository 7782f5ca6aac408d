"""The choice between dense and sparse storage for a matrix that is multiplied many times."""

import math

import numpy as np
from scipy import sparse

from pcmeta.pomdp.limits import MAX_ENTRIES

type Matrix = np.ndarray | sparse.csr_array

# The cost of a sparse product per stored entry, relative to that of a dense product.
_SPARSE_COST = 10
# Up to this many entries, a dense product costs less than the overhead of a sparse one.
_ALWAYS_DENSE_ENTRIES = 4096


def optimize_matrix_format(matrix: sparse.sparray, sparse_cost: int = _SPARSE_COST) -> Matrix:
    """Convert a sparse matrix to the format that multiplies faster.

    Args:
        matrix: The matrix.
        sparse_cost: The cost of a sparse product per stored entry, relative to a dense product.

    Returns:
        A dense array if that is faster and within `MAX_ENTRIES`, and otherwise a CSR array.
    """
    max_dense_entries = min(max(_ALWAYS_DENSE_ENTRIES, sparse_cost * matrix.nnz), MAX_ENTRIES)
    return matrix.toarray() if math.prod(matrix.shape) <= max_dense_entries else matrix.tocsr()


def to_dense(matrix: Matrix) -> np.ndarray:
    """Return `matrix` as a dense array."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def estimate_product_cost(matrix: Matrix) -> float:
    """Estimate the cost of multiplying `matrix` by a vector and scanning the result."""
    entry_count = matrix.size if isinstance(matrix, np.ndarray) else _SPARSE_COST * matrix.nnz
    return 0.3 * matrix.shape[0] + entry_count / 40
