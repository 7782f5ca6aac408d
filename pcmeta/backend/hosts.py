"""Startup of, and communication between, the processes of a multi-host sweep.

Each process trains its own seeds, and they communicate only between rounds. Messages go through
one CPU device per process, so they use no GPU memory, and hosts may have different numbers of GPUs.
With a single process, which is the usual case, nothing here communicates.
"""

import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pcmeta.backend import slurm
from pcmeta.backend.coordinator import select_bind_address
from pcmeta.errors import HostLostError, PcmetaError, check_input

# JAX aborts all processes when one has been silent, or has waited to shut down, for this long.
HEARTBEAT_TIMEOUT_SECONDS = 30
STARTUP_TIMEOUT_SECONDS = 300  # for all processes to connect
STARTUP_NOTICE_SECONDS = 10  # before a process prints that it is waiting for the others
HOST_LOST_MESSAGE = "lost the connection to another process; run the same command to resume"


def initialize_distributed(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    """Connect to the other processes of a sweep. Call this before JAX initializes a backend.

    An argument that is None is read from the environment of the current `srun` step.

    Args:
        coordinator: HOST:PORT of process 0.
        processes: The number of processes. With 1, this function does nothing.
        process_id: The index of this process.

    Raises:
        HostLostError: If not all processes connect within STARTUP_TIMEOUT_SECONDS.
        PcmetaError: If SLURM's variables are invalid, or process 0 cannot listen on `coordinator`.
    """
    if processes is None:
        processes = slurm.get_task_count()
    if processes == 1:
        return
    coordinator = (
        coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS") or slurm.get_coordinator()
    )
    process_id = slurm.get_task_index() if process_id is None else process_id
    bind_address = select_bind_address(coordinator) if process_id == 0 else None
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    initialization = _run_in_daemon_thread(
        lambda: jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            slurm.select_local_gpus(),
            # JAX aborts the process on its timeout, so `_wait_for_startup` must time out first.
            initialization_timeout=STARTUP_TIMEOUT_SECONDS + HEARTBEAT_TIMEOUT_SECONDS,
            coordinator_bind_address=bind_address,
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
        )
    )
    _wait_for_startup(initialization, processes)
    gather_results(lambda: None)  # the first collective has a short timeout, so run it now


def shutdown_distributed() -> None:
    """Disconnect. JAX aborts all processes unless each calls this within the shutdown timeout."""
    jax.distributed.shutdown()


def _run_in_daemon_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` on a thread that, unlike a thread pool's, does not block the exit."""
    future: Future[Result] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


def _wait_for_startup(initialization: Future[None], process_count: int) -> None:
    hint = slurm.SINGLE_PROCESS_HINT
    if not wait([initialization], STARTUP_NOTICE_SECONDS).done:
        notice = f"pcmeta: waiting for all {process_count} processes to start; {hint}"
        print(notice, file=sys.stderr, flush=True)
    if not wait([initialization], STARTUP_TIMEOUT_SECONDS - STARTUP_NOTICE_SECONDS).done:
        raise HostLostError(
            f"not all {process_count} processes started within {STARTUP_TIMEOUT_SECONDS} seconds; "
            f"{hint}"
        )
    if error := initialization.exception():
        raise HostLostError(f"could not connect to the other processes: {error}") from error


def is_primary_process() -> bool:
    """Return whether this is process 0, which writes the results and prints the progress."""
    return jax.process_index() == 0


def get_local_seed_slice(seed_count: int) -> slice:
    """Return the indices, among `seed_count` seeds, of those that this process trains."""
    return get_seed_slices(seed_count)[jax.process_index()]


def get_seed_slices(seed_count: int) -> list[slice]:
    """Return for each process the indices, among `seed_count` seeds, of those that it trains."""
    process_count = jax.process_count()
    check_input(
        seed_count >= process_count,
        f"seeds={seed_count} is too few for {process_count} processes; "
        f"expected at least {process_count}",
    )
    return [
        slice(seed_count * index // process_count, seed_count * (index + 1) // process_count)
        for index in range(process_count)
    ]


def gather_results[Result](function: Callable[[], Result]) -> list[Result]:
    """Call `function` in every process, and return all results to each of them.

    All processes must make these calls in the same order, and therefore from one thread.

    Args:
        function: A function whose result can be serialized as JSON.

    Returns:
        The results, by process index.

    Raises:
        PcmetaError: In every process if `function` raises PcmetaError or OSError in any, so that
            no process keeps waiting.
        HostLostError: If another process has died.
    """
    if jax.process_count() == 1:
        return [function()]
    try:
        local_message: dict[str, object] = {"result": function()}
    except (PcmetaError, OSError) as error:
        local_message = {"error": str(error)}
    messages = list(map(json.loads, _all_gather_bytes(json.dumps(local_message).encode())))
    for message in messages:
        if "error" in message:
            raise PcmetaError(message["error"])
    return [message["result"] for message in messages]


def run_on_primary(function: Callable[..., object], *args: object) -> None:
    """Call `function(*args)` in the primary process, while the other processes wait."""

    def call_if_primary() -> None:
        if is_primary_process():
            function(*args)

    gather_results(call_if_primary)


def make_global_array(local_rows: np.ndarray) -> jax.Array:
    """Return an array that is sharded over the processes, without transferring any data.

    Args:
        local_rows: This process's shard, which must have the same shape in every process.
    """
    sharding = NamedSharding(_get_host_mesh(), PartitionSpec("hosts"))
    with jax.enable_x64(True):  # or else JAX would round to 32 bits
        return jax.make_array_from_process_local_data(sharding, local_rows)


@functools.cache
def _get_host_mesh() -> Mesh:
    """Return a mesh with one CPU device of each process."""
    platforms = jax.config.values["jax_platforms"] or "cpu"
    check_input(
        "cpu" in platforms,
        f"JAX_PLATFORMS={platforms} lacks cpu, which several processes need; "
        f"expected {platforms},cpu",
    )
    by_process = {device.process_index: device for device in jax.devices("cpu")}
    return Mesh(np.array([by_process[index] for index in sorted(by_process)]), ["hosts"])


def _all_gather_bytes(message: bytes) -> list[bytes]:
    """Return each process's `message`, space-padded to a power of two to reuse programs."""
    try:
        bit_lengths = _all_gather_rows(np.array([len(message).bit_length()], np.uint8))
        padded = np.frombuffer(message.ljust(2 ** int(bit_lengths.max())), np.uint8)
        return [row.tobytes() for row in _all_gather_rows(padded[None])]
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise HostLostError(HOST_LOST_MESSAGE) from error


def _all_gather_rows(local_rows: np.ndarray) -> np.ndarray:
    replicated = NamedSharding(_get_host_mesh(), PartitionSpec())
    return np.asarray(jax.jit(_identity, out_shardings=replicated)(make_global_array(local_rows)))


def _identity(array: jax.Array) -> jax.Array:
    return array
