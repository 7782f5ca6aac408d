"""The free memory of a GPU. JAX reports only its own allocations, so this calls the CUDA driver."""

import ctypes
from typing import Any


def get_free_gpu_memory(device: Any) -> int | None:
    """Return the bytes that JAX can still allocate on `device`, or None if that is unknown."""
    stats = device.memory_stats() or {}  # some allocators have no statistics
    used_bytes = stats.get("bytes_in_use", 0)
    upper_bounds = []
    if "bytes_limit" in stats:
        upper_bounds.append(stats["bytes_limit"] - used_bytes)
    if (unallocated_bytes := _query_unallocated_bytes(device.local_hardware_id)) is not None:
        free_pool_bytes = stats.get("pool_bytes", used_bytes) - used_bytes
        upper_bounds.append(unallocated_bytes + free_pool_bytes)
    return min(upper_bounds, default=None)


def _query_unallocated_bytes(ordinal: int) -> int | None:
    """Return the bytes that no process holds. Unlike NVML, the driver numbers GPUs as JAX does."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free_bytes, total_bytes = ctypes.c_size_t(), ctypes.c_size_t()
    # Each call returns 0 or an error code. The primary context is the one that JAX already uses.
    if driver.cuDeviceGet(ctypes.pointer(device), ordinal):
        return None
    if driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), device):
        return None
    error_code = driver.cuCtxPushCurrent_v2(context)
    if not error_code:
        error_code = driver.cuMemGetInfo_v2(ctypes.pointer(free_bytes), ctypes.pointer(total_bytes))
        driver.cuCtxPopCurrent_v2(ctypes.pointer(context))
    driver.cuDevicePrimaryCtxRelease_v2(device)
    return None if error_code else free_bytes.value
