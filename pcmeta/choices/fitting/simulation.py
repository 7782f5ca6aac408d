"""Simulate subjects from a model of choice, in the format that `fit` and `replay` read."""

import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from pcmeta.backend.prng import Stream, derive_key
from pcmeta.choices.fitting.built_in_models import require_discrete_actions, resolve_models
from pcmeta.choices.fitting.model import FreeParameter, Model
from pcmeta.choices.trained_agents import TaskAndAgents
from pcmeta.choices.trials.parsing import get_vector_column_names, has_discrete_observations
from pcmeta.config.validation import INT32_MAX, validate_number
from pcmeta.errors import check_input, wrap_user_errors
from pcmeta.protocols import History
from pcmeta.storage.runs import Run
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree

_MAX_TRIAL_COUNT = 50_000_000


class _SubjectRollouts(NamedTuple):
    """Simulated episodes. Every array has a leading axis of subjects."""

    history: History
    mask: Float[Any, "subjects time episodes"]
    is_policy_finite: Bool[Any, " subjects"]  # at every step


@jax.enable_x64(False)  # networks run as in training, whatever the caller's setting
def simulate(
    task: str | Task | None,
    model: str | Model,
    parameters: Mapping[str, ArrayLike] | pd.DataFrame | None = None,
    *,
    subjects: int | None = None,
    episodes: int = 1,
    run: Run | str | Path | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Simulate the trials of subjects who choose by a model.

    Args:
        task: A task or its spec, whose horizon is the length of an episode. None means the run's
            only task.
        model: The name of a built-in model or of one of the run's agents, or a `Model`.
        parameters: For each of the model's parameters, one number, or one for each subject. It
            may also be the result of `fit`, whose rows for this model are used.
        subjects: The number of subjects. Defaults to the number of values in `parameters`.
        episodes: The number of episodes of each subject.
        run: A run, or the path of its directory, if the model is one of its agents.
        seed: The PRNG seed.

    Returns:
        A row per trial, with the zero-based `subject`, `episode`, `trial` and `action`, the
        `reward`, and the observations if the task has any.

    Raises:
        PcmetaError: If a parameter is missing or out of bounds, or the policy is not finite.
    """
    task_and_agents = TaskAndAgents.from_arguments(task, run)
    task = task_and_agents.task
    require_discrete_actions(task)
    check_input(
        isinstance(model, str | Model) and model != "all",
        f"model must be the name of one model or a Model, not {reprlib.repr(model)}",
    )
    (model,) = resolve_models(model, task, task_and_agents.agents)
    values = _validate_parameters(model, {} if parameters is None else parameters)
    if subjects is None:
        subjects = max(map(np.size, values.values()), default=1)
    subject_count = validate_number("subjects", subjects, int, 1)
    episode_count = validate_number("episodes", episodes, int, 1)
    seed = validate_number("seed", seed, int, 0, INT32_MAX)
    trial_count = subject_count * episode_count * task.horizon
    check_input(
        trial_count <= _MAX_TRIAL_COUNT,
        f"subjects × episodes × horizon is {trial_count:,} trials, which is over the limit of "
        f"{_MAX_TRIAL_COUNT:,}",
    )
    for name, array in values.items():
        check_input(
            array.size in (1, subject_count),
            f"{name} has {array.size} values for {subject_count} subjects",
        )

    values = {name: np.resize(array, subject_count) for name, array in values.items()}
    with wrap_user_errors(f"the model {model.name} fails"):
        rollouts = _roll_out_subjects(
            task, episode_count, model.agent, values, np.arange(subject_count), seed
        )
    rollouts = jax.device_get(rollouts)
    check_input(
        rollouts.is_policy_finite.all(), f"the model {model.name} gives probabilities that are NaN"
    )
    return _tabulate_rollouts(task, rollouts)


def _validate_parameters(model: Model, argument: Any) -> dict[str, Float[np.ndarray, "..."]]:
    """Check the argument `parameters` of `simulate`, and return an array for each parameter."""
    names = [parameter.name for parameter in model.parameters]
    if isinstance(argument, pd.DataFrame):
        rows = argument[argument.model == model.name] if "model" in argument else argument
        argument = {name: rows[name] for name in names if name in rows}
    check_input(
        isinstance(argument, Mapping) and set(argument) == set(names),
        f"parameters must have exactly the keys {names} for the model {model.name}, "
        f"not {reprlib.repr(argument)}",
    )
    return {
        parameter.name: _validate_values(parameter, argument[parameter.name])
        for parameter in model.parameters
    }


def _validate_values(parameter: FreeParameter, argument: Any) -> Float[np.ndarray, " subjects"]:
    values = np.atleast_1d(np.asarray(argument, object))
    check_input(
        values.ndim == 1 and values.size,
        f"{parameter.name} must be one number or one for each subject, not of shape {values.shape}",
    )
    bounds = parameter.low, parameter.high
    return np.array([validate_number(parameter.name, value, float, *bounds) for value in values])


@jax.jit(static_argnums=1)
def _roll_out_subjects(
    task: Task,
    episode_count: int,
    make_agent: Callable,
    parameter_values: dict[str, Array],
    subject_indices: Int[Array, " subjects"],
    seed: int,
) -> _SubjectRollouts:
    def roll_out_subject(values: dict[str, Array], subject_index: Array) -> _SubjectRollouts:
        agent, key = make_agent(**values), derive_key(seed, Stream.SUBJECTS, subject_index)
        history, total_probabilities = task.play(
            agent, key, episode_count, record_fn=lambda state: agent.policy(state).probs.sum()
        )
        return _SubjectRollouts(history, history.mask, jnp.isfinite(total_probabilities).all())

    return jax.vmap(roll_out_subject)(parameter_values, subject_indices)


def _tabulate_rollouts(task: Task, rollouts: _SubjectRollouts) -> pd.DataFrame:
    subject, episode, trial = np.nonzero(rollouts.mask.swapaxes(1, 2))
    steps = index_tree(rollouts.history.steps, (subject, trial, episode))
    columns: dict[str, Any] = {"subject": subject, "episode": episode, "trial": trial}
    columns |= {"action": steps.action, "reward": steps.reward}
    observations = {"observation": steps.observation}
    first_observations = rollouts.history.first_observation[subject, episode]
    if np.any(first_observations):
        observations["first_observation"] = first_observations
    for role, vectors in observations.items():
        if has_discrete_observations(task):
            columns[role] = vectors.argmax(1)
        else:
            names = get_vector_column_names(role, task.observation_size)
            columns |= dict(zip(names, vectors.T, strict=True))
    return pd.DataFrame(columns)
