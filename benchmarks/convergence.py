"""Measure the steps and seconds until each seed first reaches a score.

Compilation and evaluation are not timed.
"""

import dataclasses
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import tyro

from benchmarks.timing import print_results, resolve_condition, time_call
from pcmeta.agents.learned import LearnedAgent
from pcmeta.backend.executors import Executor, detect_executor
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.parsing import parse_options
from pcmeta.cli.printing import open_progress_bar
from pcmeta.config.agents import AGENT_KINDS
from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input
from pcmeta.evaluation.returns import evaluate_agents
from pcmeta.runner.memory import estimate_memory_footprint
from pcmeta.training.algorithms import make_trainer
from pcmeta.training.execution import init_seeds, train_seeds
from pcmeta.utils.blas import limit_blas_threads
from pcmeta.utils.pytrees import copy_to_host, stack_trees

_EVALUATION_GROWTH_FACTOR = 1.1  # of the update count, from one evaluation to the next
_MIN_EVALUATION_INTERVAL = 25  # updates
_EVALUATION_STEP_COUNT = 20_000


@dataclasses.dataclass(frozen=True)
class ConvergenceOptions:
    """Train until every seed has reached every score, the preset ends, or the time limit passes."""

    tasks: tuple[str, ...] = ("bernoulli", "oracle")
    presets: tuple[Literal["fast", "paper"], ...] = ("fast", "paper")
    agents: tuple[str, ...] = AGENT_KINDS
    scores: tuple[float, ...] = (0.95, 0.97, 0.99)
    seeds: int = 8
    hidden: int | None = None
    """The hidden size. By default the preset's."""
    precision: Literal["float32", "bfloat16"] = "float32"
    cap: float = 30.0
    """The time limit of one seed's training, in seconds."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON object instead of the table."""

    def __post_init__(self) -> None:
        validate_number("seeds", self.seeds, int, 1)
        check_input(self.cap > 0, f"cap must be above 0, not {self.cap}")
        for name in ("tasks", "presets", "agents", "scores"):
            check_input(getattr(self, name), f"--{name} is empty; expected at least one value")


def measure_convergence(
    task_spec: str, preset: str, agent_spec: str, options: ConvergenceOptions, executor: Executor
) -> dict[str, Any]:
    """Return the median steps and seconds to each of `options.scores`, for one task and agent.

    A seed that never reaches a score counts with all of its training, which is a lower bound.
    """
    task, config = resolve_condition(
        task_spec, preset, agent_spec, hidden=options.hidden, precision=options.precision
    )
    trainer = make_trainer(task, config, executor.batched)
    executor = executor.limit_group_size(estimate_memory_footprint(trainer).peak_device_bytes)
    seeds, trainers = np.arange(options.seeds), stack_trees([trainer] * options.seeds)
    states = init_seeds(executor, trainers, seeds)
    train_seeds(executor, trainers, states, 0, 0)  # compiles
    # A seed's time is that of its group, and each worker runs its groups in sequence.
    group_count = len(seeds) / executor.get_group_size(len(seeds))
    groups_per_worker = math.ceil(group_count / len(executor.workers))

    total_updates = config.settings.count_updates(task.horizon)
    start, seconds, steps = 0, 0.0, np.zeros(len(seeds), int)
    reached = np.zeros((len(options.scores), len(seeds)), bool)
    steps_to_score, seconds_to_score = np.zeros(reached.shape), np.zeros(reached.shape)
    while start < total_updates and seconds < options.cap and not reached.all():
        stop = max(round(start * _EVALUATION_GROWTH_FACTOR), start + _MIN_EVALUATION_INTERVAL)
        stop = min(stop, total_updates)
        elapsed, (states, new_steps) = time_call(
            train_seeds, executor, trainers, states, start, stop
        )
        start, seconds, steps = stop, seconds + elapsed / groups_per_worker, steps + new_steps
        steps_to_score = np.where(reached, steps_to_score, steps)
        seconds_to_score = np.where(reached, seconds_to_score, seconds)
        agents = copy_to_host(LearnedAgent(trainer.network, states.params, states.scales))
        metrics = evaluate_agents(task, agents, seeds, _EVALUATION_STEP_COUNT, executor, stop)
        scores = task.reference_returns.compute_score(metrics.returns)
        reached |= scores >= np.array(options.scores)[:, None]
    goals = [
        {
            "score": score,
            "seeds": int(reached[index].sum()),
            "steps": np.median(steps_to_score[index]),
            "seconds": np.median(seconds_to_score[index]),
        }
        for index, score in enumerate(options.scores)
    ]
    case = {"task": task_spec, "preset": preset, "agent": agent_spec, "seeds": options.seeds}
    return case | {"goals": goals, "last_score": np.median(scores)}


def _format_row(row: Mapping[str, Any]) -> dict[str, str]:
    cells = {name: str(row[name]) for name in ("task", "preset", "agent")}
    for goal in row["goals"]:
        is_lower_bound = 2 * goal["seeds"] <= row["seeds"]
        cost = f"{goal['steps'] / 1e6:.3g}M, {goal['seconds']:.3g} s"
        prefix = "over " if is_lower_bound else ""
        cells[f"to {goal['score']}"] = f"{prefix}{cost} ({goal['seeds']}/{row['seeds']})"
    return cells | {"last score": f"{row['last_score']:.3f}"}


def run_benchmark(args: Sequence[str]) -> None:
    """Run the benchmark with the command-line arguments `args`."""
    options = parse_options(ConvergenceOptions, args, "python -m benchmarks.convergence")
    executor = detect_executor()
    cases = list(itertools.product(options.tasks, options.presets, options.agents))
    rows = []
    with limit_blas_threads(), open_progress_bar() as show_progress:
        for case in cases:
            rows.append(measure_convergence(*case, options, executor))
            show_progress(len(rows) / len(cases), "of the cases")
    print_results(executor, {}, rows, None if options.json else _format_row)


if __name__ == "__main__":
    run_with_error_handling(run_benchmark, sys.argv[1:])
