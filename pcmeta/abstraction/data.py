"""Data sets of transitions (s, a, r, s′), the input of `learn_features`."""

import numpy as np
from numpy.typing import ArrayLike

from pcmeta.abstraction.mdp import MDP
from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input
from pcmeta.pomdp.arrays import as_real_array

_OBSERVATION_SIZE = 32
_MIN_RESOLUTION = 1e-3
_MAX_RESOLUTION = 2e-2


class Transitions:
    """A data set with one transition (s, a, r, s′) in each row.

    Args:
        state: State indices from 0, [rows], or observations with one or more axes, [rows, ...].
        action: Action indices from 0, [rows].
        reward: Rewards, [rows].
        next_state: Next states, in the form of `state`.
        weight: A positive weight for each row, [rows]. Weighted data is treated as exact, and
            unweighted data as sampled.

    Attributes:
        weight: The weights, normalized to sum to 1.
        is_sampled: Whether no weights were given.
        action_count: The number of actions.
        state_count: The number of states. It is set only if `is_tabular`.

    Raises:
        PcmetaError: If the shapes differ, or an index below the largest never occurs.
    """

    def __init__(
        self,
        state: ArrayLike,
        action: ArrayLike,
        reward: ArrayLike,
        next_state: ArrayLike,
        weight: ArrayLike | None = None,
    ) -> None:
        self.state = as_real_array(state, "state")
        self.action = as_real_array(action, "action")
        self.reward = as_real_array(reward, "reward").astype(float)
        self.next_state = as_real_array(next_state, "next_state")
        self.is_sampled = weight is None
        weight = as_real_array(np.ones(self.action.shape) if weight is None else weight, "weight")

        shapes = [array.shape for array in (self.action, self.reward, weight)]
        check_input(
            self.action.size and set(shapes) == {self.state.shape[:1]} and self.state.ndim,
            f"action, reward and weight have shapes {shapes}; expected one entry for each row of "
            f"state, which has shape {self.state.shape}, and at least one row",
        )
        check_input(
            self.state.shape == self.next_state.shape,
            f"next_state has shape {self.next_state.shape}; expected {self.state.shape}, as state",
        )
        check_input((weight > 0).all(), f"weight must be positive, but contains {weight.min()}")
        self.weight = weight / weight.sum(dtype=float)
        self.action_count = _count_indices(self.action, "action")
        if self.is_tabular:
            self.state_count = _count_indices(self.state, "state")
            _check_indices(self.next_state, "next_state")
            # The loss would not constrain the features of a state that has no outgoing transition.
            check_input(
                self.next_state.max() < self.state_count,
                f"next_state {self.next_state.max()} must also occur as a state; give a terminal "
                "state a transition to itself",
            )

    @property
    def is_tabular(self) -> bool:
        """Whether states are integer indices rather than observations."""
        return self.state.ndim == 1

    @property
    def resolution(self) -> float:
        """The smallest relative difference between two states that this data can resolve."""
        if not self.is_tabular:
            return _MAX_RESOLUTION
        if not self.is_sampled:
            return _MIN_RESOLUTION
        # A probability estimated from n samples has a standard error of up to 0.5/√n.
        samples_per_pair = len(self.action) / (self.action_count * self.state_count)
        return float(np.clip(0.5 / np.sqrt(samples_per_pair), _MIN_RESOLUTION, _MAX_RESOLUTION))


def enumerate_transitions(mdp: MDP) -> Transitions:
    """Return every transition of `mdp`, weighted by its probability: the infinite-sample limit."""
    entries = mdp.transition_matrix.tocoo()
    action, state = np.divmod(entries.row, mdp.state_count)
    return Transitions(state, action, mdp.rewards[action, state], entries.col, entries.data)


def sample_transitions(mdp: MDP, per_pair: int, seed: int = 0) -> Transitions:
    """Sample transitions from each state under each action.

    Args:
        mdp: The MDP to sample from.
        per_pair: The number of transitions for each state-action pair.
        seed: The seed of the sampled next states.

    Returns:
        The transitions, each with its expected reward r(s, a).
    """
    per_pair = validate_number("per_pair", per_pair, int, 1)
    matrix = mdp.transition_matrix
    row = np.repeat(np.arange(matrix.shape[0]), per_pair)
    # Inverse transform sampling: each row sums to 1, so row i covers the interval [i, i + 1) of
    # the cumulative sum. Clipping corrects for rounding errors in that sum.
    uniform = np.random.default_rng(seed).random(row.size)
    entry = matrix.data.cumsum().searchsorted(row + uniform)
    entry = entry.clip(matrix.indptr[row], matrix.indptr[row + 1] - 1)
    action, state = np.divmod(row, mdp.state_count)
    return Transitions(state, action, mdp.rewards[action, state], matrix.indices[entry])


def observe(state: np.ndarray, noise: float, seed: int = 0) -> np.ndarray:
    """Return synthetic observations of integer states, for testing an encoder.

    An observation is the state's fixed code of 32 standard normal numbers, plus Gaussian noise.
    The codes carry no information about which states are similar.

    Args:
        state: State indices, in an array of any shape.
        noise: The standard deviation of the noise.
        seed: The seed of the noise. The codes do not depend on it.

    Returns:
        The observations, [*state.shape, 32].
    """
    codes = np.random.default_rng(0).standard_normal(
        (int(state.max()) + 1, _OBSERVATION_SIZE), np.float32
    )
    unit_noise = np.random.default_rng([1, seed]).standard_normal(
        (*state.shape, _OBSERVATION_SIZE), np.float32
    )
    return codes[state] + noise * unit_noise


def observed(data: Transitions, noise: float, seed: int = 0) -> Transitions:
    """Replace the states of a data set with noisy observations from `observe`.

    Args:
        data: Transitions between integer states.
        noise: The standard deviation of the Gaussian noise.
        seed: The seed of the noise.

    Returns:
        The same transitions, between observations.
    """
    state, next_state = observe(np.stack([data.state, data.next_state]), noise, seed)
    weight = None if data.is_sampled else data.weight
    return Transitions(state, data.action, data.reward, next_state, weight)


def _check_indices(indices: np.ndarray, name: str) -> None:
    check_input(
        indices.dtype.kind in "iu" and indices.min() >= 0,
        f"{name} must hold non-negative integers, "
        f"but has dtype {indices.dtype} and minimum {indices.min()}",
    )


def _count_indices(indices: np.ndarray, name: str) -> int:
    """Return the number of distinct `indices`, which must cover a range from 0 without gaps."""
    _check_indices(indices, name)
    distinct = np.unique(indices)
    first_missing = np.argmax(distinct != np.arange(distinct.size))
    check_input(
        distinct[-1] == distinct.size - 1,
        f"no transition has {name} {first_missing}; expected every {name} from 0 to {distinct[-1]}",
    )
    return distinct.size
