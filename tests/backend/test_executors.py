"""The executors. CPU devices simulate the GPUs of the device executor."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcmeta import PcmetaError
from pcmeta.backend import gpus, loops
from pcmeta.backend.compile_options import Effort
from pcmeta.backend.executors import DeviceExecutor, ThreadExecutor
from pcmeta.backend.sharding import GroupedArray
from pcmeta.cli import run_with_error_handling

DEVICES = tuple(jax.devices("cpu"))
ONE_DEVICE = DEVICES[:1]


def get_traced_group_size():
    return jax.lax.axis_size(loops.SEED_AXIS)


def add_shared(shared, value):
    return shared + value


def allocate_petabyte():
    jnp.zeros(2**48).block_until_ready()


@pytest.mark.parametrize(
    ("seed_count", "device_count", "seeds_that_fit", "expected_lengths"),
    [
        (5, 4, 99, [2, 1, 1, 1]),
        (32, 2, 99, [16, 16]),
        (32, 2, 15, [8, 8, 8, 8]),
        (33, 2, 8, [6, 6, 6, 5, 5, 5]),
        (3, 2, 0, [1, 1, 1]),
    ],
)
def test_groups_are_balanced_and_fit_in_memory(
    seed_count, device_count, seeds_that_fit, expected_lengths
):
    bytes_per_seed = 100
    device_memory = 1 + 2 * bytes_per_seed * seeds_that_fit
    executor = DeviceExecutor(tuple(range(device_count)), device_memory)
    groups = executor.limit_group_size(bytes_per_seed).make_groups(seed_count)
    assert [len(group.rows) for group in groups] == expected_lengths
    assert [group.device for group in groups] == [i % device_count for i in range(len(groups))]


def test_results_on_devices_are_reused_without_a_transfer(monkeypatch):
    executor = DeviceExecutor(DEVICES).rotate_devices(1)
    on_devices = executor.map(add_shared, 1, np.arange(5), keep_on_device=True)
    assert [part.device.id for part in on_devices.parts.values()] == [1, 2, 3, 0]
    expected = [11, 12, 13, 14, 15]
    with monkeypatch.context() as patch:
        patch.delattr(GroupedArray, "__array__")
        assert executor.map(add_shared, 10, on_devices).tolist() == expected
    assert DeviceExecutor(ONE_DEVICE).map(add_shared, 10, on_devices).tolist() == expected


def test_state_that_leaves_too_little_device_memory_goes_to_the_host():
    executor = DeviceExecutor(ONE_DEVICE, device_memory=10**6)
    assert executor.reserve_memory(300_000, 100_000).device_memory == 700_000
    full_executor = executor.reserve_memory(500_000, 100_000)
    results = full_executor.map(add_shared, 1, np.arange(2), keep_on_device=True)
    assert isinstance(results, np.ndarray)


def test_groups_shrink_until_the_peak_memory_fits():
    def sort_megabyte(shared, value):
        return jnp.sort(jnp.sin(value * jnp.arange(250_000.0)))[7], get_traced_group_size()

    def measure_group_size(device_memory):
        executor = DeviceExecutor(ONE_DEVICE, device_memory)
        return executor.map(sort_megabyte, None, np.arange(8.0))[1][0]

    assert measure_group_size(10**8) == 8
    assert measure_group_size(3 * 10**6) <= 2


def make_oversized_job(max_group_size):
    """Return a function that runs out of memory in a group larger than `max_group_size`."""

    def increment_value(shared, value):
        if get_traced_group_size() > max_group_size:
            allocate_petabyte()
        return value + 1, get_traced_group_size()

    return increment_value


def test_out_of_memory_halves_the_group_and_moves_results_to_the_host():
    executor = DeviceExecutor(ONE_DEVICE)
    results, group_sizes = executor.map(
        make_oversized_job(2), None, np.arange(7), jit=False, keep_on_device=True
    )
    assert (results.tolist(), group_sizes.tolist()) == ([1, 2, 3, 4, 5, 6, 7], [2] * 7)
    with pytest.raises(PcmetaError, match="one seed does not fit"):
        executor.map(make_oversized_job(0), None, np.arange(7), jit=False)


def test_out_of_memory_outside_an_executor_is_a_one_line_error(capsys):
    def raise_other_error(args):
        raise RuntimeError("a bug")

    with pytest.raises(SystemExit, match="2"):
        run_with_error_handling(lambda args: allocate_petabyte(), [])
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in line
    with pytest.raises(RuntimeError, match="a bug"):
        run_with_error_handling(raise_other_error, [])


class FakeCudaDriver:
    """The driver of a GPU with 5 unallocated bytes."""

    def __getattr__(self, name):
        return lambda *args: 0

    def cuMemGetInfo_v2(self, free, total):
        free.contents.value, total.contents.value = 5, 100
        return 0


@pytest.mark.parametrize(
    ("stats", "expected"),
    [
        ({"bytes_limit": 75, "bytes_in_use": 2, "pool_bytes": 10}, 13),  # other processes hold most
        ({"bytes_limit": 75, "bytes_in_use": 2, "pool_bytes": 75}, 73),  # preallocated
        (None, 5),
    ],
)
def test_free_gpu_memory_excludes_what_any_process_uses(monkeypatch, stats, expected):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: FakeCudaDriver())
    device = SimpleNamespace(local_hardware_id=0, memory_stats=lambda: stats)
    assert gpus.get_free_gpu_memory(device) == expected


@pytest.mark.parametrize(("command", "platforms"), [("solve", "cpu"), ("sweep", "None")])
def test_only_commands_that_need_a_gpu_may_initialize_one(command, platforms):
    code = (
        "import atexit, os, pcmeta.cli\n"
        "names = 'JAX_PLATFORMS', 'XLA_PYTHON_CLIENT_PREALLOCATE'\n"
        "atexit.register(lambda: print(*map(os.environ.get, names))); pcmeta.cli.main()"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX", "XLA"))}
    args = [sys.executable, "-c", code, command, "--help"]
    output = subprocess.check_output(args, env=env, cwd=Path(__file__).parents[2], text=True)
    assert output.splitlines()[-1] == f"{platforms} false"


@pytest.mark.parametrize(
    ("batched", "effort", "length", "unroll"),
    [
        (False, Effort.HIGH, 40, 1),
        (True, Effort.LOW, 40, 1),
        (True, Effort.MEDIUM, 6, 6),
        (True, Effort.MEDIUM, 40, 8),
        (True, Effort.HIGH, 64, 64),
        (True, Effort.HIGH, 100, 16),
    ],
)
def test_scans_are_unrolled_only_in_batched_training(batched, effort, length, unroll):
    def add_length(value):
        return loops.scan(lambda total, one: (total + one, None), value, jnp.ones(length))[0]

    def run_updates(stop, value):
        value = loops.bounded_fori_loop(0, stop, 5, lambda _, value: add_length(value), value)
        return add_length(value)

    executor = DeviceExecutor(ONE_DEVICE) if batched else ThreadExecutor(1)
    executor = executor.with_options(effort=effort)
    assert executor.map(run_updates, 3, np.zeros(1)).tolist() == [4 * length]
    jaxpr = str(executor.make_program(run_updates).trace(3, np.zeros(1) if batched else 0.0).jaxpr)
    assert f"unroll={unroll}\n" in jaxpr and "unroll=1\n" in jaxpr
