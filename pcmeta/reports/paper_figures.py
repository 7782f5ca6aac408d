"""Select the data of each of the paper's figures from a run's results, and have it drawn."""

from pathlib import Path

import numpy as np
import pandas as pd

from pcmeta.evaluation.histories import PLOTTED_EPISODE_COUNT
from pcmeta.plotting.checkpoint_measures import draw_checkpoint_measures
from pcmeta.plotting.dissimilarity import draw_dissimilarity
from pcmeta.plotting.learning_overview import (
    AgentStateSpace,
    TaskStateSpaces,
    draw_learning_overview,
)
from pcmeta.plotting.measures import MeasureMetadata
from pcmeta.plotting.state_mappings import (
    StateMapping,
    StateMappingRow,
    TaskStateMappings,
    draw_state_mappings,
)
from pcmeta.plotting.state_spaces import StateSample
from pcmeta.similarity.dissimilarity import DIRECTIONS, select_output_measures, select_paper_rows
from pcmeta.similarity.results import ComparisonKey, ComparisonResults
from pcmeta.storage.runs import Run
from pcmeta.tasks import Task
from pcmeta.utils.progress import track_stage

_SampleArrays = dict[str, np.ndarray]  # a value of `ComparisonResults.state_samples`


@track_stage("drawing the learning curves")
def write_learning_figure(run: Run, results: ComparisonResults, stem: Path) -> None:
    """Write Fig. 2 at `stem`: the curves of `run`, and the state spaces in `results`."""
    curves = run.curves()
    state_spaces = {
        task: _collect_state_spaces(run, results, task) for task in curves.task.unique()
    }
    draw_learning_overview(curves, state_spaces, PLOTTED_EPISODE_COUNT, stem)


@track_stage("drawing the dissimilarities")
def write_dissimilarity_figure(
    results: ComparisonResults, stem: Path, controls: bool = False
) -> None:
    """Write Fig. 3 of `results` at `stem`. With `controls`, include all states and measures."""
    table = results.table.assign(state_name=_get_state_names(results))
    if not controls:
        table = select_paper_rows(table)
    draw_dissimilarity(table, results.floor, _make_measure_metadata(table), stem, controls)


@track_stage("drawing the mapped states")
def write_mapping_figure(run: Run, results: ComparisonResults, task: str, stem: Path) -> None:
    """Write Fig. 4 or 5 at `stem`: the mapped states in `results` for one `task` of `run`."""
    rows = []
    for agent in run.config.agents:
        for stage in ("trained", "untrained"):
            arrays = _get_sample_arrays(results, task, agent, stage)
            mapping = _make_state_mapping(run.task(task), arrays) if arrays else None
            rows.append(StateMappingRow(agent, stage, mapping))
    mappings = TaskStateMappings(task, run.task(task).actions, results.table.mapper.iloc[0], rows)
    draw_state_mappings(mappings, PLOTTED_EPISODE_COUNT, stem)


@track_stage("drawing the measures over training")
def write_training_figure(checkpoint_table: pd.DataFrame, stem: Path) -> None:
    """Write the figure of `checkpoint_table`, from `tabulate_checkpoints`, at `stem`."""
    draw_checkpoint_measures(checkpoint_table, _make_measure_metadata(checkpoint_table), stem)


def _make_measure_metadata(table: pd.DataFrame) -> MeasureMetadata:
    return MeasureMetadata(DIRECTIONS, select_output_measures(table), table.mapper.iloc[0])


def _get_state_names(results: ComparisonResults) -> pd.Series:
    """Return the display name of each row's state. The `paper` view depends on the agent."""
    table = results.table
    paper_names = np.where(table.agent.isin(results.agents_with_belief), "belief", "hidden")
    return table.state.replace("pca", "PCA").where(table.state != "paper", paper_names)


def _collect_state_spaces(run: Run, results: ComparisonResults, task: str) -> TaskStateSpaces:
    bayes_sample, agent_spaces = None, []
    for agent in run.config.agents:
        # Every comparison holds the Bayes states, so they are taken from the first with results.
        untrained = _get_sample_arrays(results, task, agent, "untrained")
        if bayes_sample is None and "bayes" in untrained:
            bayes_sample = _make_bayes_sample(run.task(task), untrained)
        if trained := _get_sample_arrays(results, task, agent, "trained"):
            sample = _make_sample(trained, "agent")
            agent_spaces.append(AgentStateSpace(agent, int(trained["seed"]), sample))
        else:
            agent_spaces.append(AgentStateSpace(agent))
    return TaskStateSpaces(run.task(task).actions, bayes_sample, agent_spaces)


def _get_sample_arrays(
    results: ComparisonResults, task: str, agent: str, stage: str
) -> _SampleArrays:
    return results.state_samples.get(ComparisonKey(task, agent, stage, "paper", "bayes"), {})


def _make_state_mapping(task: Task, arrays: _SampleArrays) -> StateMapping:
    return StateMapping(
        seed=int(arrays["seed"]),
        bayes=_make_bayes_sample(task, arrays),
        agent_to_bayes=_make_sample(arrays, "agent_to_bayes"),
        agent=_make_sample(arrays, "agent"),
        bayes_to_agent=_make_sample(arrays, "bayes_to_agent"),
    )


def _make_bayes_sample(task: Task, arrays: _SampleArrays) -> StateSample:
    labels = task.bayes_agent().views()["paper"].labels
    return _make_sample(arrays, "bayes")._replace(entry_labels=labels)


def _make_sample(arrays: _SampleArrays, name: str) -> StateSample:
    return StateSample(arrays[name], arrays[f"{name}_policy"], arrays["mask"])
