"""Parse the actions, rewards and observations of a table, with the checks that need no belief."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from pcmeta.backend.prng import Stream, derive_key
from pcmeta.choices.trials.discrete_columns import (
    decode_column,
    find_missed_rows,
    format_codes_hint,
    parse_indices,
    require_unambiguous_numbering,
)
from pcmeta.choices.trials.episodes import EpisodeStructure
from pcmeta.choices.trials.table import RequiredMask, TrialTable
from pcmeta.choices.trials.table_schema import Codes, TableSchema
from pcmeta.envs.actions import ActionSpace, DiscreteActions
from pcmeta.envs.base import Environment, ObservationDynamics
from pcmeta.envs.finite import FiniteEnvironment
from pcmeta.envs.outcomes import REWARD_TOLERANCE
from pcmeta.envs.rollout import sample_resets
from pcmeta.errors import check_input
from pcmeta.pomdp.model import POMDP
from pcmeta.protocols import implements_protocol
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree

_BOOLEAN_VALUES = {"true": 1, "false": 0}
_OBSERVATION_TOLERANCE = 0.011  # admits observations and actions rounded to two decimals
_SAMPLED_RESET_COUNT = 256  # to decide whether a task's first observation is constant


@dataclass(frozen=True)
class ParsedTrials:
    """The trials of a table, in its row order.

    Discrete actions and observations are indices of shape [rows]. Others have shape [rows, size].

    Attributes:
        episodes: The episode and the step of each row.
        action: The chosen action.
        reward: The reward, in the task's units.
        observation: The observation after the action.
        first_observation: The episode's initial observation. Only the rows at step 0 are valid.
    """

    episodes: EpisodeStructure
    action: np.ndarray
    reward: Float[np.ndarray, " rows"]
    observation: np.ndarray
    first_observation: np.ndarray

    @classmethod
    def from_table(
        cls, table: TrialTable, episodes: EpisodeStructure, task: Task, schema: TableSchema
    ) -> Self:
        """Parse trials of `task`, with the codes of `schema`.

        `table` and `episodes` must not include missed trials.
        """
        action = _parse_actions(table, task, schema.actions)
        reward = _parse_rewards(table, task, schema.rewards)
        if task.observation_size and isinstance(task.env, FiniteEnvironment):
            observations = _parse_pomdp_observations(table, task, action, schema.observations)
        else:
            observations = _parse_observations(table, task, action, episodes, schema.observations)
        return cls(episodes, action, reward, observations.after_action, observations.initial)

    def select_rows(self, is_selected: Bool[np.ndarray, " rows"]) -> Self:
        """Return the trials where `is_selected` is true."""
        columns = self.action, self.reward, self.observation, self.first_observation
        return type(self)(self.episodes.select_rows(is_selected), *index_tree(columns, is_selected))


class _ObservationColumns(NamedTuple):
    after_action: np.ndarray
    initial: np.ndarray


def find_missed_trials(
    table: TrialTable, task: Task, schema: TableSchema
) -> Bool[np.ndarray, " rows"]:
    """Return which rows of `table` are missed trials of `task`, by the codes of `schema`."""
    action_role = get_vector_column_names("action", task.actions.example_action.size)[0]
    return find_missed_rows(table, action_role, _index_names(task.labels.actions), schema)


def gather_chosen_values(
    space: ActionSpace, actions: np.ndarray, values: Float[np.ndarray, "rows choices"]
) -> Float[np.ndarray, " rows"]:
    """Return each row's entry of `values` for its entry of `actions`.

    If `space` is continuous, `values` are given on its grid and are interpolated linearly.
    """
    rows = np.arange(len(values))
    if isinstance(space, DiscreteActions):
        return values[rows, actions]
    position = np.interp(actions[:, 0], space.grid, np.arange(len(space.grid)))
    lower, upper = values[rows, position.astype(int)], values[rows, np.ceil(position).astype(int)]
    return lower + position % 1 * (upper - lower)


def has_discrete_observations(task: Task) -> bool:
    """Return whether tables give observations of `task` as indices, which agents get one-hot."""
    is_one_hot = (
        isinstance(task.env, FiniteEnvironment)
        or task.env.observation_category_count == task.observation_size
    )
    return task.observation_size > 0 and is_one_hot


def get_vector_column_names(name: str, size: int) -> list[str]:
    """Return the columns of a vector of `size` components: `name`, or `name_0`, `name_1`, ..."""
    return [name] if size == 1 else [f"{name}_{index}" for index in range(size)]


def _parse_actions(table: TrialTable, task: Task, codes: Codes | None) -> np.ndarray:
    space = task.actions
    if isinstance(space, DiscreteActions):
        names = _index_names(task.labels.actions)
        actions = parse_indices(table, "action", space.count, names, codes)
        if codes is None:
            require_unambiguous_numbering(table, ["action"], space.count, names)
        return actions
    check_input(codes is None, f"{task.name} has continuous actions, so it takes no --actions")
    actions = _parse_vectors(table, "action", len(space.low))
    low, high = np.array([space.low, space.high], np.float32)
    is_out_of_range = (actions.astype(np.float32) < low) | (actions.astype(np.float32) > high)

    def describe_error(row: int) -> str:
        component = is_out_of_range[row].argmax()
        return (
            f"the action {actions[row, component]:.9g} is out of range: expected a number from "
            f"{low[component]:g} to {high[component]:g}"
        )

    table.reject_rows(is_out_of_range.any(1), describe_error)
    return actions


def _parse_rewards(
    table: TrialTable, task: Task, codes: Codes | None
) -> Float[np.ndarray, " rows"]:
    levels = np.array(task.env.reward_levels, float)
    if codes is not None:
        if isinstance(task.env, FiniteEnvironment):
            levels = _list_pomdp_rewards(task.env.model)
        check_input(
            levels.size, f"{task.name} has no fixed set of rewards, so it takes no --rewards"
        )
        return levels[decode_column(table, "reward", len(levels), codes)]

    rewards = table.parse_numbers("reward", _BOOLEAN_VALUES, hint=format_codes_hint("reward"))
    if levels.size:
        midpoints = (levels[1:] + levels[:-1]) / 2
        nearest_levels = levels[np.searchsorted(midpoints, rewards)]
        expected = ", ".join(f"{level:g}" for level in levels)
        table.reject_rows(
            ~np.isclose(rewards, nearest_levels, rtol=REWARD_TOLERANCE),
            lambda row: (
                f"impossible outcome: {task.name} has no reward {table.format_cell('reward', row)}"
                f"; declare the table's codes for {expected} with --rewards"
            ),
        )
    return rewards


def _list_pomdp_rewards(model: POMDP) -> Float[np.ndarray, " levels"]:
    """Return the rewards that are possible from a non-terminal state, in ascending order."""
    dynamics = model.dynamics()
    non_terminal = np.ones(len(model.start)) if model.terminal is None else 1.0 * ~model.terminal
    possible_branches = dynamics.branch[non_terminal @ dynamics.kernel > 0]
    return np.unique(dynamics.reward.ravel()[possible_branches])


def _parse_pomdp_observations(
    table: TrialTable, task: Task, action: np.ndarray, codes: Codes | None
) -> _ObservationColumns:
    """Parse a finite POMDP's observations. A cell may be empty if its action has only one."""
    assert isinstance(task.env, FiniteEnvironment)
    size, names = task.observation_size, _index_names(task.labels.observations)
    dynamics = task.env.model.dynamics()
    possible = np.ma.array(dynamics.observation, mask=~dynamics.is_possible)
    min_index, max_index = np.array([possible.min(1), possible.max(1)])[:, action]
    indices = parse_indices(table, "observation", size, names, codes, min_index != max_index)
    if codes is None:
        numbers = table.parse_numbers("observation", dict.fromkeys(names, -1), is_required=False)
        # A cell with its action's smallest possible index rules out a numbering from 1.
        if not np.any(numbers == min_index):
            require_unambiguous_numbering(table, ["observation"], size, names)
    return _ObservationColumns(
        after_action=np.where(indices < 0, min_index, indices),
        initial=np.broadcast_to(0.0, (len(action), size)),
    )


def _parse_observations(
    table: TrialTable,
    task: Task,
    action: np.ndarray,
    episodes: EpisodeStructure,
    codes: Codes | None,
) -> _ObservationColumns:
    """Parse the observations. Initial ones are inferred where possible, and read otherwise."""
    size, names = task.observation_size, _index_names(task.labels.observations)
    is_discrete = has_discrete_observations(task)
    check_input(
        is_discrete or codes is None,
        f"{task.name} has no discrete observations, so it takes no --observations",
    )

    def parse_column(role: str, is_required: RequiredMask) -> np.ndarray:
        if is_discrete:
            return parse_indices(table, role, size, names, codes, is_required)
        return _parse_vectors(table, role, size, is_required)

    observation = parse_column("observation", True)
    if implements_protocol(task.env, ObservationDynamics):
        previous = _infer_previous_observations(table, task.env, action, observation, episodes)
        return _ObservationColumns(observation, previous)

    has_initial = size and any(map(table.has_column, ["first_observation", "first_observation_0"]))
    initial = None if has_initial else _find_constant_first_observation(task, len(observation))
    if initial is None:
        initial = parse_column("first_observation", episodes.step == 0)
    if is_discrete and codes is None:
        roles = ["observation", "first_observation"] if initial.ndim == 1 else ["observation"]
        require_unambiguous_numbering(table, roles, size, names)
    return _ObservationColumns(observation, initial)


def _find_constant_first_observation(
    task: Task, row_count: int
) -> Float[np.ndarray, "rows size"] | None:
    """Return the first observation of `task` for each row, or None if it varies by episode."""
    if not task.observation_size:
        return np.zeros((row_count, 0))
    samples = np.asarray(_sample_first_observations(task.env))
    if not (samples == samples[0]).all():
        return None
    return np.broadcast_to(samples[0], (row_count, task.observation_size))


@jax.jit(static_argnums=0)
def _sample_first_observations(env: Environment) -> Float[Array, "samples size"]:
    return sample_resets(env, derive_key(0, Stream.PROBE), (_SAMPLED_RESET_COUNT,))[0]


def _infer_previous_observations(
    table: TrialTable,
    env: ObservationDynamics,
    action: np.ndarray,
    observation: np.ndarray,
    episodes: EpisodeStructure,
) -> Float[np.ndarray, "rows size"]:
    """Return the observation before each action, and check that `observation` follows from it."""
    previous = np.where(
        (episodes.step == 0)[:, None],
        env.infer_first_observation(action, observation),
        observation[episodes.previous_row],
    )
    expected = env.predict_observation(previous, action)

    def describe_error(row: int) -> str:
        start, predicted, actual = (
            np.round(values[row], 3).squeeze() for values in (previous, expected, observation)
        )
        return (
            f"impossible outcome: from {start}, this action leads to {predicted}, not to {actual}; "
            "the column must hold the observation after the action"
        )

    is_inconsistent = (np.abs(expected - observation) > _OBSERVATION_TOLERANCE).any(1)
    table.reject_rows(is_inconsistent, describe_error)
    return previous


def _parse_vectors(
    table: TrialTable, role: str, size: int, is_required: RequiredMask = True
) -> Float[np.ndarray, "rows size"]:
    components = [
        table.parse_numbers(component_role, _BOOLEAN_VALUES, is_required)
        for component_role in get_vector_column_names(role, size)
    ]
    return np.reshape(components, (size, len(table.cells))).T


def _index_names(names: Sequence[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}
