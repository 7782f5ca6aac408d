"""The executor for GPUs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PyTree

from pcmeta.backend.compile_options import GPU_UNROLLING, CompileOptions, select_gpu_options
from pcmeta.backend.executors.common import describe_workers, get_thread_pool, make_jitted
from pcmeta.backend.loops import vmap_over_seeds
from pcmeta.backend.out_of_memory import is_out_of_memory
from pcmeta.backend.sharding import (
    GroupedArray,
    SeedGroup,
    concatenate_groups,
    get_group_input,
    get_group_input_shape,
    prepare_input,
    split_into_groups,
)
from pcmeta.errors import PcmetaError
from pcmeta.utils.pytrees import count_rows

# The fraction of the free memory that a job may use. The rest is for fragmentation and for CUDA.
_USABLE_MEMORY_FRACTION = 0.8


@dataclasses.dataclass
class _MemoryHistory:
    """The memory limits that earlier calls found. An executor shares this with its copies."""

    max_group_sizes: dict[tuple, int] = dataclasses.field(default_factory=dict)  # by program
    has_run_out: bool = False


@dataclasses.dataclass(frozen=True)
class DeviceExecutor:
    """An `Executor` that splits the seeds evenly over devices, and batches them with `vmap`.

    Each device runs as few groups as fit in its memory. Groups shrink until the compiled program's
    peak memory fits, and are halved if an allocation still fails.

    Attributes:
        workers: The devices. Tests pass CPU devices.
        device_memory: The free bytes on each device, if known.
        max_group_size: The maximum number of seeds in a job, if there is one.
        options: The options with which programs are compiled.
        can_keep_on_device: Whether `map` honors `keep_on_device`. Set by `reserve_memory`.
    """

    workers: tuple[Any, ...]
    device_memory: int | None = None
    max_group_size: int | None = None
    options: CompileOptions = dataclasses.field(default_factory=CompileOptions)
    can_keep_on_device: bool = True
    _history: _MemoryHistory = dataclasses.field(
        default_factory=_MemoryHistory, compare=False, repr=False
    )

    batched = True

    def __str__(self) -> str:
        return describe_workers(self.workers)

    def map(
        self,
        function: Callable[..., PyTree],
        shared: PyTree,
        per_seed: PyTree,
        *,
        x64: bool = False,
        jit: bool = True,
        keep_on_device: bool = False,
    ) -> PyTree:
        leaves, structure = jax.tree.flatten((shared, per_seed))
        program_key = function, self.options, jit, structure, *map(np.shape, leaves)
        history = self._history
        while True:
            limit = history.max_group_sizes.get(program_key, self.max_group_size)
            groups = self._split_seeds(count_rows(per_seed), limit)
            group_size = groups[0].size
            try:
                with jax.enable_x64(x64):
                    inputs = jax.tree.map(functools.partial(prepare_input, groups), per_seed)
                    jobs_by_device = {
                        group.device: self._bind_job(function, shared, inputs, group, jit)
                        for group in groups[: len(self.workers)]
                    }
                program = jobs_by_device[groups[0].device].func
                limit = self._count_fitting_seeds(program, group_size) if jit else group_size
                if limit >= group_size:
                    can_keep = self.can_keep_on_device and not history.has_run_out
                    return _run_groups(
                        jobs_by_device, inputs, groups, x64, keep_on_device and can_keep
                    )
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if group_size == 1:
                    raise PcmetaError(
                        f"one seed does not fit in the free memory of {self}; lower "
                        "--episodes or --hidden, or set JAX_PLATFORMS=cpu"
                    ) from error
                limit, history.has_run_out = math.ceil(group_size / 2), True
            history.max_group_sizes[program_key] = limit

    def jit(self, function: Callable[..., PyTree]) -> Any:
        return make_jitted(function, select_gpu_options(self.options))

    def make_program(self, function: Callable[..., PyTree]) -> Any:
        unrolling = GPU_UNROLLING[self.options.effort]
        return make_jitted(function, select_gpu_options(self.options), unrolling)

    def lower_job(
        self, function: Callable[..., PyTree], shared: PyTree, per_seed: PyTree, group: SeedGroup
    ) -> jax.stages.Lowered:
        shapes = jax.tree.map(functools.partial(get_group_input_shape, group), per_seed)
        return self.make_program(function).lower(shared, shapes)

    def make_groups(self, seed_count: int) -> list[SeedGroup]:
        return self._split_seeds(seed_count, self.max_group_size)

    def get_group_size(self, seed_count: int) -> int:
        return self.make_groups(seed_count)[0].size

    def with_options(self, **changes: Any) -> Self:
        return dataclasses.replace(self, options=self.options._replace(**changes))

    def limit_group_size(self, bytes_per_seed: int) -> Self:
        limit = self.device_memory and max(self.device_memory // (2 * bytes_per_seed), 1)
        return dataclasses.replace(self, max_group_size=limit)

    def reserve_memory(self, state_bytes: int, job_bytes: int) -> Self:
        if self.device_memory is None:
            return self
        bytes_per_device = math.ceil(state_bytes / len(self.workers))
        if bytes_per_device > (self.device_memory - job_bytes) / 2:
            return dataclasses.replace(self, can_keep_on_device=False)
        return dataclasses.replace(self, device_memory=self.device_memory - bytes_per_device)

    def rotate_devices(self, seed_count: int) -> Self:
        start = seed_count % len(self.workers)
        return dataclasses.replace(self, workers=self.workers[start:] + self.workers[:start])

    def _split_seeds(self, seed_count: int, max_group_size: int | None) -> list[SeedGroup]:
        """Return the fewest groups within `max_group_size`, with equally many on each device."""
        seeds_per_device = math.ceil(seed_count / len(self.workers))
        groups_per_device = math.ceil(seeds_per_device / (max_group_size or seeds_per_device))
        group_count = min(groups_per_device * len(self.workers), seed_count)
        return split_into_groups(seed_count, group_count, self.workers)

    def _bind_job(
        self, function: Callable, shared: PyTree, per_seed: PyTree, group: SeedGroup, jit: bool
    ) -> functools.partial:
        """Return the program for `group.device`, with `shared` bound as its first argument."""
        shared = jax.device_put(shared, group.device)
        if jit:
            program = self.lower_job(function, shared, per_seed, group).compile()
            return functools.partial(program, shared)
        unrolling = GPU_UNROLLING[self.options.effort]
        return functools.partial(vmap_over_seeds(function, unrolling), shared)

    def _count_fitting_seeds(self, compiled: Any, group_size: int) -> int:
        """Return how many seeds fit on a device, extrapolated from a program for `group_size`."""
        if self.device_memory is None:
            return group_size
        peak_bytes = max(get_peak_memory(compiled), 1)
        return max(int(group_size * _USABLE_MEMORY_FRACTION * self.device_memory / peak_bytes), 1)


def get_peak_memory(compiled: Any) -> int:
    """Return the bytes that XLA allocates for the arguments, outputs and scratch of `compiled`."""
    sizes = compiled.memory_analysis()
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes


def _run_groups(
    jobs_by_device: dict[Any, functools.partial],
    per_seed: PyTree,
    groups: Sequence[SeedGroup],
    x64: bool,
    keep_on_device: bool,
) -> PyTree:
    """Run every group. Each device has one thread, so it holds one job's memory at a time."""

    def run_group(group: SeedGroup) -> PyTree:
        with jax.enable_x64(x64):
            inputs = jax.tree.map(functools.partial(get_group_input, group), per_seed)
            result = jobs_by_device[group.device](inputs)
            return jax.block_until_ready(result) if keep_on_device else jax.device_get(result)

    futures = [get_thread_pool(group.device, 1).submit(run_group, group) for group in groups]
    wait(futures)  # even if one fails, so that a retry finds the memory free
    combine = functools.partial(GroupedArray if keep_on_device else concatenate_groups, groups)
    return jax.tree.map(combine, *(future.result() for future in futures))
