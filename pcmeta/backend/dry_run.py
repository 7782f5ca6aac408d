"""Ahead-of-time compilation: an executor that only lowers programs, and a pool to compile them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import PyTree

from pcmeta.backend import resources
from pcmeta.backend.compile_options import CompileOptions
from pcmeta.backend.executors import Executor
from pcmeta.backend.sharding import SeedGroup
from pcmeta.utils.pytrees import count_rows


class LoweredProgram(NamedTuple):
    """A lowered function, and whether it was lowered with 64-bit types enabled."""

    lowered: jax.stages.Lowered
    x64: bool

    def compile(self, xla_options: dict[str, Any] | None = None) -> jax.stages.Compiled:
        """Compile the program, with `xla_options` added to those that it was lowered with."""
        with jax.enable_x64(self.x64):
            return self.lowered.compile(xla_options)


@dataclasses.dataclass(frozen=True)
class DryRunExecutor:
    """An `Executor` whose `map` only lowers its program, and returns zeros of the result's shape.

    Attributes:
        executor: The executor whose programs are lowered. All other methods delegate to it.
        on_program: Receives the program of each call of `map`.
    """

    executor: Executor
    on_program: Callable[[LoweredProgram], object]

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
        seed_count = count_rows(per_seed)
        group = self.make_groups(seed_count)[0]
        sharding = jax.sharding.SingleDeviceSharding(group.device)
        with jax.enable_x64(x64):
            shared_shapes = jax.tree.map(
                lambda shape: shape.update(sharding=sharding), jax.eval_shape(_identity, shared)
            )
            lowered = self.lower_job(function, shared_shapes, per_seed, group)
        self.on_program(LoweredProgram(lowered, x64))

        def make_zeros(output: Any) -> np.ndarray:
            seed_shape = output.shape[1:] if self.batched else output.shape
            return np.broadcast_to(np.zeros((), output.dtype), (seed_count, *seed_shape))

        return jax.tree.map(make_zeros, lowered.out_info)

    @property
    def workers(self) -> tuple[Any, ...]:
        return self.executor.workers

    @property
    def batched(self) -> bool:
        return self.executor.batched

    @property
    def device_memory(self) -> int | None:
        return self.executor.device_memory

    @property
    def options(self) -> CompileOptions:
        return self.executor.options

    def jit(self, function: Callable[..., PyTree]) -> Any:
        return self.executor.jit(function)

    def make_program(self, function: Callable[..., PyTree]) -> Any:
        return self.executor.make_program(function)

    def lower_job(
        self, function: Callable[..., PyTree], shared: PyTree, per_seed: PyTree, group: SeedGroup
    ) -> jax.stages.Lowered:
        return self.executor.lower_job(function, shared, per_seed, group)

    def make_groups(self, seed_count: int) -> list[SeedGroup]:
        return self.executor.make_groups(seed_count)

    def get_group_size(self, seed_count: int) -> int:
        return self.executor.get_group_size(seed_count)

    def with_options(self, **changes: Any) -> Self:
        return self._with_executor(self.executor.with_options(**changes))

    def limit_group_size(self, bytes_per_seed: int) -> Self:
        return self._with_executor(self.executor.limit_group_size(bytes_per_seed))

    def reserve_memory(self, state_bytes: int, job_bytes: int) -> Self:
        return self._with_executor(self.executor.reserve_memory(state_bytes, job_bytes))

    def rotate_devices(self, seed_count: int) -> Self:
        return self._with_executor(self.executor.rotate_devices(seed_count))

    def _with_executor(self, executor: Executor) -> Self:
        return dataclasses.replace(self, executor=executor)


def _identity(tree: PyTree) -> PyTree:
    return tree


@contextlib.contextmanager
def compile_in_background() -> Iterator[Callable[[LoweredProgram], object]]:
    """Yield a function that queues a program for compilation, on a thread for each core.

    The results go into JAX's cache. A later call of the same program waits for it there, and
    raises any compilation error itself.
    """
    pool = ThreadPoolExecutor(resources.get_core_count(), thread_name_prefix="pcmeta-compile")
    try:
        yield lambda program: pool.submit(program.compile)
    finally:
        pool.shutdown(cancel_futures=True)
