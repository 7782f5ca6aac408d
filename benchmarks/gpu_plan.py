"""Compile a sweep's programs and the mapper for a GPU that need not be present, and count them.

Nothing is executed, so this gives operation counts, bytes and compile times, but no run time.
"""

import dataclasses
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

jax.config.update("jax_platforms", "cpu")  # before gymnax starts JAX, which would look for a GPU
jax.config.update("jax_enable_compilation_cache", False)  # a cached program dumps nothing

import numpy as np
import tyro
from jaxtyping import PyTree

from benchmarks.gpu_models import GPU_MODELS
from benchmarks.recorded_counts import CASE_FIELDS, PlanRow, find_regressions, read_recorded_counts
from benchmarks.thunks import OperationCounts, Thunk, count_operations, find_loops, parse_thunks
from benchmarks.timing import resolve_condition, select_sweep_effort
from pcmeta.agents.learned import LearnedAgent
from pcmeta.backend.compile_options import Effort
from pcmeta.backend.dry_run import DryRunExecutor, LoweredProgram
from pcmeta.backend.executors import DeviceExecutor, Executor, get_peak_memory
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.parsing import parse_options
from pcmeta.cli.printing import print_table
from pcmeta.config.agents import AGENT_KINDS, AgentConfig
from pcmeta.errors import check_input
from pcmeta.evaluation.histories import TEST_EPISODE_COUNT, TRAIN_EPISODE_COUNT
from pcmeta.evaluation.returns import evaluate_agents
from pcmeta.similarity.mappers import MAPPERS, Mapper, map_states
from pcmeta.tasks import Task
from pcmeta.training.algorithms import make_trainer
from pcmeta.training.execution import SeedTraining, UpdateRange, init_seeds, run_update_range
from pcmeta.training.loop import get_block_length
from pcmeta.utils.pytrees import stack_trees

_MAPPER_HORIZON = 40
_MAPPER_STATE_SIZE = 16


@dataclasses.dataclass(frozen=True)
class GpuPlanOptions:
    """Compile for every combination of the values given, and count kernels, launches and waits."""

    cards: tuple[Literal["4090", "3090", "5090", "h100"], ...] = ("4090", "3090", "5090", "h100")
    tasks: tuple[str, ...] = ("bernoulli", "oracle")
    agents: tuple[str, ...] = AGENT_KINDS
    presets: tuple[Literal["fast", "paper"], ...] = ("fast",)
    seeds: int = 32
    episodes: int | None = None
    """The batch size. By default the preset's."""
    steps: float | None = None
    """Environment steps per seed, which decide how far scans unroll. By default the preset's."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print a JSON list instead of the table."""
    check: Path | None = None
    """A file with the output of --json. Fail if any count is higher than there."""

    def __post_init__(self) -> None:
        for name in ("cards", "tasks", "agents", "presets"):
            check_input(getattr(self, name), f"--{name} is empty; expected at least one value")


class ProgramPlan(NamedTuple):
    """One compiled program: its thunks, its peak memory, and the CPU time to trace and compile."""

    thunks: list[Thunk]
    peak_bytes: int
    compile_seconds: float = 0.0


class _MapperInputs(NamedTuple):
    """NumPy arrays for all seeds, of which `Executor.map` passes one traced row."""

    seed: Any
    train_states: Any
    mask: Any
    test_states: Any


class GpuCompiler:
    """Compiles programs for `device`. As in a sweep, a repeated program is compiled once."""

    def __init__(self, device: Any) -> None:
        self._executor = DeviceExecutor((device,))
        self._plans_by_text: dict[str, ProgramPlan] = {}

    def plan_programs[Result](
        self, function: Callable[[Executor], Result], effort: Effort = Effort.MEDIUM
    ) -> tuple[list[ProgramPlan], Result]:
        """Compile what `function` maps on its executor. Return the plans and its dry-run result."""
        plans, start = [], get_cpu_seconds()

        def add_plan(program: LoweredProgram) -> None:
            nonlocal start
            text = program.lowered.as_text()
            if text not in self._plans_by_text:
                self._plans_by_text[text] = _compile_program(program)
            seconds = get_cpu_seconds() - start
            plans.append(self._plans_by_text[text]._replace(compile_seconds=seconds))
            start = get_cpu_seconds()

        return plans, function(DryRunExecutor(self._executor.with_options(effort=effort), add_plan))


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children, such as ptxas."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _compile_program(program: LoweredProgram) -> ProgramPlan:
    with tempfile.TemporaryDirectory() as directory:
        compiled = program.compile({"xla_dump_to": directory})
        sequence = _read_last_dump(directory, "thunk_sequence")
        metadata = _read_last_dump(directory, "thunk_metadata")
    hlo_text = compiled.as_text()
    assert hlo_text is not None
    return ProgramPlan(parse_thunks(sequence, metadata, hlo_text), get_peak_memory(compiled))


def _read_last_dump(directory: str, name: str) -> str:
    """Return the last dump of `name`. XLA dumps thunks again after grouping them into graphs."""
    files = sorted(Path(directory).glob(f"*.{name}*.txt"))
    check_input(files, f"XLA of jax {jax.__version__} dumped no {name}")
    return files[-1].read_text()


def _summarize_plans(plans: Sequence[ProgramPlan]) -> PlanRow:
    """Return the totals of programs that run in sequence."""
    return count_operations(thunk for plan in plans for thunk in plan.thunks)._asdict() | {
        "peak_bytes": max(plan.peak_bytes for plan in plans),
        "compile_seconds": round(sum(plan.compile_seconds for plan in plans), 1),
    }


def plan_training(compiler: GpuCompiler, training: SeedTraining, effort: Effort) -> PlanRow:
    """Return the counts of one update, and under `block` the overhead of a block of updates."""
    block_length = get_block_length(training.trainer)
    (plan,), _ = compiler.plan_programs(
        lambda executor: executor.map(run_update_range, UpdateRange(0, 0), training), effort
    )
    (block_loop,) = find_loops(plan.thunks)
    block_counts = block_loop.count_operations()
    # XLA removes a loop of one trip, and the block's counts are then those of its one update.
    update_loops = (loop for loop in find_loops(block_loop.body) if loop.trip_count == block_length)
    update_loop = next(update_loops, None)
    update_counts = count_operations(update_loop.body) if update_loop else block_counts
    overhead = OperationCounts.from_sum([block_counts, update_counts.multiply_by(-block_length)])
    block = {"updates": block_length, **overhead._asdict()}
    return _summarize_plans([plan]) | update_counts._asdict() | {"block": block}


def plan_condition(
    compiler: GpuCompiler, task: Task, agent: AgentConfig, seed_count: int
) -> PlanRow:
    """Plan the initialisation, the training, and the evaluation of one batch of episodes."""
    trainer, seeds = make_trainer(task, agent, batched=True), np.arange(seed_count)
    trainers, effort = stack_trees([trainer] * seed_count), select_sweep_effort(task, agent)
    init_plans, states = compiler.plan_programs(
        lambda executor: init_seeds(executor, trainers, seeds)
    )
    training = plan_training(compiler, SeedTraining(trainers, states), effort)
    agents = LearnedAgent(trainer.network, states.params, states.scales)
    evaluation_plans, _ = compiler.plan_programs(
        lambda executor: evaluate_agents(task, agents, seeds, 1, executor)
    )
    return {
        "effort": effort.value,
        **training,
        "initialisation": _summarize_plans(init_plans),
        "evaluation": _summarize_plans(evaluation_plans),
    }


def plan_mapper(compiler: GpuCompiler, seed_count: int) -> PlanRow:
    """Plan one fit of the `fast` mapper for each of `seed_count` seeds."""

    def fit_mapper(mapper: Mapper, inputs: _MapperInputs) -> PyTree:
        key, states = jax.random.key(inputs.seed), inputs.train_states
        return map_states(key, states, -states, inputs.mask, inputs.test_states, mapper)

    def make_zeros(*shape: int) -> np.ndarray:
        return np.broadcast_to(np.float32(0), (seed_count, _MAPPER_HORIZON, *shape))

    inputs = _MapperInputs(
        seed=np.arange(seed_count),
        train_states=make_zeros(TRAIN_EPISODE_COUNT, _MAPPER_STATE_SIZE),
        mask=make_zeros(TRAIN_EPISODE_COUNT),
        test_states=make_zeros(TEST_EPISODE_COUNT, _MAPPER_STATE_SIZE),
    )
    plans, _ = compiler.plan_programs(
        lambda executor: executor.map(fit_mapper, MAPPERS["fast"], inputs)
    )
    return _summarize_plans(plans)


def generate_rows(options: GpuPlanOptions) -> Iterator[PlanRow]:
    """Yield the counts for each card, task, agent and preset of `options`."""
    cases = list(itertools.product(options.tasks, options.agents, options.presets))
    conditions = [
        resolve_condition(task, preset, agent, episodes=options.episodes, steps=options.steps)
        for task, agent, preset in cases
    ]
    for card in options.cards:
        model = GPU_MODELS[card]
        compiler = GpuCompiler(model.make_compile_only_device())
        mapper = plan_mapper(compiler, options.seeds)
        for case, condition in zip(cases, conditions, strict=True):
            labels = dict(zip(CASE_FIELDS, (model.name, *case), strict=True))
            yield labels | plan_condition(compiler, *condition, options.seeds) | {"mapper": mapper}


def _get_compile_seconds(row: PlanRow) -> list[float]:
    """Return the times of a sweep's programs: initialisation, training and evaluation."""
    return [part["compile_seconds"] for part in (row["initialisation"], row, row["evaluation"])]


def _format_row(row: PlanRow) -> dict[str, str]:
    def format_counts(part: Mapping[str, int]) -> str:
        return " / ".join(f"{part[name]:,}" for name in OperationCounts._fields)

    return {name: row[name] for name in CASE_FIELDS} | {
        "effort": row["effort"],
        "update": format_counts(row),
        "block": f"{format_counts(row['block'])} in {row['block']['updates']}",
        **{part: format_counts(row[part]) for part in ("evaluation", "mapper")},
        "peak MB": " / ".join(
            f"{part['peak_bytes'] / 1e6:,.0f}" for part in (row, row["evaluation"], row["mapper"])
        ),
        "compile, CPU s": " + ".join(f"{seconds:.0f}" for seconds in _get_compile_seconds(row)),
    }


def run_benchmark(args: Sequence[str]) -> None:
    """Run the benchmark with the command-line arguments `args`."""
    options = parse_options(GpuPlanOptions, args, "python -m benchmarks.gpu_plan")
    recorded = read_recorded_counts(options.check) if options.check else None
    rows = list(generate_rows(options))
    if options.json:
        print(json.dumps(rows, indent=1))
    else:
        print(f"jax {jax.__version__}, {options.seeds} seeds: kernels / host launches / host waits")
        print_table(list(_format_row(rows[0])), (list(_format_row(row).values()) for row in rows))
        total_seconds = sum(sum(_get_compile_seconds(row)) for row in rows)
        print(f"Compiling initialisation + training + evaluation: {total_seconds:.0f} CPU s in all")
    regressions = [] if recorded is None else list(find_regressions(rows, recorded))
    check_input(not regressions, f"counts exceed {options.check}: {'; '.join(regressions)}")


if __name__ == "__main__":
    run_with_error_handling(run_benchmark, sys.argv[1:])
