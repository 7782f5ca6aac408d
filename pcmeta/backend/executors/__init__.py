"""Executors, which map a function of one seed over many seeds.

`ThreadExecutor` uses CPU cores, and `DeviceExecutor` uses GPUs. Callers depend only on the
`Executor` protocol, and get the one for this machine from `detect_executor`.
"""

import jax

from pcmeta.backend import gpus, resources
from pcmeta.backend.executors.devices import DeviceExecutor, get_peak_memory
from pcmeta.backend.executors.protocol import Executor
from pcmeta.backend.executors.threads import ThreadExecutor, call_with_cpu_options

__all__ = [
    "DeviceExecutor",
    "Executor",
    "ThreadExecutor",
    "call_with_cpu_options",
    "detect_executor",
    "get_peak_memory",
]


def detect_executor() -> Executor:
    """Return an executor on every local GPU, or else on every core that this process may use."""
    devices = jax.local_devices()
    if devices[0].platform == "cpu":
        return ThreadExecutor(resources.get_core_count())
    free_bytes = [size for size in map(gpus.get_free_gpu_memory, devices) if size is not None]
    return DeviceExecutor(tuple(devices), device_memory=min(free_bytes, default=None))
