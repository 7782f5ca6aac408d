"""Clocks, agent configuration and result printing that the training benchmarks share."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from pcmeta.backend.compile_options import Effort, Workload, select_effort
from pcmeta.backend.executors import Executor
from pcmeta.cli.printing import print_table
from pcmeta.config.agents import AgentConfig
from pcmeta.config.presets import resolve_settings
from pcmeta.runner.request import SweepRequest
from pcmeta.tasks import Task, make_task


def time_call(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """Return the wall time of `function(*args)` in seconds, and its result, once that is ready."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return time.perf_counter() - start, result


def select_clock() -> Callable[[], float]:
    """Return the clock of one seed's cost: CPU time on a CPU, and wall time on a GPU."""
    return time.process_time if jax.default_backend() == "cpu" else time.perf_counter


def resolve_condition(
    task_spec: str, preset: str, agent_spec: str, **settings: Any
) -> tuple[Task, AgentConfig]:
    """Return a task, and the agent configuration that a sweep would train on it.

    Args:
        task_spec: A task, as `make_task` takes it.
        preset: `fast` or `paper`.
        agent_spec: An agent, as `--agents` takes it.
        **settings: Overrides of the preset. Those that are None are ignored.
    """
    overrides = {name: value for name, value in settings.items() if value is not None}
    request = SweepRequest.from_options(
        tasks=task_spec, agents=agent_spec, seeds=1, preset=preset, **overrides
    )
    task, agent = make_task(task_spec), request.agents[0].resolve_import()
    resolved = resolve_settings(preset, task, agent.kind, {**request.settings, **agent.options})
    return task, AgentConfig(agent.kind, resolved, agent.losses)


def select_sweep_effort(task: Task, agent: AgentConfig) -> Effort:
    """Return the effort with which a sweep would compile the training of `agent` on `task`."""
    update_count = agent.settings.count_updates(task.horizon)
    step_count = update_count * agent.settings.count_steps_per_update(task.horizon)
    return select_effort(Workload.TRAINING, step_count, update_count=update_count)


def print_results(
    executor: Executor,
    summary: Mapping[str, float],
    rows: Sequence[Mapping[str, Any]],
    format_row: Callable[[Mapping[str, Any]], dict[str, str]] | None,
) -> None:
    """Print a benchmark's results with the hardware and the JAX version.

    Args:
        executor: Where the benchmark ran.
        summary: Figures that hold for all rows, by name.
        rows: One result for each case.
        format_row: Maps a row to its cells in a Markdown table. None prints one JSON object.
    """
    if format_row is None:
        environment = {"device": str(executor), "jax": jax.__version__}
        print(json.dumps({**environment, **summary, "results": rows}))
        return
    figures = (f"{name.replace('_', ' ')} {value:,.1f}" for name, value in summary.items())
    print(executor, f"jax {jax.__version__}", *figures, sep=", ")
    print_table(list(format_row(rows[0])), (list(format_row(row).values()) for row in rows))
