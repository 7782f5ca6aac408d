"""Train the default recipe on many tasks, and compare it with an outside recurrent PPO.

Each finished case is cached in the output directory, so the same command resumes.
"""

import dataclasses
import functools
import itertools
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.outside_ppo import train_outside_ppo
from benchmarks.timing import resolve_condition, select_clock
from pcmeta.agents.learned import LearnedAgent
from pcmeta.backend.executors import Executor, detect_executor
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.compilation_cache import enable_compilation_cache
from pcmeta.cli.parsing import parse_options
from pcmeta.cli.printing import open_progress_bar, print_table
from pcmeta.config.agents import AGENT_KINDS
from pcmeta.config.presets import DEFAULT_EVAL_STEPS
from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input
from pcmeta.evaluation.returns import evaluate_agents
from pcmeta.runner.memory import estimate_memory_footprint
from pcmeta.runner.training_group import make_quadratic_schedule
from pcmeta.training.algorithms import make_trainer
from pcmeta.training.execution import init_seeds, train_seeds
from pcmeta.utils.blas import limit_blas_threads
from pcmeta.utils.files import write_atomically
from pcmeta.utils.pytrees import copy_to_host, stack_trees

TASKS = (
    *("tmaze", "tmaze:length=30", "repeat_previous", "repeat_previous:cards=156,k=64"),
    *("count_recall", "rocksample", "rocksample:size=11,rocks=11"),
    *("bernoulli:arms=10,horizon=200", "tiger", "dynamic", "cart", "gymnax:CartPole-v1"),
    *("reversal", "two_step", "gaussian"),
)
OUTSIDE_PPO_TASKS = (
    *("tmaze", "tmaze:length=30", "gymnax:CartPole-v1"),
    *("rocksample", "heavenhell", "cheese.95"),
)
_FILE_HORIZON = 40
_FILE_HORIZON_OVERRIDES = {"hallway2": 50}
_CURVE_POINT_COUNT = 20
_FINAL_POINT_COUNT = 5  # the outside PPO's final return is the mean of this many points
_RETURN_TOLERANCE = 0.01  # a return within this fraction of a target has reached it

LearningCurve = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class SuiteOptions:
    """Train both agents with default settings on each task, and print medians over seeds."""

    tasks: tuple[str, ...] = TASKS
    files: Path | None = None
    """A directory of .POMDP files to add, each at a horizon of 40, but hallway2 at 50."""
    agents: tuple[str, ...] = AGENT_KINDS
    seeds: int = 4
    first_seed: int = 0
    steps: float | None = None
    """Environment steps per seed. By default the preset's."""
    outside_seeds: int = 0
    """Seeds of the outside PPO, on the same device. It is installed into the output directory."""
    out: Path = Path("runs/suite")

    def __post_init__(self) -> None:
        validate_number("seeds", self.seeds, int, 1)
        check_input(self.tasks or self.files, "--tasks is empty; expected a task, or --files")
        check_input(self.agents, "--agents is empty; expected at least one agent")


def measure_learning_curve(
    task_spec: str, agent_spec: str, options: SuiteOptions, executor: Executor
) -> dict[str, Any]:
    """Train one agent. Return each seed's final score, and its return against one seed's time."""
    task, config = resolve_condition(task_spec, "fast", agent_spec, steps=options.steps)
    update_count = config.settings.count_updates(task.horizon)
    trainer = make_trainer(task, config, executor.batched)
    executor = executor.limit_group_size(estimate_memory_footprint(trainer).peak_device_bytes)
    seeds = options.first_seed + np.arange(options.seeds)
    trainers, clock = stack_trees([trainer] * len(seeds)), select_clock()
    # A CPU's time is summed over the seeds, whereas a GPU trains them all at once.
    seeds_in_sequence = 1 if executor.batched else len(seeds)

    start_time = clock()
    states = init_seeds(executor, trainers, seeds)
    train_seeds(executor, trainers, states, 0, 0)
    compile_seconds, seconds, returns = clock() - start_time, [], []
    schedule = make_quadratic_schedule(update_count, _CURVE_POINT_COUNT).tolist()
    for start, stop in itertools.pairwise(schedule):
        start_time = clock()
        states, _ = train_seeds(executor, trainers, states, start, stop)
        seconds.append((clock() - start_time) / seeds_in_sequence)
        agents = copy_to_host(LearnedAgent(trainer.network, states.params, states.scales))
        step_count = DEFAULT_EVAL_STEPS if stop == update_count else 1
        metrics = evaluate_agents(task, agents, seeds, step_count, executor, update_count - stop)
        returns.append(metrics.total_return)
    return {
        "steps": update_count * config.settings.count_steps_per_update(task.horizon),
        "compile_seconds": compile_seconds,
        "seconds": np.cumsum(seconds).tolist(),
        "total_return": np.transpose(returns).tolist(),
        "score": task.reference_returns.compute_score(metrics.returns).tolist(),
        "regret": (task.reference_returns.value - metrics.returns).tolist(),
    }


def find_seconds_to_return(
    target: float, seconds: Sequence[float], returns: Sequence[float | None]
) -> float:
    """Return the first of `seconds` at which `returns` reaches `target`, or infinity."""
    reached = np.array(returns, float) >= target - _RETURN_TOLERANCE * abs(target)
    return float(np.where(reached, seconds, np.inf).min())


def _load_or_measure(
    path: Path, measure: Callable[..., LearningCurve], *args: Any
) -> LearningCurve:
    """Return the curve cached at `path`, after writing `measure(*args)` there if it is missing."""
    if not path.exists():
        text = json.dumps(measure(*args))
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text)
    return json.loads(path.read_text())


def _get_task_label(spec: str) -> str:
    """Return `spec`, or for a .POMDP file its name without the suffix."""
    return Path(spec).stem if ".pomdp" in spec.lower() else spec


def _list_task_specs(options: SuiteOptions) -> list[str]:
    files = sorted(options.files.glob("*.pomdp", case_sensitive=False)) if options.files else []
    check_input(files or not options.files, f"--files {options.files} has no .POMDP files")
    horizons = (_FILE_HORIZON_OVERRIDES.get(file.stem, _FILE_HORIZON) for file in files)
    file_specs = [f"{file}:horizon={n}" for file, n in zip(files, horizons, strict=True)]
    return [*options.tasks, *file_specs]


def _format_agent_cells(curve: LearningCurve) -> list[str]:
    scores = np.array(curve["score"])
    final_return = np.median(np.array(curve["total_return"])[:, -1])
    score = "" if np.isnan(scores).all() else f"{np.median(scores):.3f} ({scores.min():.3f})"
    return [score, f"{final_return:.3g}", f"{curve['seconds'][-1]:.0f}"]


def _format_comparison_cells(
    ppo_curves: Sequence[LearningCurve], agent_curves: Sequence[LearningCurve]
) -> list[str]:
    """Return the outside PPO's final return, and each learner's time to reach it and to compile."""
    final_returns = [curve["total_return"][-_FINAL_POINT_COUNT:] for curve in ppo_curves]
    target = float(np.median(np.nanmean(np.array(final_returns, float), 1)))
    find_seconds = functools.partial(find_seconds_to_return, target)
    ppo_total = np.median([curve["seconds"][-1] for curve in ppo_curves])
    ppo_seconds = [find_seconds(curve["seconds"], curve["total_return"]) for curve in ppo_curves]
    agent_seconds = [
        np.median([find_seconds(curve["seconds"], returns) for returns in curve["total_return"]])
        for curve in agent_curves
    ]
    compile_seconds = [curve["compile_seconds"] for curve in (ppo_curves[0], *agent_curves)]
    values = target, ppo_total, np.median(ppo_seconds), *agent_seconds, *compile_seconds
    return [f"{value:.3g}" for value in values]


def _print_tables(
    agents: Sequence[str], rows: Sequence[list[str]], comparison_rows: Sequence[list[str]]
) -> None:
    measures = "score (worst)", "total return", "seconds"
    columns = [f"{agent} {measure}" for agent in agents for measure in measures]
    print_table(["task", "steps", *columns], rows)
    if comparison_rows:
        ppo_columns = "outside return", "its seconds", "to first reach it"
        agent_columns = [f"{agent} reaches it" for agent in agents]
        compile_columns = [f"{agent} compiles" for agent in ("outside", *agents)]
        print_table(["task", *ppo_columns, *agent_columns, *compile_columns], comparison_rows)


def run_benchmark(args: Sequence[str]) -> None:
    """Run the benchmark with the command-line arguments `args`."""
    options = parse_options(SuiteOptions, args, "python -m benchmarks.suite")
    specs, executor = _list_task_specs(options), detect_executor()
    suffix = f"seeds-{options.first_seed}+{options.seeds}"
    if options.steps:
        suffix += f"-{options.steps}"
    measure_agent = functools.partial(measure_learning_curve, options=options, executor=executor)
    measure_ppo = functools.partial(train_outside_ppo, install_directory=options.out / "pobax")
    enable_compilation_cache()
    rows, comparison_rows = [], []
    with limit_blas_threads(), open_progress_bar() as show_progress:
        for spec in specs:
            label = _get_task_label(spec)
            directory = options.out / re.sub(r"\W+", "-", label)
            curves = [
                _load_or_measure(directory / f"{agent}-{suffix}.json", measure_agent, spec, agent)
                for agent in options.agents
            ]
            cells = itertools.chain.from_iterable(map(_format_agent_cells, curves))
            rows.append([label, f"{curves[0]['steps'] / 1e6:.1f}M", *cells])
            if options.outside_seeds and label in OUTSIDE_PPO_TASKS:
                ppo_curves = [
                    _load_or_measure(directory / f"outside-{seed}.json", measure_ppo, spec, seed)
                    for seed in range(options.outside_seeds)
                ]
                comparison_rows.append([label, *_format_comparison_cells(ppo_curves, curves)])
            show_progress(len(rows) / len(specs), "of the tasks")
    _print_tables(options.agents, rows, comparison_rows)


if __name__ == "__main__":
    run_with_error_handling(run_benchmark, sys.argv[1:])
