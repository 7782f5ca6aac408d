"""The interface that every executor implements."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
from jaxtyping import PyTree

from pcmeta.backend.compile_options import CompileOptions
from pcmeta.backend.sharding import SeedGroup


class Executor(Protocol):
    """Runs a function of one seed for many seeds, as jobs on a set of workers.

    A job computes one `SeedGroup`, and a worker runs one job at a time. Executors are immutable:
    the methods that configure one return a copy.
    """

    @property
    def workers(self) -> tuple[Any, ...]:
        """The JAX device of each worker. The CPU device appears once per thread."""

    @property
    def batched(self) -> bool:
        """Whether a job batches its seeds with `vmap`. If not, each job has one seed."""

    @property
    def device_memory(self) -> int | None:
        """The free bytes on each device. None if unknown, or if devices use the host's memory."""

    @property
    def options(self) -> CompileOptions:
        """The options with which programs are compiled."""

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
        """Compute `function(shared, per_seed[i])` for every seed i. This is thread-safe.

        Args:
            function: A function of one seed. Its programs are cached by its identity and by the
                shapes of its arguments, so pass the same object every time.
            shared: The argument that all seeds share.
            per_seed: A pytree whose leaves have shape (seeds, ...).
            x64: Whether to enable 64-bit types.
            jit: Whether to compile `function`. Pass False if it compiles its own parts.
            keep_on_device: Whether batched results may stay on their devices, memory permitting.
                Their leaves are then `GroupedArray`s, which a later call uses without a transfer.

        Returns:
            The results, stacked into NumPy arrays of shape (seeds, ...).

        Raises:
            PcmetaError: If a single seed does not fit in the memory of a device.
        """

    def jit(self, function: Callable[..., PyTree]) -> Any:
        """Return `jax.jit(function)` with this executor's options, and without batching."""

    def make_program(self, function: Callable[..., PyTree]) -> Any:
        """Return the jitted function that `map` calls for each job of `function`."""

    def lower_job(
        self, function: Callable[..., PyTree], shared: PyTree, per_seed: PyTree, group: SeedGroup
    ) -> jax.stages.Lowered:
        """Lower the program with which `map` computes one job.

        Args:
            function: As in `map`.
            shared: As in `map`, but with leaves that are arrays or shapes on `group.device`.
            per_seed: As in `map`.
            group: The seeds of the job.
        """

    def make_groups(self, seed_count: int) -> list[SeedGroup]:
        """Split `seed_count` seeds into the groups of the jobs."""

    def get_group_size(self, seed_count: int) -> int:
        """Return the number of seeds in each job, for `seed_count` seeds in all."""

    def with_options(self, **changes: Any) -> Self:
        """Return a copy in which `changes` replace those fields of `options`."""

    def limit_group_size(self, bytes_per_seed: int) -> Self:
        """Return a copy whose groups fill half of a device, as `bytes_per_seed` is an estimate."""

    def reserve_memory(self, state_bytes: int, job_bytes: int) -> Self:
        """Return a copy that sets device memory aside for the results of `keep_on_device`.

        If too little memory would remain for the jobs, the copy returns all results to the host.

        Args:
            state_bytes: The size of those results, summed over all seeds.
            job_bytes: The working memory of a job with one seed.
        """

    def rotate_devices(self, seed_count: int) -> Self:
        """Return a copy that starts at the next device after `seed_count` round-robin seeds."""
