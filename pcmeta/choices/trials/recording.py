"""Load a table of trials, and validate it against a task and its Bayes reference."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from pcmeta.choices.trials.belief_filter import filter_beliefs, make_filter_task
from pcmeta.choices.trials.episodes import EpisodeStructure, describe_episode
from pcmeta.choices.trials.mismatch import describe_mismatch, describe_reversed_rewards
from pcmeta.choices.trials.parsing import ParsedTrials, find_missed_trials
from pcmeta.choices.trials.table import TrialTable
from pcmeta.choices.trials.table_schema import TableSchema
from pcmeta.choices.trials.teacher_forcing import TrialOutputs
from pcmeta.choices.trials.undeclared_labels import require_no_undeclared_labels
from pcmeta.errors import check_input
from pcmeta.tasks import Task


class SubjectGroups(NamedTuple):
    """The subject of each trial.

    Attributes:
        indices: Each trial's index in `names`.
        names: The subjects, in order of first appearance.
    """

    indices: Int[np.ndarray, " trials"]
    names: np.ndarray


@dataclass(frozen=True)
class Recording:
    """A validated table of trials.

    Attributes:
        table: The cells of every row, including the missed trials.
        episodes: The episode and the step of every row.
        is_answered: Which rows are not missed trials.
        task: The task of the trials.
        filter_task: `task` with the horizon that `make_filter_task` selects.
        trials: The answered trials, with their steps renumbered.
        bayes_outputs: The result of `filter_beliefs` for `trials`, which `add_action_values`
            extends. It is empty if the task has no Bayes reference.
    """

    table: TrialTable
    episodes: EpisodeStructure
    is_answered: Bool[np.ndarray, " rows"]
    task: Task
    filter_task: Task
    trials: ParsedTrials
    bayes_outputs: TrialOutputs

    @classmethod
    def from_source(
        cls,
        source: str | Path | pd.DataFrame,
        task: Task,
        schema: TableSchema,
        *,
        by_subject: bool = False,
        allow_mismatch: bool = False,
    ) -> Self:
        """Read and validate a table of trials.

        Args:
            source: The table, or the path of a delimited file.
            task: The task of the trials.
            schema: The table's column names and codes.
            by_subject: Whether the caller reports per subject, so that a column of subjects must
                be declared even if the episodes are distinct without it.
            allow_mismatch: Whether to accept outcomes that are improbable on `task`. Impossible
                ones are always rejected.

        Raises:
            PcmetaError: If the table is malformed or contradicts the task.
        """
        table = TrialTable.from_source(source, schema.columns)
        episodes = EpisodeStructure.from_table(table)
        is_answered = ~find_missed_trials(table, task, schema)
        check_input(is_answered.any(), f"{table.source} has only missed trials")
        marker_columns = [marker.column for marker in schema.missed_markers]
        require_no_undeclared_labels(table, episodes, by_subject, marker_columns)

        answered_table = table.select_rows(is_answered)
        answered_episodes = episodes.select_rows(is_answered)
        trials = ParsedTrials.from_table(answered_table, answered_episodes, task, schema)
        filter_task = make_filter_task(task, int(trials.episodes.lengths.max()))
        bayes_outputs = filter_beliefs(filter_task, trials)
        _require_possible_outcomes(answered_table, task, trials, bayes_outputs)
        if not allow_mismatch:
            _require_plausible_outcomes(table, task, trials, bayes_outputs, schema)
        return cls(table, episodes, is_answered, task, filter_task, trials, bayes_outputs)

    @property
    def max_episode_length(self) -> int:
        """The number of answered trials in the longest episode."""
        return int(self.trials.episodes.step.max()) + 1

    @functools.cached_property
    def subjects(self) -> SubjectGroups:
        """The subject of each answered trial. A table without subjects has one, named "all"."""
        default_labels = np.full(len(self.trials.reward), "all", object)
        labels = self.trials.episodes.labels.get("subject", default_labels)
        return SubjectGroups(*pd.factorize(labels))


def _require_possible_outcomes(
    table: TrialTable, task: Task, trials: ParsedTrials, bayes_outputs: TrialOutputs
) -> None:
    """Reject an outcome of probability 0, and a trial that follows the end of its episode."""
    episodes = trials.episodes
    all_false = np.zeros(len(episodes.step), bool)
    is_after_end = episodes.get_previous_values(bayes_outputs.get("is_terminal", all_false), False)
    is_invalid = is_after_end | bayes_outputs.get("is_impossible", all_false)

    def describe_error(row: int) -> str:
        episode = describe_episode(table, row)
        if is_after_end[row]:
            return (
                f"{episode} ended with its previous trial; give each episode a unique name, in "
                "the column of --columns episode=NAME"
            )
        roles = ["reward", "observation"] if trials.observation.ndim == 1 else ["reward"]
        outcome = " and ".join(f"the {role} {table.format_cell(role, row)}" for role in roles)
        return (
            f"impossible outcome: on {task.name}, the action {table.format_cell('action', row)} "
            f"cannot give {outcome} at step {episodes.step[row]} of {episode}; check the task's "
            "options, and the codes of --actions, --observations and --rewards"
        )

    # An episode's later errors may be only consequences of its first.
    table.reject_rows(episodes.mask_first_per_episode(is_invalid), describe_error)


def _require_plausible_outcomes(
    table: TrialTable,
    task: Task,
    trials: ParsedTrials,
    bayes_outputs: TrialOutputs,
    schema: TableSchema,
) -> None:
    mismatch = describe_mismatch(task, trials, bayes_outputs, schema.observations)
    mismatch = mismatch or describe_reversed_rewards(task, trials, schema.rewards)
    check_input(
        not mismatch, f"{table.source}: {mismatch}. If this is intended, pass --allow-mismatch"
    )
