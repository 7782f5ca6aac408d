"""`pcmeta machines`: from a run's checkpoints to its controllers' tables, figures and report."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from pcmeta.config.controllers import (
    DEFAULT_MAX_NODES,
    DEFAULT_TOLERANCE,
    validate_controller_limits,
)
from pcmeta.controllers.controller import START_NODE
from pcmeta.controllers.extraction import ExtractedMachine
from pcmeta.controllers.pruning import HIGH_AGREEMENT
from pcmeta.controllers.tables import (
    BAYES_AGENT_NAME,
    RunMachines,
    extract_run_machines,
    format_summary_tables,
    select_median_machines,
)
from pcmeta.plotting.agent_styles import assign_agent_colors
from pcmeta.plotting.controller_sizes import draw_controller_sizes
from pcmeta.plotting.controllers import ControllerDiagram, draw_controllers
from pcmeta.plotting.graph_layout import LabeledGraph
from pcmeta.reports.machines_section import write_machines_section
from pcmeta.storage.directories import lock_figures
from pcmeta.storage.runs import Run, open_run, sanitize_filename
from pcmeta.utils.csv_files import write_csv
from pcmeta.utils.files import write_atomically

_MAX_DRAWN_NODES = 32  # a larger graph is unreadable
_MAX_DRAWN_NODES_AT_LOW_AGREEMENT = 8  # the detail of a poor approximation would mean little
_EXPLANATION = (
    "A machine is a finite-state controller: each box takes an action, and each arrow is followed "
    "on seeing its observation or reward r. With no arrow for what is seen, it stays in its box. "
    "Agreement is the share of held-out episodes in which it takes every one of the agent's "
    "likeliest actions. The tables give medians over seeds, and the drawings the seed of median "
    "value.",
    "Classes are the states of the smallest belief MDP. Sufficiency is how often a state's nearest "
    "neighbour has its class, minimality the share of its variance that is not within a class, and "
    "reward_r2 how well it linearly predicts the rewards of random sequences of actions.",
)


class MachineReport(NamedTuple):
    """The result of `make_machines`.

    Attributes:
        tables: The tables by name. Each is also saved as NAME.csv.
        machines: The learned agents' controllers, by task, agent and seed.
        bayes: The Bayes agents' controllers, by task.
        figures: The paths of the PNG files. Each has a PDF beside it.
        left_out: A sentence for each thing that the results lack.
    """

    tables: dict[str, pd.DataFrame]
    machines: dict[tuple[str, str, int], ExtractedMachine]
    bayes: dict[str, ExtractedMachine]
    figures: list[Path]
    left_out: list[str]


def make_machines(
    run: Run | str | Path,
    max_nodes: int = DEFAULT_MAX_NODES,
    tolerance: float = DEFAULT_TOLERANCE,
    on_progress: Callable[[float], None] | None = None,
) -> MachineReport:
    """Extract a controller from each of a run's agents, and write the tables, figures and report.

    Tasks that are not finite are skipped.

    Args:
        run: A run, or the path of its directory.
        max_nodes: The size of the largest controller to consider.
        tolerance: The loss of agreement that is accepted in return for a smaller controller.
        on_progress: Called with the completed fraction of the agents, from 0 to 1.

    Returns:
        A named tuple: `tables`, by the names of their CSV files; `machines`, the results of
        `extract_machine` by task, agent and seed; `bayes`, the same for the Bayes agent, by task;
        `figures`, the paths of the PNG files; and `left_out`, a sentence for each omission.

    Raises:
        PcmetaError: If an argument is invalid, or the run has no finite task.
    """
    limits = validate_controller_limits(max_nodes, tolerance)
    run = open_run(run)
    with lock_figures(run.path):
        result = extract_run_machines(run, *limits, on_progress or (lambda fraction: None))
        for name, table in result.tables.items():
            write_csv(table, run.path / f"{name}.csv")
        _write_dot_files(run, result)
        figures = _write_figures(run, result)
        paragraphs = [*_EXPLANATION, *(f"Left out: {note}" for note in result.left_out)]
        write_machines_section(run, paragraphs, format_summary_tables(result.tables), figures)
    return MachineReport(result.tables, result.machines, result.bayes, figures, result.left_out)


def _write_dot_files(run: Run, result: RunMachines) -> None:
    machines = {(task, BAYES_AGENT_NAME): machine for task, machine in result.bayes.items()}
    for (task, agent, seed), machine in result.machines.items():
        machines[task, f"{sanitize_filename(agent)}-{seed}"] = machine
    for (task, name), machine in machines.items():
        path = run.get_task_directory("machines", task) / f"{name}.dot"
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(machine.controller.graphviz(), encoding="utf-8")


def _write_figures(run: Run, result: RunMachines) -> list[Path]:
    """Draw each task's controllers of median value, and the sizes. Return the PNG files' paths."""
    directory = run.path / "figures"
    colors = assign_agent_colors([*run.config.agents, BAYES_AGENT_NAME])
    names = []
    for task, rows in select_median_machines(result.tables["machines"]).groupby("task", sort=False):
        diagrams = [
            _make_diagram(agent, seed, result.machines[task, agent, seed])
            for agent, seed in zip(rows.agent, rows.seed, strict=True)
        ]
        if task in result.bayes:
            diagrams.append(_make_diagram(BAYES_AGENT_NAME, None, result.bayes[task]))
        name = f"machines-{sanitize_filename(task)}"
        draw_controllers(task, diagrams, colors, directory / name)
        names.append(name)
    draw_controller_sizes(result.tables["machine_sizes"], colors, directory / "machine-sizes")
    return [directory / f"{name}.png" for name in (*names, "machine-sizes")]


def _make_diagram(agent: str, seed: int | None, machine: ExtractedMachine) -> ControllerDiagram:
    """Describe the largest reduction of `machine` that is small enough to draw."""
    node_count = machine.controller.node_count
    has_high_agreement = machine.agreement >= HIGH_AGREEMENT
    limit = _MAX_DRAWN_NODES if has_high_agreement else _MAX_DRAWN_NODES_AT_LOW_AGREEMENT
    limit = min(limit, node_count)
    candidate = [size for size in machine.sizes if size.controller.node_count <= limit][-1]
    controller = candidate.controller
    return ControllerDiagram(
        agent=agent,
        seed=seed,
        graph=LabeledGraph(
            controller.format_node_labels(), controller.format_edge_labels(), START_NODE
        ),
        full_node_count=node_count,
        agreement=candidate.agreement,
        value=candidate.value,
        score=candidate.score,
    )
