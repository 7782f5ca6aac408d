"""The list of XLA workarounds, and the switch that turns each one off. Imports no JAX.

Every workaround is needed with JAX 0.11.2. To measure whether another version still needs one,
run a benchmark with its name in the environment:

    PCMETA_DISABLE_WORKAROUNDS=key_barriers,cpu_options python -m benchmarks.throughput

Set the variable before the process starts, because `jax.jit` caches traces. Use it for benchmarks
only: a disabled workaround changes rounding, and the fingerprints of traced programs.
"""

import enum
import os

from pcmeta.errors import check_input

ENVIRONMENT_VARIABLE = "PCMETA_DISABLE_WORKAROUNDS"


class Workaround(enum.StrEnum):
    """A workaround for JAX 0.11.2. The module in each comment implements and explains it."""

    CPU_OPTIONS = enum.auto()  # compile_options
    GPU_OPTIONS = enum.auto()  # compile_options
    SCAN_UNROLLING = enum.auto()  # loops
    LAYOUT_CONSTRAINTS = enum.auto()  # loops
    FUSED_MATMULS = enum.auto()  # matmul
    SPLIT_MATMULS = enum.auto()  # matmul
    TRANSPOSE_BARRIERS = enum.auto()  # matmul
    TRANSPOSE_IN_SCAN = enum.auto()  # matmul
    KEY_BARRIERS = enum.auto()  # prng
    AVOID_LOG1P = enum.auto()  # prng, ops
    SEQUENTIAL_EIGH = enum.auto()  # ops


def is_enabled(workaround: Workaround) -> bool:
    """Return whether `workaround` is absent from PCMETA_DISABLE_WORKAROUNDS.

    Raises:
        PcmetaError: If the variable names an unknown workaround.
    """
    disabled_names = os.environ.get(ENVIRONMENT_VARIABLE, "").replace(",", " ").split()
    for name in disabled_names:
        check_input(
            name in Workaround,
            f"{ENVIRONMENT_VARIABLE} contains {name!r}; expected one of {', '.join(Workaround)}",
        )
    return workaround not in disabled_names
