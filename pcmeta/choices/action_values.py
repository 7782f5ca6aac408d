"""Compute the Bayes agent's action values along recorded trials, for each subject's horizon."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Int

from pcmeta.bayes import compute_gaps
from pcmeta.choices.trials.belief_filter import update_belief
from pcmeta.choices.trials.episodes import describe_episode
from pcmeta.choices.trials.parsing import ParsedTrials
from pcmeta.choices.trials.recording import Recording
from pcmeta.choices.trials.task_options import get_max_horizon
from pcmeta.choices.trials.teacher_forcing import TrialOutputs, unroll_on_trials
from pcmeta.config.validation import validate_number
from pcmeta.errors import PcmetaError
from pcmeta.protocols import Experience, HasValues, State, StepIndex, implements_protocol
from pcmeta.tasks import Task


class PlanLimitError(PcmetaError):
    """An episode is longer than the largest horizon that its task can be planned for."""


def add_action_values(recording: Recording, horizon: int | None, min_horizon: int = 1) -> Recording:
    """Plan the task of `recording`, and add the values of the plan to its `bayes_outputs`.

    The new arrays have shape [trials, actions]: `gap` is V − Q, `q` is Q, and `regret` is
    max Q − Q. The last two are NaN where the plan has no values, and absent if no plan has any.

    Args:
        recording: The trials. They are returned unchanged if the task has no Bayes reference.
        horizon: The planning horizon of all trials. If None, it is the length of the subject's
            longest episode or, if the table has no subjects, of the trial's own episode. So no
            value depends on another subject's trials.
        min_horizon: The smallest horizon if `horizon` is None.

    Raises:
        PlanLimitError: If an episode is longer than the task's largest horizon.
        PcmetaError: If an episode is longer than `horizon`.
    """
    if not recording.task.has_reference:
        return recording
    values = _compute_action_values(recording, _select_horizons(recording, horizon, min_horizon))
    return dataclasses.replace(recording, bayes_outputs=recording.bayes_outputs | values)


def _select_horizons(
    recording: Recording, horizon: int | None, min_horizon: int
) -> Int[np.ndarray, " trials"]:
    task, episodes = recording.task, recording.trials.episodes
    max_horizon = get_max_horizon(task)
    if horizon is not None:
        horizon = validate_number("horizon", horizon, int, 1, max_horizon)
        if message := _describe_long_episode(recording, horizon, f"--horizon is {horizon:,}"):
            raise PcmetaError(message)
        return np.full(len(episodes.step), horizon)
    reason = f"{task.name} can be planned for at most {max_horizon:,}"
    if message := _describe_long_episode(recording, max_horizon, reason):
        raise PlanLimitError(message)
    groups = recording.subjects.indices if "subject" in episodes.labels else episodes.episode_index
    max_lengths = pd.Series(episodes.lengths).groupby(groups).transform("max").to_numpy()
    # If an action can end an episode, the episode's length does not reveal its time limit.
    return np.maximum(max_lengths, task.horizon if task.env.can_end_early else min_horizon)


def _describe_long_episode(recording: Recording, max_length: int, reason: str) -> str | None:
    """Return an error message for the first episode with over `max_length` trials, if any."""
    episodes = recording.trials.episodes
    rows = np.flatnonzero(episodes.step == max_length)
    if not rows.size:
        return None
    table, row = recording.table.select_rows(recording.is_answered), int(rows[0])
    return table.format_row_error(
        row,
        f"{describe_episode(table, row)} has {episodes.lengths[row]:,} trials, but {reason}; if "
        "it is several episodes, name their column with --columns episode=NAME",
    )


def _compute_action_values(
    recording: Recording, horizons: Int[np.ndarray, " trials"]
) -> TrialOutputs:
    task, trials = recording.task, recording.trials
    unique_horizons = np.unique(horizons).tolist()
    max_horizon = unique_horizons[-1]
    if len(unique_horizons) == 1:
        return _evaluate_plan(task, trials, max_horizon)
    if recording.filter_task.reference_info.is_time_invariant:
        # The last steps of the longest plan are the plan of a shorter horizon.
        return _evaluate_plan(task, trials, max_horizon, step_offsets=max_horizon - horizons)
    outputs: TrialOutputs = {}
    for horizon in unique_horizons:
        is_selected = horizons == horizon
        for name, values in _evaluate_plan(task, trials.select_rows(is_selected), horizon).items():
            if name not in outputs:
                outputs[name] = np.full((len(horizons), values.shape[1]), np.nan)
            outputs[name][is_selected] = values
    return outputs


def _evaluate_plan(
    task: Task, trials: ParsedTrials, horizon: int, step_offsets: np.ndarray | None = None
) -> TrialOutputs:
    """Plan `task` for `horizon` steps, and return the plan's values along `trials`."""
    planned_task = task if horizon == task.horizon else dataclasses.replace(task, horizon=horizon)
    reference = planned_task.bayes_in_float64
    with jax.enable_x64():
        # Not `planned_task`: `jit` caches its static arguments, which would retain every plan.
        outputs = unroll_on_trials(task, reference, _step_plan, trials, step_offsets)
    if planned_task.reference_returns.kind in ("optimal", "bounded"):
        # Measured from the best action, so that a bounded plan gives no negative regret.
        outputs["regret"] = compute_gaps(-outputs["gap"])
    return outputs


def _step_plan(
    task: Task, reference: Any, belief: State, experience: Experience, step: StepIndex
) -> tuple[TrialOutputs, State]:
    outputs = {"gap": reference.gaps(belief, step)}
    if implements_protocol(reference, HasValues):
        outputs["q"] = reference.belief_value(belief, step) - outputs["gap"]
    return outputs, update_belief(reference, belief, experience)
