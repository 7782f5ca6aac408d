"""The function `fit`, from a table of trials to a table of fitted models."""

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from pcmeta.choices.action_values import PlanLimitError, add_action_values
from pcmeta.choices.extrapolation import format_training_advice
from pcmeta.choices.fitting.built_in_models import (
    override_bounds,
    require_discrete_actions,
    resolve_models,
)
from pcmeta.choices.fitting.dataset import FOLD_COUNT, ChoiceDataset
from pcmeta.choices.fitting.figure_data import build_figure_data
from pcmeta.choices.fitting.likelihood import LogLikelihood
from pcmeta.choices.fitting.model import AT_BOUND_COLUMN, FIT_COLUMNS, Model
from pcmeta.choices.fitting.multi_start import MultiStartResult, maximize_likelihood
from pcmeta.choices.fitting.readouts import BayesScorer, NetworkScorer, ReadoutModel
from pcmeta.choices.trained_agents import TaskAndAgents
from pcmeta.choices.trials.recording import Recording
from pcmeta.choices.trials.table_schema import MissedArgument, TableSchema
from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input
from pcmeta.plotting.fits import check_figure_paths, draw_fits
from pcmeta.storage.runs import Run
from pcmeta.tasks import Task
from pcmeta.utils.progress import track_stage

_MAX_START_COUNT = 256


@jax.enable_x64(False)  # networks run as in training, whatever the caller's setting
def fit(
    trials: str | Path | pd.DataFrame,
    task: str | Task | None = None,
    *,
    run: Run | str | Path | None = None,
    models: Sequence[str | Model] | None = None,
    bounds: Mapping[str, Sequence[float]] | None = None,
    starts: int = 4,
    figure: str | Path | None = None,
    columns: Mapping[str, str | None] | None = None,
    actions: Sequence[str | float] | None = None,
    observations: Sequence[str | float] | None = None,
    rewards: Sequence[str | float] | None = None,
    missed: MissedArgument = None,
    horizon: int | None = None,
    allow_mismatch: bool = False,
    on_progress: Callable[[float], None] | None = None,
) -> pd.DataFrame:
    """Fit models of choice to each subject, by maximum likelihood.

    Args:
        trials: A table, or the path of a CSV file, as for `replay`.
        task: The task of the trials, or its spec. Defaults to the run's only task.
        run: A run, or the path of its directory. Each of its agents is a model too.
        models: Names of built-in models, "all" for all of them, and `Model` objects.
        bounds: `(low, high)` by parameter name, to override the models' bounds.
        starts: The number of starting points of each multi-start optimization.
        figure: The path of the figure to draw, without the suffixes .png and .pdf. An existing
            file is replaced only if `fit` drew it.
        columns: The table's names for its columns, such as `{"action": "choice"}`.
        actions: The table's codes for the actions, in the task's order, such as `[1, 2]`.
        observations: The table's codes for discrete observations, in the task's order.
        rewards: The table's codes for the task's rewards, in ascending order, such as `[-1, 1]`.
        missed: Codes that mark a missed trial, in addition to an action that is empty or NA.
            `"too_slow=1"` or `{"too_slow": 1}` marks trials by another column.
        horizon: The Bayes agent's planning horizon. Defaults to the length of each subject's
            longest episode, or of each episode in a table without subjects.
        allow_mismatch: Whether to accept trials whose outcomes grossly contradict the task.
        on_progress: Called after each model, with the fraction of the models that are fitted.

    Returns:
        A row for each `subject` and `model`, with `trials`, `log_likelihood`, `bic`, the
        cross-validated `held_out_log_likelihood`, and the parameters, which are NaN for a model
        that lacks them. `at_bound` lists the parameters whose estimate is at a bound, separated by
        spaces.

    Raises:
        PcmetaError: If a trial is malformed or impossible on the task. The message names its row.
    """
    start_count = validate_number("starts", starts, int, 1, _MAX_START_COUNT)
    check_input(
        isinstance(figure, str | Path | None),
        f"figure must be a path without a suffix, not {type(figure).__name__}",
    )
    schema = TableSchema.from_arguments(columns, actions, observations, rewards, missed)
    if figure is not None:
        check_figure_paths(Path(figure))
    task_and_agents = TaskAndAgents.from_arguments(task, run)
    task = task_and_agents.task
    require_discrete_actions(task)
    recording = Recording.from_source(
        trials, task, schema, by_subject=True, allow_mismatch=allow_mismatch
    )
    _warn_about_empty_subjects(recording)

    selected = resolve_models(models, task, task_and_agents.agents, recording.filter_task)
    selected = override_bounds(selected, bounds or {})
    exclusions = _find_invalid_networks(selected, task_and_agents, recording, allow_mismatch)
    if planning_models := [model.name for model in selected if _needs_action_values(model)]:
        try:
            recording = add_action_values(recording, horizon, task_and_agents.min_horizon)
        except PlanLimitError as error:
            exclusions |= dict.fromkeys(planning_models, str(error))
    selected = _exclude_models(selected, exclusions, requested=models)

    dataset, subjects = ChoiceDataset.from_recording(recording), recording.subjects.names
    tables, policy_fns = [], {}
    for fitted_count, model in enumerate(selected, 1):
        with track_stage(f"fitting the model {model.name}") as stage:
            stage.fraction = (fitted_count - 1) / len(selected)
            likelihood = LogLikelihood(model, recording, dataset, start_count)
            result = maximize_likelihood(
                likelihood, len(subjects), len(model.parameters), start_count
            )
        tables.append(_tabulate_result(model, result, subjects, dataset.trial_counts))
        policy_fns[model.name] = functools.partial(
            likelihood.compute_action_probabilities, result.points
        )
        if on_progress:
            on_progress(fitted_count / len(selected))
    fits = pd.concat(tables).sort_index(kind="stable", ignore_index=True)
    fits[AT_BOUND_COLUMN] = fits.pop(AT_BOUND_COLUMN)  # after the parameters of all models
    if figure is not None:
        with track_stage("simulating the models and drawing the figure"):
            draw_fits(build_figure_data(recording, fits, policy_fns), Path(figure))
    return fits


def _tabulate_result(
    model: Model, result: MultiStartResult, subjects: np.ndarray, trial_counts: np.ndarray
) -> pd.DataFrame:
    """Return the rows of one model in the result of `fit`, indexed by subject."""
    is_nonfinite = ~np.isfinite(result.log_likelihood)
    check_input(
        not is_nonfinite.any(),
        f"the model {model.name} gives a choice of subject {subjects[is_nonfinite.argmax()]!r} a "
        "probability of 0 or NaN at every parameter value tried; add a lapse rate to its policy",
    )
    bic = len(model.parameters) * np.log(trial_counts) - 2 * result.log_likelihood
    held_out = np.where(trial_counts >= FOLD_COUNT, result.held_out_log_likelihood, np.nan)
    values = subjects, model.name, trial_counts, result.log_likelihood, bic, held_out
    estimates = {
        parameter.name: parameter.compute_estimates(result.points[:, index])
        for index, parameter in enumerate(model.parameters)
    }
    is_at_bound = np.isin(result.points, (0, 1))
    at_bound = [" ".join(itertools.compress(estimates, row)) for row in is_at_bound]
    return pd.DataFrame(
        dict(zip(FIT_COLUMNS, values, strict=True)) | estimates | {AT_BOUND_COLUMN: at_bound}
    )


def _needs_action_values(model: Model) -> bool:
    return (
        isinstance(model, ReadoutModel)
        and isinstance(model.scorer, BayesScorer)
        and model.scorer.uses_action_values
    )


def _find_invalid_networks(
    models: list[Model], task_and_agents: TaskAndAgents, recording: Recording, allow_mismatch: bool
) -> dict[str, str]:
    """Return the cause for each network with a seed whose policy fails within a session.

    Dropping only that seed would make one subject's fit depend on another's session length.
    """
    names = [
        model.name
        for model in models
        if isinstance(model, ReadoutModel) and isinstance(model.scorer, NetworkScorer)
    ]
    causes: dict[str, str] = {}
    for name, results in task_and_agents.validate_agents(names, recording, allow_mismatch).items():
        for seed, result in zip(task_and_agents.agents[name].seeds, results, strict=True):
            if result.policy.cause:
                advice = format_training_advice(recording.task, recording.max_episode_length)
                causes[name] = f"at seed {seed}, {result.policy.cause}; {advice}"
                break
    return causes


def _exclude_models(models: list[Model], causes: Mapping[str, str], requested: Any) -> list[Model]:
    """Remove the models named in `causes`, with a warning, or raise if they were `requested`."""
    is_all_requested = requested is None or "all" in np.atleast_1d(np.array(requested, object))
    for name, cause in causes.items():
        check_input(is_all_requested, f"{name} cannot be fitted: {cause}")
        warnings.warn(f"{name} is not fitted: {cause}", stacklevel=4)
    return [model for model in models if model.name not in causes]


def _warn_about_empty_subjects(recording: Recording) -> None:
    all_subjects = pd.unique(recording.episodes.labels.get("subject", recording.subjects.names))
    if empty_subjects := sorted(set(all_subjects) - set(recording.subjects.names)):
        names = ", ".join(empty_subjects)
        warnings.warn(f"these subjects missed every trial, and are excluded: {names}", stacklevel=4)
