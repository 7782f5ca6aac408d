"""Compare recorded neural activity with the Bayes belief and with trained agents' states."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from pcmeta.choices.agent_outputs import compute_agent_outputs
from pcmeta.choices.extrapolation import ValidityLimit, format_training_advice
from pcmeta.choices.trained_agents import TaskAndAgents
from pcmeta.choices.trials.recording import Recording
from pcmeta.choices.trials.table_schema import MissedArgument, TableSchema
from pcmeta.config.validation import validate_number
from pcmeta.errors import PcmetaError, check_input
from pcmeta.evaluation.linear_probes import compute_decoding_r2, compute_linear_cka
from pcmeta.storage.runs import Run
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree

_MIN_FOLD_COUNT = 3  # one to test on, and two to select the ridge penalty with
_MAX_FOLD_COUNT = 20
_MIN_TRIAL_COUNT = 4  # for unbiased CKA


class _SubjectActivity(NamedTuple):
    name: str
    rows: Int[np.ndarray, " trials"]  # among the answered trials
    activity: Float[np.ndarray, "trials neurons"]
    folds: Int[np.ndarray, " trials"]


class _StateSequence(NamedTuple):
    """The state of the Bayes agent, or of one seed of a trained agent, before each trial."""

    name: str
    seed: int | None
    states: np.ndarray
    limit: ValidityLimit


class _NeuralSimilarity(NamedTuple):
    """The field names are columns of the result of `compare_neurons`."""

    neurons_to_state: float = np.nan
    state_to_neurons: float = np.nan
    cka: float = np.nan
    cka_unbiased: float = np.nan


@jax.enable_x64(False)  # as in training, whatever the caller's setting
def compare_neurons(
    activity: ArrayLike,
    trials: str | Path | pd.DataFrame,
    task: str | Task | None = None,
    *,
    run: Run | str | Path | None = None,
    folds: int = 5,
    columns: Mapping[str, str | None] | None = None,
    actions: Sequence[str | float] | None = None,
    observations: Sequence[str | float] | None = None,
    rewards: Sequence[str | float] | None = None,
    missed: MissedArgument = None,
    allow_mismatch: bool = False,
) -> pd.DataFrame:
    """Compare neural activity with the Bayes belief and each agent's state before each choice.

    Args:
        activity: An array [trials, neurons], with a row for each row of `trials`. NaN marks a
            neuron that a subject lacks, or a trial to exclude.
        trials: A table, or the path of a CSV file, as for `replay`.
        task: The task of the trials, or its spec. Defaults to the run's only task.
        run: A run, or the path of its directory, whose agents are compared too.
        folds: The number of cross-validation folds. No episode is split between folds.
        columns: The table's names for its columns, such as `{"action": "choice"}`.
        actions: The table's codes for the actions, in the task's order, such as `[1, 2]`.
        observations: The table's codes for discrete observations, in the task's order.
        rewards: The table's codes for the task's rewards, in ascending order, such as `[-1, 1]`.
        missed: Codes that mark a missed trial, in addition to an action that is empty or NA.
            `"too_slow=1"` or `{"too_slow": 1}` marks trials by another column.
        allow_mismatch: Whether to accept trials whose outcomes grossly contradict the task.

    Returns:
        A row for each `subject`, `state` (`bayes` or an agent) and `seed`, with `trials`, the
        held-out R² of ridge regression in `neurons_to_state` and `state_to_neurons`, and linear
        `cka` and `cka_unbiased`. They are NaN, with a warning, for a seed whose state or policy
        fails within the subject's sessions.

    Raises:
        PcmetaError: If a trial is invalid, or a subject has too few episodes with activity.
    """
    fold_count = validate_number("folds", folds, int, _MIN_FOLD_COUNT, _MAX_FOLD_COUNT)
    schema = TableSchema.from_arguments(columns, actions, observations, rewards, missed)
    task_and_agents = TaskAndAgents.from_arguments(task, run)
    task = task_and_agents.task
    check_input(
        task.has_reference or task_and_agents.agents,
        f"{task.name} has no Bayes reference, so run must give agents to compare with",
    )
    recording = Recording.from_source(
        trials, task, schema, by_subject=True, allow_mismatch=allow_mismatch
    )
    activity = _validate_activity(activity, len(recording.is_answered))[recording.is_answered]
    subjects = list(_split_by_subject(activity, recording, fold_count))

    steps, result_rows = recording.trials.episodes.step, []
    for sequence in _iterate_state_sequences(recording, task_and_agents, allow_mismatch):
        is_valid = [steps[subject.rows].max() < sequence.limit.step_count for subject in subjects]
        if not all(is_valid):
            advice = format_training_advice(task, recording.max_episode_length)
            warnings.warn(
                f"{sequence.name} at seed {sequence.seed} has no results for "
                f"{is_valid.count(False)} of {len(subjects)} subjects: {sequence.limit.cause}; "
                + advice,
                stacklevel=3,
            )
        for subject, is_subject_valid in zip(subjects, is_valid, strict=True):
            similarity = _NeuralSimilarity()
            if is_subject_valid:
                similarity = _compute_similarity(subject, sequence.states[subject.rows])
            labels = {"subject": subject.name, "state": sequence.name, "seed": sequence.seed}
            result_rows.append(labels | {"trials": len(subject.rows)} | similarity._asdict())
    return pd.DataFrame(result_rows).astype({"seed": "Int64"})


def _validate_activity(activity: Any, row_count: int) -> Float[np.ndarray, "rows neurons"]:
    try:
        values = np.asarray(activity, float)
    except (TypeError, ValueError) as error:
        raise PcmetaError(f"activity must be an array of numbers: {error}") from error
    check_input(
        values.ndim in (1, 2) and len(values) == row_count and values.size,
        f"activity must have the shape ({row_count}, neurons), with a row for each trial, missed "
        f"ones included, not {values.shape}",
    )
    check_input(not np.isinf(values).any(), "activity has an infinite value; use NaN to exclude it")
    return values.reshape(row_count, -1)


def _split_by_subject(
    activity: np.ndarray, recording: Recording, fold_count: int
) -> Iterator[_SubjectActivity]:
    """Yield each subject's activity, without its all-NaN neurons and then its trials with a NaN."""
    indices, names = recording.subjects
    for index, rows in pd.Series(indices).groupby(indices).indices.items():
        values = activity[rows]
        values = values[:, ~np.isnan(values).all(0)]
        is_complete = ~np.isnan(values).any(1) & bool(values.size)
        complete_rows = rows[is_complete]
        episode, episodes = pd.factorize(recording.trials.episodes.episode_index[complete_rows])
        check_input(
            len(episodes) >= _MIN_FOLD_COUNT and len(complete_rows) >= _MIN_TRIAL_COUNT,
            f"subject {names[index]!r} has activity without NaN in {len(episodes)} episodes and "
            f"{len(complete_rows)} trials; cross-validation by episode needs at least "
            f"{_MIN_FOLD_COUNT} episodes and {_MIN_TRIAL_COUNT} trials",
        )
        folds = episode % fold_count
        yield _SubjectActivity(names[index], complete_rows, values[is_complete], folds)


def _iterate_state_sequences(
    recording: Recording, task_and_agents: TaskAndAgents, allow_mismatch: bool
) -> Iterator[_StateSequence]:
    if recording.bayes_outputs:
        yield _StateSequence("bayes", None, recording.bayes_outputs["belief"], ValidityLimit())
    results = task_and_agents.validate_agents(task_and_agents.agents, recording, allow_mismatch)
    for name, stacked in task_and_agents.agents.items():
        for index, seed in enumerate(stacked.seeds):
            agent = jax.device_put(index_tree(stacked.agents, index))
            states = compute_agent_outputs(agent, recording)["state"]
            yield _StateSequence(name, int(seed), states, results[name][index].state)


def _compute_similarity(subject: _SubjectActivity, states: np.ndarray) -> _NeuralSimilarity:
    cka, cka_unbiased = compute_linear_cka(subject.activity, states)
    return _NeuralSimilarity(
        neurons_to_state=compute_decoding_r2(subject.activity, states, subject.folds),
        state_to_neurons=compute_decoding_r2(states, subject.activity, subject.folds),
        cka=cka,
        cka_unbiased=cka_unbiased,
    )
