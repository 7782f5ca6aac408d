"""Write a Markdown report on this machine's GPUs: their agreement with the CPU, and their speed."""

import contextlib
import dataclasses
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

from benchmarks.agreement import measure_discrepancies
from benchmarks.timing import resolve_condition
from pcmeta.backend import resources
from pcmeta.backend.executors import DeviceExecutor, Executor, detect_executor
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.parsing import parse_options
from pcmeta.cli.printing import print_table
from pcmeta.config.agents import AGENT_KINDS
from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input
from pcmeta.storage.directories import get_library_versions
from pcmeta.storage.outputs import resolve_output_path
from pcmeta.utils.blas import limit_blas_threads
from pcmeta.utils.files import write_atomically

_RUN = "RUN"  # the placeholder for the sweep's directory in a command
_SWEEP_MODULE = "experiments.sweep"
_OUTSIDE_PPO_COMMAND = (
    f"benchmarks.suite --tasks tmaze --seeds 1 --outside-seeds 1 --out {_RUN}-suite"
)
_AGREEMENT_SEED_COUNT = 8


@dataclasses.dataclass(frozen=True)
class ReportOptions:
    """Check the devices' results against the CPU's, time the main commands, and write a report."""

    out: Path = Path("report.md")
    minutes: float = 9.5
    """The total timeout. A command that has not ended by then is stopped, and reported as such."""
    small: tyro.conf.FlagCreatePairsOff[bool] = False
    """Use tiny sizes, as a smoke test. The times are then meaningless."""
    outside_ppo: tyro.conf.FlagCreatePairsOff[bool] = False
    """Also compare with pobax's recurrent PPO on the same device. pip downloads it."""


class ReportPlan(NamedTuple):
    """What the report runs.

    Attributes:
        task: The task of the agreement check.
        agents: The agents of the agreement check.
        steps: The environment steps per seed of the agreement check.
        commands: The commands to time, without their `python -m`.
    """

    task: str
    agents: Sequence[str]
    steps: int
    commands: Sequence[str]


_FULL_PLAN = ReportPlan(
    task="bernoulli",
    agents=AGENT_KINDS,
    steps=500_000,
    commands=(
        f"{_SWEEP_MODULE} --seeds 32 --out {_RUN}",
        f"experiments.figures {_RUN} --fig 3",
        "benchmarks.throughput --presets fast",
        "benchmarks.throughput --presets fast --agents rl2 --seeds 1 8 128 1024",
        "benchmarks.throughput --presets paper",
        "benchmarks.throughput --presets paper --episodes 1024",
    ),
)
_SMALL_OPTIONS = "--tasks bernoulli:horizon=3 --agents rl2 --seeds 2"
_SMALL_PLAN = ReportPlan(
    task="bernoulli:horizon=3",
    agents=["rl2"],
    steps=5000,
    commands=(
        f"{_SWEEP_MODULE} {_SMALL_OPTIONS} --steps 5000 --out {_RUN}",
        f"experiments.figures {_RUN} --fig 3",
        f"benchmarks.throughput {_SMALL_OPTIONS} 8 --presets fast --seconds 0.01",
    ),
)


class ReportSection(NamedTuple):
    """One heading of the report, with its Markdown text."""

    title: str
    text: str
    failed: bool = False


def describe_machine(executor: Executor) -> ReportSection:
    """Return the section on `executor`'s devices and on the library versions."""
    runtime = " ".join(executor.workers[0].client.platform_version.split())
    facts = {"devices": executor, "runtime": runtime, "CPU cores": resources.get_core_count()}
    if executor.device_memory:
        facts["free on each device"] = f"{executor.device_memory / 1e9:.1f} GB"
    versions = get_library_versions()
    facts |= {name: versions[name] for name in ("pcmeta", "jax", "python")}
    return ReportSection("Machine", "\n".join(f"- {name}: {fact}" for name, fact in facts.items()))


def check_agreement(plan: ReportPlan, executor: Executor) -> ReportSection:
    """Train `plan`'s agents on `executor` and on CPU threads, and return their differences."""
    seeds = np.arange(_AGREEMENT_SEED_COUNT)
    caption = f"{len(seeds)} seeds of `fast` on `{plan.task}`, for {plan.steps:,} steps."
    if not executor.batched:
        executor = DeviceExecutor(executor.workers[:1])
        caption += " There is no GPU, so its programs ran on the CPU."
    rows, failed = [], False
    for agent in plan.agents:
        task, config = resolve_condition(plan.task, "fast", agent, steps=plan.steps)
        for discrepancy in measure_discrepancies(task, config, seeds, executor):
            quantity, size, tolerance = discrepancy
            verdict = "yes" if discrepancy.is_within_tolerance else "NO"
            rows.append([agent, quantity, f"{size:.2g}", f"{tolerance:g}", verdict])
            failed |= not discrepancy.is_within_tolerance
    with contextlib.redirect_stdout(io.StringIO()) as table:
        print_table(["agent", "quantity", "difference", "tolerance", "agrees"], rows)
    return ReportSection("Against the CPU", f"{caption}\n{table.getvalue()}", failed)


def time_command(command: str, temporary_directory: Path, deadline: float) -> ReportSection:
    """Time `command` with an empty compilation cache, and a sweep again with a warm one.

    Args:
        command: The arguments after `python -m`.
        temporary_directory: Holds the runs and the caches.
        deadline: The `time.monotonic()` at which the command is stopped.
    """
    title, cache = f"`python -m {command}`", tempfile.mkdtemp(dir=temporary_directory)
    try:
        cold_seconds, stdout = _run_command(command, temporary_directory / "run", cache, deadline)
        summary = f"**{cold_seconds:.1f} s**, cold."
        if command.startswith(_SWEEP_MODULE):
            warm_seconds, _ = _run_command(command, temporary_directory / "warm", cache, deadline)
            summary += (
                f" With a warm cache **{warm_seconds:.1f} s**, "
                f"so compilation takes {cold_seconds - warm_seconds:.1f} s."
            )
    except subprocess.TimeoutExpired as error:
        text = f"Stopped after {error.timeout:.0f} s; give more --minutes."
        return ReportSection(title, text, failed=True)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2].replace(str(temporary_directory), "")
        text = f"Failed with status {error.returncode}: `{cause}`"
        return ReportSection(title, text, failed=True)
    return ReportSection(title, f"{summary}\n\n{stdout}")


def _run_command(
    command: str, run_directory: Path, cache_directory: str, deadline: float
) -> tuple[float, str]:
    """Run `command` in a new process. Return its wall time in seconds, and its stdout."""
    arguments = [word.replace(_RUN, str(run_directory)) for word in command.split()]
    start = time.monotonic()
    process = subprocess.run(
        [sys.executable, "-m", *arguments],
        capture_output=True,
        text=True,
        check=True,
        timeout=max(deadline - start, 0),
        cwd=Path(__file__).parents[1],
        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": cache_directory},
    )
    return time.monotonic() - start, process.stdout.replace(str(run_directory), _RUN)


def format_report(sections: Iterable[ReportSection]) -> str:
    """Return `sections` as one Markdown document."""
    blocks = [f"## {section.title}\n\n{section.text.strip()}" for section in sections]
    lines = "\n\n".join(["# pcmeta", *blocks]).splitlines()
    return "".join(f"{line.rstrip()}\n" for line in lines)


def run_benchmark(args: Sequence[str]) -> None:
    """Run the benchmark with the command-line arguments `args`."""
    options = parse_options(ReportOptions, args, "python -m benchmarks.report")
    deadline = time.monotonic() + 60 * validate_number("minutes", options.minutes, float, 0, 10**6)
    output_path, executor = resolve_output_path(options.out), detect_executor()
    plan, sections = _SMALL_PLAN if options.small else _FULL_PLAN, []

    def add_section(section: ReportSection) -> None:
        """Rewrite the report with `section`, so that an interruption loses only the next one."""
        sections.append(section)
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_text(format_report(sections), encoding="utf-8")
        print("failed:" if section.failed else "done:", section.title, file=sys.stderr)

    add_section(describe_machine(executor))
    with limit_blas_threads():
        add_section(check_agreement(plan, executor))
    commands = [*plan.commands, _OUTSIDE_PPO_COMMAND] if options.outside_ppo else plan.commands
    with tempfile.TemporaryDirectory() as temporary_directory:
        for command in commands:
            add_section(time_command(command, Path(temporary_directory), deadline))
    failures = [section.title for section in sections if section.failed]
    check_input(not failures, f"these sections of {options.out} failed: {', '.join(failures)}")
    print(f"The report is {options.out}")


if __name__ == "__main__":
    run_with_error_handling(run_benchmark, sys.argv[1:])
