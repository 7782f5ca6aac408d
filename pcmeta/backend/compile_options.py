"""Compilation effort, and the XLA options that it selects on a CPU and on a GPU. Imports no JAX.

The XLA options are tuned for JAX 0.11.2.
"""

import enum
import os
from typing import Any, NamedTuple

from pcmeta.backend.workarounds import Workaround, is_enabled


class Effort(enum.Enum):
    """The trade-off between a program's compile time and its run time."""

    LOW = "low"  # compilation takes longer than all of the program's runs
    MEDIUM = "medium"
    HIGH = "high"  # compile time is negligible. On a CPU this equals MEDIUM


class CompileOptions(NamedTuple):
    """The properties of a program from which an executor selects XLA's options.

    Attributes:
        effort: How much compile time to spend.
        small_matmuls: Whether the program consists mostly of scans over matmuls that pass
            `matmul.is_small_matmul`. Only the CPU's options depend on this.
    """

    effort: Effort = Effort.MEDIUM
    small_matmuls: bool = False


class Workload(enum.Enum):
    """A kind of program. Each counts its steps in its own unit."""

    TRAINING = "training"  # environment steps of one seed
    REPLAY = "replay"  # recorded trials, including the padding of their batches
    FITTING = "fitting"  # recorded trials × starts of the optimizer


class Unrolling(NamedTuple):
    """How far a scan is unrolled.

    Attributes:
        max_full_length: A scan of up to this many steps is fully unrolled.
        block_length: A longer scan is unrolled in blocks of this many steps.
    """

    max_full_length: int
    block_length: int


# Up to this many steps, optimizing a program costs more than it saves. TRAINING is for 32 seeds.
_MAX_LOW_EFFORT_STEPS = {
    Workload.TRAINING: 100_000,
    Workload.REPLAY: 5000,
    Workload.FITTING: 8000,
}
# From this many updates, a GPU's launches are estimated to cost more than unrolling fully.
_MIN_HIGH_EFFORT_UPDATES = 50_000

# On a GPU, each kernel of an unrolled step is compiled again, and each step of a loop is launched
# by the host. docs/clusters.md has the counts behind these sizes.
GPU_UNROLLING = {
    Effort.LOW: Unrolling(max_full_length=1, block_length=1),
    Effort.MEDIUM: Unrolling(max_full_length=8, block_length=8),
    Effort.HIGH: Unrolling(max_full_length=64, block_length=16),
}

# Each of these changes one instruction at a time, and then reruns XLA's whole simplifier.
SLOW_CPU_PASSES = (
    "reshape-mover",
    "simplify-while-loops",
    "while-loop-constant-sinking",
    "while-loop-invariant-code-motion",
)
_DISABLED_CPU_PASSES = (
    "cpu-parallel-task-assigner",  # the other cores run other seeds
    "tree_reduction_rewriter",  # it splits each reduction into several kernels
    *SLOW_CPU_PASSES,
)
# At level 3, LLVM unrolls the short last axis and gathers along the first, which is slower.
CPU_OPTIMIZATION_LEVEL = 2
_CPU_OPTIONS = {
    "xla_backend_optimization_level": CPU_OPTIMIZATION_LEVEL,
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": ",".join(_DISABLED_CPU_PASSES),
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # YNNPACK gets only matmuls. Its fused reductions are slower than XLA's.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# XLA generates tiled kernels for small matmuls, where a library call costs more than the product.
_CPU_SMALL_MATMUL_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}
_CPU_LOW_EFFORT_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    # Together these make every matmul a call to Eigen, which needs no generated code.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": True,
}

# The conditional around each update, in `loops.bounded_fori_loop`, counts as one operation. By
# default that is too few for a CUDA graph.
_GPU_OPTIONS = {"xla_gpu_graph_min_graph_size": 2}
# The autotuners compile several candidates of each kernel. Without them, matmuls call cuBLAS.
_GPU_NO_AUTOTUNING_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}


def select_effort(workload: Workload, step_count: int, update_count: int = 0) -> Effort:
    """Return the compilation effort that minimizes compile time plus run time.

    Programs of different efforts round differently. For a training run, pass the totals of one
    seed and not what remains, so that results depend on neither the seed count nor a resumption.

    Args:
        workload: The kind of program.
        step_count: The total number of steps, in the unit of `workload`.
        update_count: The total number of training updates, if the workload has any.
    """
    if step_count <= _MAX_LOW_EFFORT_STEPS[workload]:
        return Effort.LOW
    return Effort.HIGH if update_count >= _MIN_HIGH_EFFORT_UPDATES else Effort.MEDIUM


def select_cpu_options(options: CompileOptions) -> dict[str, Any]:
    """Return XLA's options for a program with `options` that runs one seed on one core."""
    if not is_enabled(Workaround.CPU_OPTIONS):
        return {}
    if options.effort is Effort.LOW:
        return _drop_user_flags(_CPU_OPTIONS | _CPU_LOW_EFFORT_OPTIONS)
    matmul_options = _CPU_SMALL_MATMUL_OPTIONS if options.small_matmuls else {}
    return _drop_user_flags(_CPU_OPTIONS | matmul_options)


def select_gpu_options(options: CompileOptions) -> dict[str, Any]:
    """Return XLA's options for a program with `options` that runs a batch of seeds on a GPU."""
    if not is_enabled(Workaround.GPU_OPTIONS):
        return {}
    autotuning_options = {} if options.effort is Effort.HIGH else _GPU_NO_AUTOTUNING_OPTIONS
    return _drop_user_flags(_GPU_OPTIONS | autotuning_options)


def _drop_user_flags(xla_options: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that XLA_FLAGS names, so that the user's values apply."""
    user_flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in xla_options.items() if name not in user_flags}
