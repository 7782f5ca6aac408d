"""Measure the overhead of the training diagnostics, against the same trainer without them."""

import dataclasses
import itertools
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tyro
from jaxtyping import Array

from benchmarks.timing import print_results, resolve_condition, time_call
from pcmeta.backend.executors import Executor, detect_executor
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.parsing import parse_options
from pcmeta.config.agents import AGENT_KINDS
from pcmeta.errors import check_input
from pcmeta.training.algorithms.a2c import A2C
from pcmeta.training.execution import init_seeds, train_seeds
from pcmeta.training.trainer import TrainState, UpdateInfo
from pcmeta.utils.blas import limit_blas_threads
from pcmeta.utils.pytrees import stack_trees


@dataclasses.dataclass(frozen=True)
class DiagnosticsOptions:
    """Time the two trainers alternately, with one seed for each core."""

    tasks: tuple[str, ...] = ("bernoulli", "oracle")
    agents: tuple[str, ...] = AGENT_KINDS
    updates: int = 200
    """The number of updates in each timing."""
    repeats: int = 21
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object instead of the table."""


class _A2CWithoutDiagnostics(A2C):
    """Discards the diagnostics, so that XLA removes the operations that only they need."""

    def update(self, state: TrainState, update_index: Array) -> tuple[TrainState, UpdateInfo]:
        state, info = super().update(state, update_index)
        return state, info._replace(diagnostics={})


def measure_overhead(
    task_spec: str, agent_spec: str, options: DiagnosticsOptions, executor: Executor
) -> dict[str, Any]:
    """Return the median fraction by which the diagnostics lengthen training, under `cost`."""
    task, config = resolve_condition(task_spec, "fast", agent_spec)
    algorithm = config.settings.algorithm
    check_input(algorithm == "a2c", f"agent {agent_spec} uses {algorithm}; expected a2c")
    seeds = np.arange(len(executor.workers))

    def prepare_training(trainer_type: type[A2C]) -> tuple[A2C, TrainState]:
        trainers = stack_trees([trainer_type.create(task, config, executor.batched)] * len(seeds))
        return trainers, init_seeds(executor, trainers, seeds)

    variants = [prepare_training(each) for each in (A2C, _A2CWithoutDiagnostics)]

    def measure_ratio() -> float:
        with_diagnostics, without = (
            time_call(train_seeds, executor, trainers, states, 0, options.updates)[0]
            for trainers, states in variants
        )
        return with_diagnostics / without

    measure_ratio()  # compiles
    cost = statistics.median(measure_ratio() for _ in range(options.repeats)) - 1
    return {"task": task_spec, "agent": agent_spec, "cost": cost}


def _format_row(row: Mapping[str, Any]) -> dict[str, str]:
    return {"task": row["task"], "agent": row["agent"], "cost": f"{row['cost']:.1%}"}


def run_benchmark(args: Sequence[str]) -> None:
    """Run the benchmark with the command-line arguments `args`."""
    options = parse_options(DiagnosticsOptions, args, "python -m benchmarks.diagnostics")
    executor, cases = detect_executor(), itertools.product(options.tasks, options.agents)
    with limit_blas_threads():
        rows = [measure_overhead(*case, options, executor) for case in cases]
    print_results(executor, {}, rows, None if options.json else _format_row)


if __name__ == "__main__":
    run_with_error_handling(run_benchmark, sys.argv[1:])
