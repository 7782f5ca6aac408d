"""The thread limit of BLAS and LAPACK. Imports no JAX."""

import importlib
from contextlib import AbstractContextManager

import threadpoolctl


def limit_blas_threads() -> AbstractContextManager:
    """Return a context in which BLAS and LAPACK use one thread, and do not oversubscribe the cores.

    This also applies to JAX, which calls SciPy's LAPACK.
    """
    importlib.import_module("scipy.linalg")  # only a library that is loaded can be limited
    return threadpoolctl.threadpool_limits(1, "blas")
