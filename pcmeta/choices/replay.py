"""Replay recorded trials through the Bayes agent and trained agents, by teacher forcing."""

import reprlib
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
import pandas as pd

from pcmeta.agents.learned import LearnedAgent, detect_divergence
from pcmeta.choices.action_values import add_action_values
from pcmeta.choices.agent_outputs import compute_agent_outputs
from pcmeta.choices.extrapolation import format_training_advice, measure_extrapolation
from pcmeta.choices.replay_csv import require_unique_columns
from pcmeta.choices.trained_agents import resolve_task_name, warn_if_unfinished
from pcmeta.choices.trials.parsing import gather_chosen_values, get_vector_column_names
from pcmeta.choices.trials.recording import Recording
from pcmeta.choices.trials.table_schema import MissedArgument, TableSchema
from pcmeta.choices.trials.teacher_forcing import TrialOutputs
from pcmeta.config.validation import validate_choice
from pcmeta.errors import check_input
from pcmeta.protocols import Agent, StateTracker, implements_protocol
from pcmeta.storage.runs import Run, Stage, open_run
from pcmeta.utils.pytrees import stack_trees
from pcmeta.utils.static import as_pytree


@jax.enable_x64(False)  # as in training, whatever the caller's setting
def replay(
    run: Run | str | Path,
    trials: str | Path | pd.DataFrame,
    *,
    task: str | None = None,
    seed: int | None = None,
    stage: Stage = "trained",
    columns: Mapping[str, str | None] | None = None,
    actions: Sequence[str | float] | None = None,
    observations: Sequence[str | float] | None = None,
    rewards: Sequence[str | float] | None = None,
    missed: MissedArgument = None,
    horizon: int | None = None,
    allow_mismatch: bool = False,
    agents: Mapping[str, Agent] | None = None,
) -> pd.DataFrame:
    """Compute the Bayes agent's values and each agent's policy and state before recorded choices.

    Every agent receives the subject's actions and outcomes as its inputs (teacher forcing).

    Args:
        run: A run, or the path of its directory.
        trials: A table, or the path of a CSV file, with the columns `action`, `reward` and, if the
            task has one, `observation`. It may also have `subject`, `episode` and `trial`.
        task: The name of the run's task that the trials are from. Required if it has several.
        seed: The seed of the agents. Defaults to the run's first seed.
        stage: "trained", or "untrained" for the initial weights.
        columns: The table's names for those columns, such as `{"action": "choice"}`.
        actions: The table's codes for the actions, in the task's order, such as `[1, 2]`. Defaults
            to the indices from 0, or the actions' names.
        observations: The table's codes for discrete observations, in the task's order.
        rewards: The table's codes for the task's rewards, in ascending order, such as `[-1, 1]`.
        missed: Codes that mark a missed trial, in addition to an action that is empty or NA.
            `"too_slow=1"` or `{"too_slow": 1}` marks trials by another column.
        horizon: The Bayes agent's planning horizon. Defaults to the length of each subject's
            longest episode, or of each episode in a table without subjects.
        allow_mismatch: Whether to accept trials whose outcomes grossly contradict the task.
        agents: Additional agents to replay, by name, such as extracted controllers.

    Returns:
        A row per trial, in the table's order, with the `regret` of the choice; the Bayes agent's
        `belief_k`, `expected_reward_k` and `q_k`; each agent's `NAME_regret`, `NAME_p_k` and
        `NAME_state_k`, where NAME is its name in the run; and then the table's other columns.
        These values are NaN on a missed trial. An agent's are also NaN, with a warning, from the
        step at which it fails past its training horizon.

    Raises:
        PcmetaError: If a trial is malformed or impossible on the task. The message names its row.
    """
    run = open_run(run, typed_tasks=[task])
    task, seed = resolve_task_name(run, task), _resolve_seed(run, seed)
    validate_choice("stage", stage, get_args(Stage))
    schema = TableSchema.from_arguments(columns, actions, observations, rewards, missed)
    recording = Recording.from_source(trials, run.task(task), schema, allow_mismatch=allow_mismatch)
    recording = add_action_values(recording, horizon)
    extra_agents = _validate_extra_agents(run, agents)
    run_agents = {name: run.agent(task, name, seed, stage) for name in run.config.agents}

    frames = _make_trial_frames(recording)
    used_roles = [column for frame in frames for column in frame if column != "step"]
    frames += _make_frames(_select_bayes_outputs(recording), recording)
    for name, agent in (run_agents | extra_agents).items():
        outputs = _replay_agent(agent, recording)
        if isinstance(agent, LearnedAgent) and _has_diverged(agent):
            outputs = {key: np.full_like(values, np.nan) for key, values in outputs.items()}
            message = f"{name} diverged at seed {seed}, so its columns are empty; try another seed"
            warnings.warn(message, stacklevel=3)
        elif stage == "trained" and name in run_agents:
            _mask_invalid_steps(outputs, recording, name, agent, seed)
        frames += _make_frames(outputs, recording, prefix=f"{name}_")

    if stage == "trained":
        warn_if_unfinished(run, task)
    result = pd.concat(frames, axis=1).set_axis(recording.table.cells.index)
    require_unique_columns(result.columns)
    return _append_extra_columns(result, recording.table.get_extra_columns(used_roles))


def _resolve_seed(run: Run, seed: Any) -> int:
    if seed is None:
        return run.config.first_seed
    check_input(
        isinstance(seed, Integral) and not isinstance(seed, bool),
        f"seed must be a single integer, not {reprlib.repr(seed)}",
    )
    return int(seed)


def _validate_extra_agents(run: Run, agents: Any) -> dict[str, Agent]:
    """Check the argument `agents` of `replay`, and return its agents as pytrees."""
    agents = {} if agents is None else agents
    check_input(
        isinstance(agents, Mapping),
        f"agents must be a dictionary from names to agents, not {type(agents).__name__}",
    )
    for name, agent in agents.items():
        check_input(
            implements_protocol(agent, StateTracker) and implements_protocol(agent, Agent),
            f"agents[{name!r}] needs the methods initial_state, update and policy",
        )
        check_input(name not in run.config.agents, f"{run.path} already has an agent named {name}")
    return {name: as_pytree(agent) for name, agent in agents.items()}


def _make_trial_frames(recording: Recording) -> list[pd.DataFrame]:
    """Return the columns of the labels, the step, the action, the reward and the observation."""
    episodes, trials = recording.episodes, recording.trials
    labels = pd.DataFrame(episodes.labels | {"step": episodes.step})
    recorded = {"action": trials.action, "reward": trials.reward, "observation": trials.observation}
    return [labels, *_make_frames(recorded, recording)]


def _select_bayes_outputs(recording: Recording) -> TrialOutputs:
    """Return the regret of each choice, and the Bayes agent's outputs that the result includes."""
    trials, outputs = recording.trials, recording.bayes_outputs
    regret = np.full(len(trials.reward), np.nan)
    if "regret" in outputs:
        regret = gather_chosen_values(recording.task.actions, trials.action, outputs["regret"])
    names = ["belief", "expected_reward", "q"]
    if "q" not in outputs or np.isnan(outputs["q"]).any():
        names.append("gap")
    return {"regret": regret} | {name: outputs[name] for name in names if name in outputs}


def _replay_agent(agent: Agent, recording: Recording) -> TrialOutputs:
    """Return the expected regret of the policy of `agent` at each trial, and its other outputs."""
    outputs = compute_agent_outputs(agent, recording)
    regret = np.full(len(recording.trials.reward), np.nan)
    if "regret" in recording.bayes_outputs:
        regret = np.vecdot(outputs["p"], recording.bayes_outputs["regret"])
    return {"regret": regret, **outputs}


def _has_diverged(agent: LearnedAgent) -> bool:
    """Test the weights, because huge but finite ones would still give finite outputs."""
    return bool(detect_divergence(stack_trees([agent]))[0])


def _mask_invalid_steps(
    outputs: TrialOutputs, recording: Recording, name: str, agent: Any, seed: int
) -> None:
    """Set `outputs` to NaN, in place, from the step at which `agent` fails past its horizon."""
    task, session_length = recording.task, recording.max_episode_length
    (result,) = measure_extrapolation(task, stack_trees([agent]), np.array([seed]), session_length)
    for key, values in outputs.items():
        limit = result.state if key == "state" else result.policy
        values[recording.trials.episodes.step >= limit.step_count] = np.nan
    # If both limits are equal, the second entry replaces the first, which gives one warning.
    masked_columns = {result.state: "its state columns", result.policy: "all its columns"}
    for limit, columns in masked_columns.items():
        if limit.cause:
            advice = format_training_advice(task, session_length)
            message = f"{limit.cause}, so {columns} are empty from that step; {advice}"
            warnings.warn(f"{name} at seed {seed}: {message}", stacklevel=4)


def _make_frames(
    outputs: TrialOutputs, recording: Recording, prefix: str = ""
) -> list[pd.DataFrame]:
    """Return a DataFrame for each of `outputs`, with rows of NaN for the missed trials."""
    answered_rows = np.flatnonzero(recording.is_answered)
    frames = []
    for name, values in outputs.items():
        matrix = values.reshape(len(values), values[:1].size)
        column_names = get_vector_column_names(prefix + name, matrix.shape[1])
        frame = pd.DataFrame(matrix, answered_rows, column_names, copy=False)
        frames.append(frame.reindex(range(len(recording.is_answered))))
    return frames


def _append_extra_columns(result: pd.DataFrame, extra_columns: pd.DataFrame) -> pd.DataFrame:
    """Append `extra_columns` to `result`, with the prefix `file_` on a name that is in use."""
    names = dict.fromkeys(result.columns)
    for name in extra_columns.columns:
        while name in names:
            name = f"file_{name}"
        names[name] = None
    return pd.concat([result, extra_columns], axis=1).set_axis(list(names), axis=1)
