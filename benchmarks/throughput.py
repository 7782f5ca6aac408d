"""Measure training throughput against the plain baseline and the device's large-matmul rate."""

import dataclasses
import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tyro

from benchmarks.baseline import PlainTrainer, run_plain_updates
from benchmarks.timing import print_results, resolve_condition, select_sweep_effort, time_call
from pcmeta.backend.executors import Executor, detect_executor, get_peak_memory
from pcmeta.backend.resources import get_free_memory
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.parsing import parse_options
from pcmeta.cli.printing import open_progress_bar
from pcmeta.config.agents import AGENT_KINDS, AgentConfig
from pcmeta.errors import check_input
from pcmeta.runner.memory import estimate_memory_footprint
from pcmeta.runner.rounds import MIN_JOB_SECONDS
from pcmeta.tasks import Task
from pcmeta.training.algorithms import make_trainer
from pcmeta.training.execution import (
    SeedTraining,
    UpdateRange,
    init_seeds,
    run_update_range,
    specialize_executor,
    train_seeds,
)
from pcmeta.utils.blas import limit_blas_threads
from pcmeta.utils.pytrees import copy_to_host, index_tree, stack_trees

_REPEAT_COUNT = 3
_SUPPORTED_CELLS = ("rnn", "gru", "lstm")
_SIZE_SETTINGS = ("cell", "hidden", "episodes")


@dataclasses.dataclass(frozen=True)
class ThroughputOptions:
    """Time training, without a replay buffer, for every combination of the values given."""

    tasks: tuple[str, ...] = ("bernoulli",)
    presets: tuple[Literal["paper", "fast"], ...] = ("paper", "fast")
    agents: tuple[str, ...] = AGENT_KINDS
    seeds: tuple[int, ...] = (32,)
    cells: tuple[Literal["rnn", "gru", "lstm"], ...] = ()
    """By default the preset's."""
    hidden: tuple[int, ...] = ()
    """Hidden sizes. By default the preset's."""
    episodes: tuple[int, ...] = ()
    """Batch sizes. By default the preset's."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The baseline always uses float32."""
    full: tyro.conf.FlagCreatePairsOff[bool] = False
    """Instead of those combinations, vary one value at a time around the paper's networks."""
    seconds: float = 1.0
    """The duration of each timing, or longer where a sweep's rounds would be. Each result is the
    median of three timings, which alternate with the baseline's."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object instead of the table."""

    def __post_init__(self) -> None:
        for name in ("tasks", "presets", "agents", "seeds"):
            check_input(getattr(self, name), f"--{name} is empty; expected at least one value")


class ThroughputCase(NamedTuple):
    """One row of the benchmark. None selects the preset's value."""

    task: str
    preset: str
    agent: str
    seeds: int
    cell: str | None
    hidden: int | None
    episodes: int | None


class _TimedTraining(NamedTuple):
    train: Callable[[int], Any]  # runs that many updates
    target_seconds: float


# Large batches get few seeds, because the baseline holds all their activations at once.
_VARIATIONS: list[dict[str, Any]] = [
    {},
    {"cell": "gru"},
    *({"task": task} for task in ("oracle", "dynamic")),
    *({"seeds": seeds} for seeds in (1, 3, 256)),
    {"episodes": 256, "seeds": 3},
    {"episodes": 4096, "seeds": 1},
]


def generate_cases(options: ThroughputOptions) -> Iterator[ThroughputCase]:
    """Yield the cases that `options` select."""
    if options.full:
        for hidden, agent, changes in itertools.product((256, 64), options.agents, _VARIATIONS):
            base = ThroughputCase("bernoulli", "paper", agent, 32, "rnn", hidden, 16)
            yield base._replace(**changes)
    else:
        sizes = (values or [None] for values in (options.cells, options.hidden, options.episodes))
        conditions = options.tasks, options.presets, options.agents, options.seeds
        yield from itertools.starmap(ThroughputCase, itertools.product(*conditions, *sizes))


def measure_matmul_gflops(executor: Executor) -> float:
    """Return all devices' GFLOP/s on a large float32 matmul, at JAX's default precision."""
    size = 8192 if executor.batched else 2048
    matrix, square_matrix = jnp.ones((size, size)), jax.jit(lambda x: x @ x)
    seconds = min(time_call(square_matrix, matrix)[0] for _ in range(10))
    return 2 * size**3 / seconds / 1e9 * len(set(executor.workers))


def measure_case(
    case: ThroughputCase, options: ThroughputOptions, executor: Executor, matmul_gflops: float
) -> dict[str, Any]:
    """Return the compile time, memory and steps per second of both trainers on `case`."""
    task, config = _resolve_case(case)
    tuned_config = config.replace_settings(precision=options.precision)
    trainer = make_trainer(task, tuned_config, executor.batched)
    executor = executor.limit_group_size(estimate_memory_footprint(trainer).peak_device_bytes)
    executor = specialize_executor(executor, trainer)
    executor = executor.with_options(effort=select_sweep_effort(task, config))
    trainers = stack_trees([trainer] * case.seeds)
    states = copy_to_host(init_seeds(executor, trainers, np.arange(case.seeds)))
    plain_args = PlainTrainer.create(task, config, batched=True), jax.device_put(states)

    group_size, worker_count = executor.get_group_size(case.seeds), len(executor.workers)
    group_count = len(executor.make_groups(case.seeds))
    job_seeds = slice(group_size) if executor.batched else 0
    job_args = UpdateRange(0, 0), index_tree(SeedTraining(trainers, states), job_seeds)
    program = executor.make_program(run_update_range)
    row = {
        **_measure_compilation("tuned", min(worker_count, group_count), program, *job_args),
        **_measure_compilation("baseline", 1, run_plain_updates, *plain_args, 0, 0),
    }

    round_seconds = MIN_JOB_SECONDS * group_count / worker_count
    trainings = {
        "tuned": _TimedTraining(
            lambda count: train_seeds(executor, trainers, states, 0, count),
            max(options.seconds, round_seconds),
        )
    }
    if row["baseline_bytes"] < 0.9 * (executor.device_memory or get_free_memory()):
        trainings["baseline"] = _TimedTraining(
            lambda count: run_plain_updates(*plain_args, 0, count), options.seconds
        )
    row |= _measure_rates(trainings, case.seeds * config.settings.episodes * task.horizon)
    # The recurrent matmul runs once in the forward pass and twice in the backward pass.
    flops_per_step = 6 * states.params["encoder"]["weights"]["recurrent"][0].size
    row["matmul_share"] = row["tuned_steps_per_second"] * flops_per_step / 1e9 / matmul_gflops
    return case._asdict() | {name: getattr(config.settings, name) for name in _SIZE_SETTINGS} | row


def _resolve_case(case: ThroughputCase) -> tuple[Task, AgentConfig]:
    overrides = {name: getattr(case, name) for name in _SIZE_SETTINGS}
    task, config = resolve_condition(case.task, case.preset, case.agent, **overrides)
    cell, algorithm = config.settings.cell, config.settings.algorithm
    check_input(
        cell in _SUPPORTED_CELLS and algorithm == "a2c",
        f"agent {case.agent} on {case.task} uses {algorithm} with the cell {cell}; "
        f"expected a2c with one of {', '.join(_SUPPORTED_CELLS)}",
    )
    return task, config.replace_settings(replay_capacity=0)


def _measure_compilation(name: str, job_count: int, program: Any, *args: Any) -> dict[str, Any]:
    """Return the compile time of `program`, and the peak memory of `job_count` concurrent jobs."""
    seconds, peak_bytes = time_call(lambda: get_peak_memory(program.lower(*args).compile()))
    return {f"{name}_compile_seconds": seconds, f"{name}_bytes": job_count * peak_bytes}


def _calibrate_update_count(training: _TimedTraining) -> int:
    """Return a number of updates that takes about `training.target_seconds`."""
    update_count = 1
    time_call(training.train, update_count)  # compiles
    while (seconds := time_call(training.train, update_count)[0]) < 0.75 * training.target_seconds:
        update_count = math.ceil(update_count * min(training.target_seconds / seconds, 10))
    return update_count


def _measure_rates(
    trainings: Mapping[str, _TimedTraining], steps_per_update: int
) -> dict[str, float]:
    """Return each training's median steps per second, and the median ratio of the two."""
    update_counts = {name: _calibrate_update_count(each) for name, each in trainings.items()}
    rates: dict[str, list[float]] = {name: [] for name in trainings}
    for _, (name, update_count) in itertools.product(range(_REPEAT_COUNT), update_counts.items()):
        seconds, _ = time_call(trainings[name].train, update_count)
        rates[name].append(steps_per_update * update_count / seconds)
    results = {f"{name}_steps_per_second": statistics.median(rates[name]) for name in trainings}
    if "baseline" in trainings:
        results["speedup"] = float(np.median(np.divide(rates["tuned"], rates["baseline"])))
    return results


def _format_row(row: Mapping[str, Any]) -> dict[str, str]:
    has_baseline = "speedup" in row
    return {name: str(row[name]) for name in ThroughputCase._fields} | {
        "steps/s": f"{row['tuned_steps_per_second']:,.0f}",
        "baseline": f"{row['baseline_steps_per_second']:,.0f}" if has_baseline else "out of memory",
        "ratio": f"{row['speedup']:.1f}×" if has_baseline else "–",
        "of matmul": f"{row['matmul_share']:.0%}",
        "peak MB": f"{row['tuned_bytes'] / 1e6:,.0f} / {row['baseline_bytes'] / 1e6:,.0f}",
        "compile, s": f"{row['tuned_compile_seconds']:.1f} / {row['baseline_compile_seconds']:.1f}",
    }


def run_benchmark(args: Sequence[str]) -> None:
    """Run the benchmark with the command-line arguments `args`."""
    options = parse_options(ThroughputOptions, args, "python -m benchmarks.throughput")
    executor, cases, rows = detect_executor(), list(generate_cases(options)), []
    matmul_gflops = measure_matmul_gflops(executor)
    with limit_blas_threads(), open_progress_bar() as show_progress:
        for case in cases:
            rows.append(measure_case(case, options, executor, matmul_gflops))
            show_progress(len(rows) / len(cases), "of the cases")
    summary = {"matmul_gflops": matmul_gflops}
    if ratios := [row["speedup"] for row in rows if "speedup" in row]:
        summary["geometric_mean_ratio"] = statistics.geometric_mean(ratios)
    print_results(executor, summary, rows, None if options.json else _format_row)


if __name__ == "__main__":
    run_with_error_handling(run_benchmark, sys.argv[1:])
