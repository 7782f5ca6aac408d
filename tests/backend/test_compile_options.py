"""The selection of compile options, and the switches of the workarounds."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcmeta import PcmetaError
from pcmeta.backend import loops, matmul, ops, prng, workarounds
from pcmeta.backend.compile_options import (
    CompileOptions,
    Effort,
    Workload,
    select_cpu_options,
    select_effort,
    select_gpu_options,
)
from pcmeta.backend.executors import DeviceExecutor
from pcmeta.backend.workarounds import Workaround

# The gradient of a scan over matmuls, under each set of CPU options and under XLA's defaults.
SHIPPED_OPTIONS_SCRIPT = """
import jax, jax.numpy as jnp, numpy as np
from pcmeta.backend.compile_options import CompileOptions, Effort, select_cpu_options
from pcmeta.backend.executors import ThreadExecutor
from pcmeta.backend.matmul import matmul

def compute_gradient(inputs, weights):
    def compute_loss(weights):
        step = lambda hidden, row: (jnp.tanh(matmul(hidden, weights) + row), None)
        return jax.lax.scan(step, inputs[0], inputs)[0].sum()
    return jax.grad(compute_loss)(weights)

random = np.random.default_rng(0)
inputs, weights = (np.float32(random.normal(0, 0.2, shape)) for shape in [(5, 16, 8), (2, 8, 8)])
expected = [jax.jit(compute_gradient)(inputs, seed_weights) for seed_weights in weights]
for options in CompileOptions(Effort.LOW), CompileOptions(), CompileOptions(small_matmuls=True):
    assert "xla_disable_hlo_passes" in select_cpu_options(options)
    actual = ThreadExecutor(2, options).map(compute_gradient, inputs, weights)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    print("passed")
"""


def test_the_shipped_cpu_options_compute_correct_gradients():
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX", "XLA"))}
    output = subprocess.check_output(
        [sys.executable, "-c", SHIPPED_OPTIONS_SCRIPT],
        env=env | {"JAX_PLATFORMS": "cpu"},
        cwd=Path(__file__).parents[2],
        text=True,
    )
    assert output.split() == ["passed"] * 3


def test_xla_flags_override_only_the_options_that_they_name(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    default_options = select_cpu_options(CompileOptions())
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_prefer_vector_width=256")
    removed = default_options.keys() - select_cpu_options(CompileOptions()).keys()
    assert removed == {"xla_cpu_prefer_vector_width"}


@pytest.mark.parametrize(
    ("workload", "step_count", "update_count", "expected"),
    [
        (Workload.TRAINING, 39 * 2560, 39, Effort.LOW),
        (Workload.TRAINING, 3200 * 2560, 3200, Effort.MEDIUM),
        (Workload.TRAINING, 156_250 * 640, 156_250, Effort.HIGH),
        (Workload.REPLAY, 5000, 0, Effort.LOW),
        (Workload.REPLAY, 5001, 0, Effort.MEDIUM),
        (Workload.FITTING, 8000, 0, Effort.LOW),
        (Workload.FITTING, 10**9, 0, Effort.MEDIUM),
    ],
)
def test_the_effort_increases_with_the_workload(workload, step_count, update_count, expected):
    assert select_effort(workload, step_count, update_count) is expected


def describe_programs():
    """Return the options, the decisions and the jaxprs that the workarounds affect."""

    def run_updates(stop, matrix):
        def run_scan(_, matrix):
            return loops.scan(lambda x, _: (matmul.matmul(x, x), None), matrix, jnp.ones(3))[0]

        return loops.bounded_fori_loop(0, stop, 2, run_scan, matrix)

    def run_operations(matrices):
        noise = prng.sample_normal(prng.derive_key(0, prng.Stream.INIT), (2,))
        return noise, matmul.materialize_transpose(matrices[0]), ops.compute_eigenvectors(matrices)

    matrices = np.ones((1, 2, 2), np.float32)
    batched_program = DeviceExecutor(tuple(jax.devices()[:1])).make_program(run_updates)
    return (
        select_cpu_options(CompileOptions()),
        select_gpu_options(CompileOptions()),
        matmul.should_split_matmul(4),
        matmul.should_transpose_in_scan(),
        batched_program.trace(1, matrices).jaxpr.pretty_print(),
        jax.make_jaxpr(run_operations)(matrices).pretty_print(),
    )


@pytest.mark.parametrize("workaround", Workaround)
def test_each_workaround_can_be_disabled(monkeypatch, workaround):
    enabled = describe_programs()
    assert describe_programs() == enabled
    monkeypatch.setenv(workarounds.ENVIRONMENT_VARIABLE, workaround)
    assert describe_programs() != enabled


def test_an_unknown_workaround_raises_an_error(monkeypatch):
    monkeypatch.setenv(workarounds.ENVIRONMENT_VARIABLE, "key_barriers,typo")
    with pytest.raises(PcmetaError, match=r"contains 'typo'; expected one of .*key_barriers"):
        workarounds.is_enabled(Workaround.CPU_OPTIONS)
