"""A task as a table of transitions between hidden states or beliefs, for exact evaluation."""

import itertools
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from pcmeta.controllers.controller import START_NODE, Controller
from pcmeta.controllers.signals import SignalAlphabet
from pcmeta.envs.finite import FiniteEnvironment
from pcmeta.envs.switching import SwitchingBandit
from pcmeta.tasks import Task

START_ROW = -1  # the row of the transitions that begin an episode


class TabularTransitions(NamedTuple):
    """An unordered list of the transitions after which an episode continues.

    Attributes:
        row: state × actions + action, or `START_ROW` for the initial distribution.
        probability: The probability of the transition, given its row.
        reward: The reward that the agent receives.
        observation: The observation that the agent receives.
        successor: The next state.
    """

    row: Int[np.ndarray, " transitions"]
    probability: Float[np.ndarray, " transitions"]
    reward: Float[np.ndarray, " transitions"]
    observation: Float[np.ndarray, "transitions features"]
    successor: Int[np.ndarray, " transitions"]


class TabularModel(NamedTuple):
    """`TabularTransitions` in a compressed sparse row layout, sorted by row and then by signal.

    Attributes:
        rewards: The expected reward of each state and action.
        signals: The distinct signals.
        row: Each transition's state × actions + action, or `START_ROW`.
        signal: Each transition's index in `signals`.
        probability: The probability of each transition, given its row.
        successor: Each transition's next state.
        row_offsets: Row r has the transitions from `row_offsets[r + 1]` to `row_offsets[r + 2]`.
    """

    rewards: Float[np.ndarray, "states actions"]
    signals: SignalAlphabet
    row: Int[np.ndarray, " transitions"]
    signal: Int[np.ndarray, " transitions"]
    probability: Float[np.ndarray, " transitions"]
    successor: Int[np.ndarray, " transitions"]
    row_offsets: Int[np.ndarray, " rows+2"]

    @classmethod
    def from_transitions(
        cls, rewards: Float[np.ndarray, "states actions"], transitions: TabularTransitions
    ) -> Self:
        """Sort and index `transitions`, whose rows have the expected `rewards`."""
        signals, signal = SignalAlphabet.from_samples(transitions.reward, transitions.observation)
        order = np.lexsort((signal, transitions.row))
        row = transitions.row[order]
        return cls(
            rewards=rewards,
            signals=signals,
            row=row,
            signal=signal[order],
            probability=transitions.probability[order],
            successor=transitions.successor[order],
            row_offsets=np.searchsorted(row, np.arange(START_ROW, rewards.size + 1)),
        )

    def evaluate_controller(self, controller: Controller, horizon: int, gamma: float) -> float:
        """Return the exact return of `controller` over `horizon` steps, discounted by `gamma`.

        It propagates the joint distribution of the controller's node and the model's state.
        """
        transition_table = controller.get_transition_table(self.signals)
        node, row = np.array([START_NODE]), np.array([START_ROW])
        probability: np.ndarray = np.ones(1)
        value = 0.0
        for step in range(horizon):
            source, transition = self._gather_transitions(row)
            if not len(transition):
                break
            next_node = transition_table[node[source], self.signal[transition]]
            pairs, pair_index = np.unique(
                self.successor[transition] * controller.node_count + next_node, return_inverse=True
            )
            probability = np.bincount(
                pair_index, probability[source] * self.probability[transition]
            )
            state, node = np.divmod(pairs, controller.node_count)
            row = state * controller.action_count + controller.actions[node]
            value += gamma**step * np.sum(probability * self.rewards.take(row))
        return float(value)

    def _gather_transitions(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for every transition of `rows`, its row's index in `rows` and its own index."""
        starts = self.row_offsets[rows + 1]
        counts = self.row_offsets[rows + 2] - starts
        source = np.arange(len(rows)).repeat(counts)
        output_starts = counts.cumsum() - counts
        return source, np.arange(len(source)) + (starts - output_starts)[source]


def build_hidden_state_model(task: Task) -> TabularModel | None:
    """Return the model over the hidden states of `task`, or None if they cannot be enumerated.

    A task with few hidden states may still have too many beliefs for a belief MDP.
    """
    if isinstance(task.env, FiniteEnvironment):
        return _build_pomdp_model(task.env)
    if isinstance(task.env, SwitchingBandit):
        return _build_switching_model(task.env)
    return None


def _build_pomdp_model(env: FiniteEnvironment) -> TabularModel:
    dynamics = env.model.dynamics().drop_terminal_arrivals()
    kernel = dynamics.kernel.tocoo()
    branch = dynamics.branch[kernel.col]
    (start_states,) = env.model.start.nonzero()
    start_count = len(start_states)
    # Signals are deduplicated on observation indices, since one-hot vectors can be very wide. The
    # first observation is all zeros, and has the index −1.
    observation_indices = dynamics.observation.take(branch) * (env.observation_size > 0)
    rows = kernel.row * env.num_actions + dynamics.action[kernel.col]
    transitions = TabularTransitions(
        row=np.r_[np.full(start_count, START_ROW), rows],
        probability=np.r_[env.model.start[start_states], kernel.data],
        reward=np.r_[np.zeros(start_count), dynamics.reward.take(branch)],
        observation=np.r_[np.full(start_count, -1.0), observation_indices][:, None],
        successor=np.r_[start_states, dynamics.next_state[kernel.col]],
    )
    rewards = np.ascontiguousarray(dynamics.expected_reward.T)
    model = TabularModel.from_transitions(rewards, transitions)
    one_hots = (model.signals.observations == np.arange(env.observation_size)).astype(np.float32)
    return model._replace(signals=SignalAlphabet(model.signals.rewards, one_hots))


def _build_switching_model(env: SwitchingBandit) -> TabularModel:
    """Build the model whose state is the index of the source with the higher reward probability."""
    observations, rewards = np.eye(2, env.observation_size), np.zeros((2, 2))
    first_observation = np.zeros(env.observation_size)
    transitions = [(START_ROW, 0.5, 0.0, first_observation, state) for state in range(2)]
    for state, action, source, reward, switches in itertools.product(range(2), repeat=5):
        probability = env.source_probabilities[action, source]
        probability *= env.p if (source == state) == reward else 1 - env.p
        probability *= env.switch if switches else 1 - env.switch
        row, successor = 2 * state + action, state ^ switches
        transitions.append((row, probability, reward, observations[source], successor))
        rewards[state, action] += probability * reward
    columns = map(np.array, zip(*transitions, strict=True))
    return TabularModel.from_transitions(rewards, TabularTransitions(*columns))
