"""The joint distribution of signals and next states, which the planners and filters work on."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from pcmeta.pomdp.limits import check_entry_count


class OutcomeList(NamedTuple):
    """Every (a, s, s′, o) with a positive probability P(s′, o | s, a), in lexicographic order."""

    action: Int[np.ndarray, " outcomes"]
    state: Int[np.ndarray, " outcomes"]
    next_state: Int[np.ndarray, " outcomes"]
    observation: Int[np.ndarray, " outcomes"]
    probability: Float[np.ndarray, " outcomes"]

    @classmethod
    def from_tables(cls, transitions: sparse.coo_array, observations: sparse.coo_array) -> Self:
        """Join `transitions` (T) and `observations` (O), whose indices must be sorted."""
        action, state, next_state = transitions.coords
        action_count, state_count, _ = transitions.shape
        observation_rows = observations.reshape(action_count * state_count, -1).tocsr()
        row_indices = action * state_count + next_state  # the row of O for each entry of T
        check_entry_count(
            np.diff(observation_rows.indptr)[row_indices].sum(dtype=int),
            "possible outcomes (action, state, next state, observation)",
        )
        joined = observation_rows[row_indices].tocoo()  # [entries of T, observations]
        return cls(
            action=action[joined.row],
            state=state[joined.row],
            next_state=next_state[joined.row],
            observation=joined.col,
            probability=transitions.data[joined.row] * joined.data,
        )

    @property
    def reward_indices(self) -> tuple[np.ndarray, ...]:
        """The indices of the outcomes in the reward array R."""
        return self.action, self.state, self.next_state, self.observation


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A finite POMDP as the kernel P(z, s′ | s, a) over signals z and next states s′.

    A signal is everything that the agent observes in one step. Signals are numbered separately for
    each action, and padded with impossible ones to a common count. An arrival is a possible triple
    (a, z, s′); arrivals are in lexicographic order.

    Attributes:
        kernel: P(z, s′ | s, a), [states, arrivals].
        branch: The flat index of each arrival's (a, z), which is `a × signal_count + z`.
        next_state: Each arrival's s′.
        is_possible: False for the signals that are padding.
        observation: The observation of each signal.
        reward: The reward of each signal, or 0 if the agent does not observe rewards.
        is_terminal: Whether each signal ends the episode.
        expected_reward: r(s, a), whether or not the agent observes rewards.
    """

    kernel: sparse.csr_array
    branch: Int[np.ndarray, " arrivals"]
    next_state: Int[np.ndarray, " arrivals"]
    is_possible: Bool[np.ndarray, "actions signals"]
    observation: Int[np.ndarray, "actions signals"]
    reward: Float[np.ndarray, "actions signals"]
    is_terminal: Bool[np.ndarray, "actions signals"]
    expected_reward: Float[np.ndarray, "actions states"]

    @classmethod
    def from_outcomes(
        cls,
        outcomes: OutcomeList,
        observation: Int[np.ndarray, " outcomes"],
        reward: Float[np.ndarray, " outcomes"],
        is_terminal: Bool[np.ndarray, " outcomes"],
        expected_reward: Float[np.ndarray, "actions states"],
    ) -> Self:
        """Merge the outcomes that the agent cannot distinguish into signals.

        Args:
            outcomes: The possible outcomes.
            observation: The observation that the agent receives with each outcome.
            reward: The reward that it observes with each. Rewards are compared as float32.
            is_terminal: Whether each ends the episode.
            expected_reward: r(s, a).

        Returns:
            The dynamics. An action's signals are sorted by observation, reward and termination.
        """
        action_count, state_count = expected_reward.shape
        distinct_rewards, reward_index = np.unique(reward.astype(np.float32), return_inverse=True)
        branch_ids = np.ravel_multi_index(
            (outcomes.action, observation, reward_index, is_terminal),
            (action_count, observation.max() + 1, len(distinct_rewards), 2),
        )
        _, first_outcome, group = np.unique(branch_ids, return_index=True, return_inverse=True)
        action = outcomes.action[first_outcome]
        signal = np.arange(len(action)) - np.searchsorted(action, action)
        signal_count = int(signal.max()) + 1
        check_entry_count(action_count * signal_count, "actions × distinct signals")

        def tabulate_by_signal(outcome_values: np.ndarray) -> np.ndarray:
            table = np.zeros((action_count, signal_count), outcome_values.dtype)
            table[action, signal] = outcome_values[first_outcome]
            return table

        outcome_branch = (action.astype(int) * signal_count + signal)[group]
        arrival_ids, outcome_arrival = np.unique(
            outcome_branch * state_count + outcomes.next_state, return_inverse=True
        )
        return cls(
            kernel=sparse.csr_array(
                (outcomes.probability, (outcomes.state, outcome_arrival)),
                shape=(state_count, len(arrival_ids)),
            ),
            branch=arrival_ids // state_count,
            next_state=arrival_ids % state_count,
            is_possible=tabulate_by_signal(np.ones_like(is_terminal)),
            observation=tabulate_by_signal(observation),
            reward=tabulate_by_signal(reward),
            is_terminal=tabulate_by_signal(is_terminal),
            expected_reward=expected_reward,
        )

    def drop_terminal_arrivals(self) -> Self:
        """Return the dynamics without the arrivals that end the episode."""
        kept = np.flatnonzero(~self.is_terminal.ravel()[self.branch])
        return replace(
            self,
            kernel=self.kernel[:, kept],
            branch=self.branch[kept],
            next_state=self.next_state[kept],
        )

    @property
    def action_count(self) -> int:
        """The number of actions."""
        return len(self.is_possible)

    @property
    def action(self) -> Int[np.ndarray, " arrivals"]:
        """Each arrival's action."""
        return self.branch // self.is_possible.shape[1]

    @property
    def next_state_one_hot(self) -> sparse.csr_array:
        """The one-hot encoding of `next_state`, [arrivals, states]."""
        return sparse.eye_array(self.kernel.shape[0], format="csr")[self.next_state]
