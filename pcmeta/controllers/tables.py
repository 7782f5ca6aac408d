"""Extraction of controllers from all of a run's agents, and the tables of the results."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import pandas as pd

from pcmeta.agents.learned import detect_divergence
from pcmeta.backend import resources
from pcmeta.config.run_config import Condition
from pcmeta.controllers.bayes_states import LabelledHistories, StateMetrics
from pcmeta.controllers.belief_mdp import BeliefMDP
from pcmeta.controllers.extraction import ControllerCandidate, ControllerExtractor, ExtractedMachine
from pcmeta.controllers.signals import NotFiniteError
from pcmeta.errors import check_input
from pcmeta.storage.runs import Run
from pcmeta.utils.blas import limit_blas_threads
from pcmeta.utils.pytrees import index_tree

BAYES_AGENT_NAME = "bayes"  # in the `agent` column; its rows have no seed

_MAX_THREAD_COUNT = 3  # About a third of the work holds the GIL.

# The columns of the CSV files. They are a file format, independent of field names in the code.
_KEY_COLUMNS = ["task", "agent", "seed"]
_CONTROLLER_COLUMNS = ["nodes", "agreement", "value", "score"]
_COMPARISON_COLUMNS = ["bayes_nodes", "equivalent", "bayes_score", "exact"]
_DIVERGENCE_COLUMNS = [
    "parting_history",
    "parting_action",
    "parting_best",
    "parting_chance",
    "parting_cost",
]
_STATE_METRIC_COLUMNS = ["sufficiency", "minimality", "reward_r2"]
_BELIEF_MDP_COLUMNS = ["beliefs", "classes", "steps"]
_TABLE_COLUMNS = {
    "machines": [*_KEY_COLUMNS, *_CONTROLLER_COLUMNS, *_COMPARISON_COLUMNS, *_DIVERGENCE_COLUMNS],
    "machine_sizes": [*_KEY_COLUMNS, *_CONTROLLER_COLUMNS],
    "bayes_states": [*_KEY_COLUMNS, "stage", "state", *_STATE_METRIC_COLUMNS, *_BELIEF_MDP_COLUMNS],
}
_NULLABLE_DTYPES = {
    "seed": "Int64",
    "nodes": "Int64",
    "bayes_nodes": "Int64",
    "equivalent": "boolean",
}

Row = dict[str, Any]


class RunMachines(NamedTuple):
    """The result of `extract_run_machines`.

    Attributes:
        tables: The tables, by the stem of their CSV file.
        machines: Each controller, by task, agent and seed.
        bayes: The Bayes agent's controller, by task.
        left_out: A phrase for each omitted result, to follow "Left out:".
    """

    tables: dict[str, pd.DataFrame]
    machines: dict[tuple[str, str, int], ExtractedMachine]
    bayes: dict[str, ExtractedMachine]
    left_out: list[str]


@jax.enable_x64(False)  # Agents run in float32, as in training, whatever the caller's setting.
def extract_run_machines(
    run: Run, max_nodes: int, tolerance: float, on_progress: Callable[[float], None]
) -> RunMachines:
    """Extract a controller from every trained seed of a run, on each of its finite tasks.

    Args:
        run: The run.
        max_nodes: The maximum number of nodes in a controller.
        tolerance: The loss of agreement that is accepted for a smaller controller.
        on_progress: Called with the completed fraction of the work, from 0 to 1.

    Raises:
        PcmetaError: If no task is finite, or no finite task has a trained agent.
    """
    collector, errors = _MachineCollector(run, on_progress), []
    with limit_blas_threads():
        for name in run.config.tasks:
            try:
                collector.add_task(name, ControllerExtractor(run.task(name), max_nodes, tolerance))
            except NotFiniteError as error:
                errors.append(str(error))
                collector.left_out.append(f"a task that is not finite: {error}.")
    check_input(
        len(errors) < len(run.config.tasks),
        f"a finite-state controller needs a finite task, but {'; and '.join(errors)}",
    )
    check_input(
        collector.machines,
        f"{run.path} has no trained, non-diverged seed on a finite task; expected at least one",
    )
    tables = {
        name: _make_table(collector.rows[name], columns) for name, columns in _TABLE_COLUMNS.items()
    }
    return RunMachines(tables, collector.machines, collector.bayes_machines, collector.left_out)


def select_median_machines(machines: pd.DataFrame) -> pd.DataFrame:
    """Return the row of the table `machines` with the median value, for each task and agent."""
    groups = machines.dropna(subset="nodes").groupby(["task", "agent"], sort=False)
    return machines.loc[
        [rows.sort_values(["value", "nodes"]).index[len(rows) // 2] for _, rows in groups]
    ]


def format_summary_tables(tables: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Summarize `RunMachines.tables` over seeds, and return the non-empty text tables by title."""
    machines = tables["machines"].dropna(subset="nodes")
    summaries = {
        "Machines": _summarize_machines(machines),
        "First suboptimal action of the median machine": _summarize_divergences(machines),
        "States against the minimal Bayes state": _summarize_states(tables["bayes_states"]),
    }
    return {
        title: table.reset_index().astype(str) for title, table in summaries.items() if len(table)
    }


class _SeedResult(NamedTuple):
    machine: ExtractedMachine
    state_metrics: dict[str, dict[str, StateMetrics]]  # by training stage and view


class _MachineCollector:
    """Extracts the controllers of a run, one task at a time, and accumulates the table rows."""

    def __init__(self, run: Run, on_progress: Callable[[float], None]) -> None:
        self._run = run
        self._on_progress = on_progress
        self.rows: dict[str, list[Row]] = {name: [] for name in _TABLE_COLUMNS}
        self.machines: dict[tuple[str, str, int], ExtractedMachine] = {}
        self.bayes_machines: dict[str, ExtractedMachine] = {}
        self.left_out: list[str] = []

    def add_task(self, name: str, extractor: ControllerExtractor) -> None:
        """Add the Bayes agent and all trained agents of the task `name`."""
        keys = {"task": name, "agent": BAYES_AGENT_NAME}
        if extractor.bayes_machine:
            self.bayes_machines[name] = extractor.bayes_machine
            self._add_size_rows(keys, extractor.bayes_machine)
        histories = None
        if extractor.belief_mdp:
            histories = LabelledHistories(extractor.task, extractor.belief_mdp)
            belief_metrics = histories.compute_metrics(extractor.task.bayes_agent())["full"]
            self._add_state_rows(keys, extractor.belief_mdp, {"belief": belief_metrics})
        self.left_out += _describe_omissions(name, extractor)
        for condition in self._run.config.conditions:
            if condition.task == name:
                self._add_condition(condition, extractor, histories)

    def _add_condition(
        self,
        condition: Condition,
        extractor: ControllerExtractor,
        histories: LabelledHistories | None,
    ) -> None:
        run = self._run
        saved_updates = run.get_saved_updates(condition)
        if saved_updates != condition.update_count:
            self.left_out.append(
                f"the rest of the unfinished training of {condition.agent} on {condition.task}: "
                f"{saved_updates or 0:,} of {condition.update_count:,} updates are saved."
            )
        if not saved_updates:
            return
        agents_by_stage = {
            stage: run.agent(condition.task, condition.agent, stage=stage)
            for stage in ("untrained", "trained")
        }
        has_diverged, seeds = detect_divergence(agents_by_stage["trained"]), run.seeds.tolist()

        @jax.enable_x64(False)  # The setting is thread-local.
        def analyze_seed(index: int) -> _SeedResult | None:
            if has_diverged[index]:
                return None
            agents = index_tree(agents_by_stage, index)
            state_metrics = {
                stage: histories.compute_metrics(agents[stage])
                for stage in agents_by_stage
                if histories
            }
            machine = extractor.extract_machine(agents["trained"], seeds[index])
            return _SeedResult(machine, state_metrics)

        conditions = run.config.conditions
        with ThreadPoolExecutor(min(resources.get_core_count(), _MAX_THREAD_COUNT)) as pool:
            for index, result in enumerate(pool.map(analyze_seed, range(len(seeds)))):
                self._add_seed(condition, seeds[index], extractor, result)
                completed_conditions = conditions.index(condition) + (index + 1) / len(seeds)
                self._on_progress(completed_conditions / len(conditions))

    def _add_seed(
        self,
        condition: Condition,
        seed: int,
        extractor: ControllerExtractor,
        result: _SeedResult | None,
    ) -> None:
        """Add the rows of one seed. `result` is None if its training diverged."""
        task, agent = condition.task, condition.agent
        keys = {"task": task, "agent": agent, "seed": seed}
        if result is None:
            self.rows["machines"].append(keys)
            self.left_out.append(f"seed {seed} of {agent} on {task}, which diverged.")
            return
        self.machines[task, agent, seed] = result.machine
        self.rows["machines"].append(
            keys | _make_machine_row(result.machine, extractor.bayes_machine)
        )
        self._add_size_rows(keys, result.machine)
        if extractor.belief_mdp:
            for stage, metrics in result.state_metrics.items():
                self._add_state_rows(keys | {"stage": stage}, extractor.belief_mdp, metrics)

    def _add_size_rows(self, keys: Row, machine: ExtractedMachine) -> None:
        self.rows["machine_sizes"] += [keys | _make_controller_row(size) for size in machine.sizes]

    def _add_state_rows(
        self, keys: Row, belief_mdp: BeliefMDP, metrics_by_view: dict[str, StateMetrics]
    ) -> None:
        self.rows["bayes_states"] += [
            {
                **keys,
                "state": view,
                "sufficiency": metrics.sufficiency,
                "minimality": metrics.minimality,
                "reward_r2": metrics.reward_r2,
                "beliefs": belief_mdp.belief_count,
                "classes": belief_mdp.classes.max() + 1,
                "steps": belief_mdp.step_count,
            }
            for view, metrics in metrics_by_view.items()
        ]


def _make_controller_row(result: ControllerCandidate | ExtractedMachine) -> Row:
    return {
        "nodes": result.controller.node_count,
        "agreement": result.agreement,
        "value": result.value,
        "score": result.score,
    }


def _make_machine_row(machine: ExtractedMachine, bayes: ExtractedMachine | None) -> Row:
    row = _make_controller_row(machine) | {"equivalent": machine.equivalent, "exact": machine.exact}
    if bayes:
        row |= {"bayes_nodes": bayes.controller.node_count, "bayes_score": bayes.score}
    if divergence := machine.parting:
        row |= {
            "parting_history": divergence.history,
            "parting_action": divergence.action,
            "parting_best": divergence.optimal_action,
            "parting_chance": divergence.probability,
            "parting_cost": divergence.cost,
        }
    return row


def _make_table(rows: list[Row], columns: list[str]) -> pd.DataFrame:
    dtypes = {name: dtype for name, dtype in _NULLABLE_DTYPES.items() if name in columns}
    return pd.DataFrame(rows, columns=columns).astype(dtypes)


def _describe_omissions(name: str, extractor: ControllerExtractor) -> list[str]:
    """Return a phrase for each result that cannot be computed on the task `name`."""
    task, belief_mdp = extractor.task, extractor.belief_mdp
    if not task.has_reference:
        return [f"scores, exact values and Bayes states on {name}, which has no Bayes reference."]
    omissions = []
    if extractor.reference_returns.kind == "not optimal":
        omissions.append(f"equivalence on {name}, whose reference is not optimal.")
    if belief_mdp is None:
        omissions.append(
            f"first suboptimal actions and Bayes states on {name}, "
            "whose reference does not list every outcome."
        )
    elif belief_mdp.step_count < task.horizon:
        omissions.append(
            f"the Bayes states of {name} past its first {belief_mdp.step_count} of "
            f"{task.horizon:,} steps, which are too many to enumerate."
        )
    if extractor.model is None:
        omissions.append(f"exact values and equivalence on {name}; its values are from simulation.")
    return omissions


def _summarize_machines(machines: pd.DataFrame) -> pd.DataFrame:
    groups = machines.groupby(["task", "agent"], sort=False)
    medians = groups[[*_CONTROLLER_COLUMNS, "bayes_nodes", "bayes_score"]].median().astype(float)
    format_specs = {"agreement": ".3f", "value": ".6f", "score": ".4f", "bayes_score": ".4f"}
    summary = _format_cells(medians, format_specs)
    summary["equivalent"] = groups.equivalent.agg(
        lambda flags: f"{flags.sum()} of {flags.count()}" if flags.count() else "–"
    )
    return summary


def _summarize_divergences(machines: pd.DataFrame) -> pd.DataFrame:
    rows = select_median_machines(machines).dropna(subset="parting_history")
    divergences = rows.set_index(_KEY_COLUMNS)[_DIVERGENCE_COLUMNS]
    divergences = divergences.rename(columns=lambda name: name.removeprefix("parting_"))
    return _format_cells(divergences, {"chance": ".3g", "cost": ".3g"})


def _summarize_states(bayes_states: pd.DataFrame) -> pd.DataFrame:
    rows = bayes_states.query("state in ['belief', 'paper']").fillna({"stage": "–"})
    groups = rows.groupby(["task", "classes", "agent", "stage"], sort=False)
    medians = groups[_STATE_METRIC_COLUMNS].median()
    return _format_cells(medians, dict.fromkeys(_STATE_METRIC_COLUMNS, ".3f"))


def _format_cells(table: pd.DataFrame, format_specs: dict[str, str]) -> pd.DataFrame:
    """Convert the cells of `table` to text, with "–" for missing values and "g" by default."""

    def format_cell(cell: Any, column: str) -> str:
        if isinstance(cell, str):
            return cell
        return "–" if pd.isna(cell) else format(cell, format_specs.get(column, "g"))

    return table.assign(
        **{name: [format_cell(cell, name) for cell in table[name]] for name in table}
    )
