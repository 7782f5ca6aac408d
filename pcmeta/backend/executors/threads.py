"""The executor for CPU cores."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
from jaxtyping import PyTree

from pcmeta.backend.compile_options import CompileOptions, select_cpu_options
from pcmeta.backend.executors.common import describe_workers, get_thread_pool, make_jitted
from pcmeta.backend.sharding import SeedGroup, split_into_groups
from pcmeta.utils.pytrees import copy_to_host, count_rows, index_tree, stack_trees


@dataclasses.dataclass(frozen=True)
class ThreadExecutor:
    """An `Executor` that runs one seed at a time on each thread, with one compiled program.

    On a CPU, `vmap` over seeds turns matmuls into slow batched ones and overflows the cache.
    Threads need no device configuration, so they work after JAX has started, and a seed's result
    cannot depend on how many other seeds run.

    Attributes:
        thread_count: The number of seeds that run concurrently.
        options: The options with which programs are compiled.
    """

    thread_count: int
    options: CompileOptions = dataclasses.field(default_factory=CompileOptions)

    batched = False
    device_memory = None

    @property
    def workers(self) -> tuple[Any, ...]:
        return (jax.local_devices(backend="cpu")[0],) * self.thread_count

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
        per_seed, device = copy_to_host(per_seed), self.workers[0]
        program = self.make_program(function) if jit else function

        def run_seed(index: int) -> PyTree:
            with jax.enable_x64(x64):
                seed_inputs = index_tree(per_seed, index)
                # On a CPU, a jitted function takes NumPy arrays much faster than `device_put` does.
                if not jit:
                    seed_inputs = jax.device_put(seed_inputs, device)
                return copy_to_host(program(shared, seed_inputs))

        with jax.enable_x64(x64):
            shared = jax.device_put(shared, device)
            if jit:  # compile on the caller's thread: inside a job it would stall every worker
                self.lower_job(function, shared, per_seed, self.make_groups(1)[0]).compile()
        pool = get_thread_pool(device, self.thread_count)
        return stack_trees(list(pool.map(run_seed, range(count_rows(per_seed)))))

    def jit(self, function: Callable[..., PyTree]) -> Any:
        return make_jitted(function, select_cpu_options(self.options))

    def make_program(self, function: Callable[..., PyTree]) -> Any:
        return self.jit(function)

    def lower_job(
        self, function: Callable[..., PyTree], shared: PyTree, per_seed: PyTree, group: SeedGroup
    ) -> jax.stages.Lowered:
        return self.make_program(function).lower(shared, index_tree(per_seed, group.rows.start))

    def make_groups(self, seed_count: int) -> list[SeedGroup]:
        return split_into_groups(seed_count, seed_count, self.workers)

    def get_group_size(self, seed_count: int) -> int:
        return 1

    def with_options(self, **changes: Any) -> Self:
        return dataclasses.replace(self, options=self.options._replace(**changes))

    # Threads share one device and the host's memory, so these three have nothing to configure.

    def limit_group_size(self, bytes_per_seed: int) -> Self:
        return self

    def reserve_memory(self, state_bytes: int, job_bytes: int) -> Self:
        return self

    def rotate_devices(self, seed_count: int) -> Self:
        return self


def call_with_cpu_options(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `function(*args)`, compiled with the options for one CPU core.

    XLA takes options only for a whole program. So under a transformation such as `jit` or `vmap`,
    `function` is called as it is.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
        return function(*args)
    return ThreadExecutor(1).jit(function)(*args)
