"""Recognition of XLA's out-of-memory errors. Imports no JAX."""

_STATUS_CODES = ("RESOURCE_EXHAUSTED", "CUDA_ERROR_OUT_OF_MEMORY")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation, for which JAX has no exception type."""
    is_runtime_error = isinstance(error, RuntimeError | ValueError)
    return is_runtime_error and any(code in str(error) for code in _STATUS_CODES)
