"""A finite POMDP, stored as sparse arrays."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy import sparse

from pcmeta.config.validation import validate_number
from pcmeta.errors import PcmetaError, check_input
from pcmeta.pomdp.arrays import (
    as_real_array,
    as_sparse_array,
    check_shape,
    gather_sparse,
    normalize_distributions,
    normalize_sparse_distributions,
)
from pcmeta.pomdp.dynamics import Dynamics, OutcomeList
from pcmeta.pomdp.limits import check_model_size, uses_dense_digest

# Agents receive rewards as float32.
MAX_REWARD = float(np.finfo(np.float32).max)
TABLE_AXES = {
    "T": ("actions", "states", "states"),
    "O": ("actions", "states", "observations"),
    "R": ("actions", "states", "states", "observations"),
}


@dataclass(frozen=True, eq=False)
class POMDP:
    """A finite partially observable Markov decision process.

    A step from state s under action a samples s′ ~ T(· | s, a) and o ~ O(· | a, s′), and has the
    reward R(a, s, s′, o). The arrays are validated and copied, and distributions are renormalised.
    T, O and R may be dense arrays or `scipy.sparse.coo_array`s, and are stored as the latter. T and
    O may also be lists with one sparse matrix for each action.

    Args:
        transitions: T, [actions, states, next states].
        observations: O, [actions, next states, observations].
        rewards: R, [actions, states, next states, observations]. Axes of size 1 broadcast.
        start: The distribution of the initial state, [states].
        discount: γ, from 0 to 1.
        terminal: Whether entering each state ends the episode, [states]. By default none does.

    Raises:
        PcmetaError: If shapes disagree, a row is not a distribution, or the model is too large.
    """

    transitions: sparse.coo_array
    observations: sparse.coo_array
    rewards: sparse.coo_array
    start: Float[np.ndarray, " states"]
    discount: float = 0.95
    terminal: Bool[np.ndarray, " states"] | None = None

    def __post_init__(self) -> None:
        transitions = as_sparse_array(self.transitions, "transitions", TABLE_AXES["T"])
        observations = as_sparse_array(self.observations, "observations", TABLE_AXES["O"])
        rewards = as_sparse_array(self.rewards, "rewards", TABLE_AXES["R"])
        action_count, state_count, _ = transitions.shape
        observation_count = observations.shape[2]
        check_model_size(action_count, state_count, observation_count)
        validated = {
            "transitions": normalize_sparse_distributions(
                transitions, (action_count, state_count, state_count), "transitions"
            ),
            "observations": normalize_sparse_distributions(
                observations, (action_count, state_count, observation_count), "observations"
            ),
            "rewards": rewards,
            "start": normalize_distributions(self.start, (state_count,), "start"),
            "discount": validate_number("discount", self.discount, float, 0, 1),
        }
        _check_rewards(rewards, (action_count, state_count, state_count, observation_count))
        if self.terminal is not None:
            validated["terminal"] = _validate_terminal(self.terminal, state_count)
        for name, value in validated.items():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
            object.__setattr__(self, name, value)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the arrays, their shapes and the discount, in hexadecimal."""
        arrays = []
        for table in (self.transitions, self.observations, self.rewards):
            if uses_dense_digest(*self.observations.shape):
                arrays.append(table.toarray())
            else:
                arrays += [np.array(table.shape), *table.coords, table.data]
        hasher = hashlib.sha256()
        for array in (*arrays, self.start, self._is_terminal, np.array(self.discount)):
            hasher.update(repr(array.shape).encode())
            hasher.update(array.astype("<f8").tobytes())
        return hasher.hexdigest()

    @property
    def _is_terminal(self) -> Bool[np.ndarray, " states"]:
        return np.zeros(len(self.start), bool) if self.terminal is None else self.terminal

    def list_outcomes(self) -> tuple[OutcomeList, Float[np.ndarray, " outcomes"]]:
        """Return every (a, s, s′, o) that has a positive probability, and the reward of each."""
        outcomes = OutcomeList.from_tables(self.transitions, self.observations)
        return outcomes, gather_sparse(self.rewards, outcomes.reward_indices)

    def dynamics(self, sees_rewards: bool = True) -> Dynamics:
        """Group each action's outcomes into signals, the classes that the agent can distinguish.

        A signal consists of the observation, the termination flag and, with `sees_rewards`, the
        reward as a float32. An action's signals are sorted by observation, reward and termination.

        Args:
            sees_rewards: Whether the agent conditions its belief on rewards.

        Returns:
            The input of the planners: P(signal, s′ | s, a), and the content of each signal.
        """
        return self._build_dynamics(sees_observations=True, sees_rewards=sees_rewards)

    def build_open_loop_dynamics(self) -> Dynamics:
        """Return the dynamics for an open-loop policy, whose only signal is termination."""
        return self._build_dynamics(sees_observations=False, sees_rewards=False)

    def _build_dynamics(self, sees_observations: bool, sees_rewards: bool) -> Dynamics:
        outcomes, rewards = self.list_outcomes()
        action_count, state_count, _ = self.transitions.shape
        rows = outcomes.action * state_count + outcomes.state
        expected_reward = np.bincount(rows, outcomes.probability * rewards)
        return Dynamics.from_outcomes(
            outcomes,
            observation=outcomes.observation * sees_observations,
            reward=rewards if sees_rewards else np.zeros_like(rewards),
            is_terminal=self._is_terminal[outcomes.next_state],
            expected_reward=expected_reward.reshape(action_count, state_count),
        )


def _check_rewards(rewards: sparse.coo_array, full_shape: tuple[int, ...]) -> None:
    check_input(
        all(size in (1, full) for size, full in zip(rewards.shape, full_shape, strict=True)),
        f"rewards has shape {rewards.shape}; expected {full_shape}, where any axis may be 1",
    )
    magnitude = np.abs(rewards.data).max(initial=0)
    check_input(
        magnitude <= MAX_REWARD,
        f"rewards has an entry of magnitude {magnitude:g}; the limit of float32 is {MAX_REWARD:g}",
    )


def _validate_terminal(terminal: ArrayLike, state_count: int) -> Bool[np.ndarray, " states"]:
    flags = as_real_array(terminal, "terminal")
    check_shape(flags, (state_count,), "terminal")
    invalid = np.setdiff1d(flags, (0, 1))
    if len(invalid):
        raise PcmetaError(f"terminal contains {invalid[0]:g}; expected True or False per state")
    return flags.astype(bool)
