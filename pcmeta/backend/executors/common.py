"""The caches and helpers that both executors use."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jaxtyping import PyTree

from pcmeta.backend.compile_options import Unrolling
from pcmeta.backend.loops import vmap_over_seeds


def make_jitted(
    function: Callable[..., PyTree], xla_options: dict[str, Any], unrolling: Unrolling | None = None
) -> Any:
    """Return `function` jitted with `xla_options`, and batched over seeds if given `unrolling`.

    Equal arguments return the same object, so that JAX's caches of its programs apply.
    """
    return _make_jitted(function, tuple(xla_options.items()), unrolling)


@functools.lru_cache(maxsize=256)
def _make_jitted(
    function: Callable[..., PyTree], xla_options: tuple, unrolling: Unrolling | None
) -> Any:
    if unrolling:
        function = vmap_over_seeds(function, unrolling)
    return jax.jit(function, compiler_options=dict(xla_options))


@functools.cache
def get_thread_pool(device: Any, thread_count: int) -> ThreadPoolExecutor:
    """Return the process-wide pool of `thread_count` threads that run jobs on `device`."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix=f"pcmeta-{device}")


def describe_workers(workers: Sequence[Any]) -> str:
    """Return the count and the kind of `workers`, such as `8 × CPU core`."""
    device, process_count = workers[0], jax.process_count()
    kind = "CPU core" if device.platform == "cpu" else device.device_kind
    suffix = f" in each of {process_count} processes" if process_count > 1 else ""
    return f"{len(workers)} × {kind}{suffix}"
