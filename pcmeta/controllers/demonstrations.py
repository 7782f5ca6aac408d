"""Episodes of an agent's greedy policy, from which a controller is learned and tested."""

import functools
from typing import NamedTuple, Self

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pcmeta.backend.prng import Stream, derive_key
from pcmeta.controllers.signals import MAX_SIGNAL_COUNT, NotFiniteError, SignalAlphabet
from pcmeta.envs.actions import DiscreteActions, make_uniform_policy
from pcmeta.envs.outcomes import match_outcomes
from pcmeta.pomdp.beliefs import hash_rows
from pcmeta.protocols import (
    Agent,
    Experience,
    FiniteBeliefTracker,
    History,
    State,
    implements_protocol,
)
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree
from pcmeta.utils.static import as_pytree

_MIN_EPISODE_COUNT = 32
_MAX_EPISODE_COUNT = 1024
_MAX_SET_ELEMENTS = 8_000_000  # array elements in one set of episodes
_RELATIVE_TOLERANCE = 1e-5  # covers the rounding of a few float32 operations


class Demonstrations(NamedTuple):
    """A weighted set of distinct episodes.

    Attributes:
        signals: The index of the signal before each step's action.
        allowed_actions: The actions that count as reproducing each step. After an episode's end,
            all actions do.
        lengths: The number of steps in each episode.
        weights: Each episode's frequency among those sampled.
    """

    signals: Int[np.ndarray, "time episodes"]
    allowed_actions: Bool[np.ndarray, "time episodes actions"]
    lengths: Int[np.ndarray, " episodes"]
    weights: Float[np.ndarray, " episodes"]

    @classmethod
    def from_episodes(
        cls,
        signals: Int[np.ndarray, "time episodes"],
        allowed_actions: Bool[np.ndarray, "time episodes actions"],
        lengths: Int[np.ndarray, " episodes"],
    ) -> Self:
        """Merge episodes with equal `signals` and `lengths`; keep the first `allowed_actions`."""
        keys = hash_rows(np.column_stack([signals.T, lengths]))
        _, distinct, counts = np.unique(keys, return_index=True, return_counts=True)
        max_length = max(lengths.max(), 1)
        # Unlike indexing, `take` keeps each step's row contiguous.
        return cls(
            signals=signals[:max_length].take(distinct, 1),
            allowed_actions=allowed_actions[:max_length].take(distinct, 1),
            lengths=lengths[distinct],
            weights=counts / len(lengths),
        )

    @property
    def mask(self) -> Bool[np.ndarray, "time episodes"]:
        """Whether each step is within its episode."""
        return np.arange(len(self.signals))[:, None] < self.lengths


class DemonstrationSplit(NamedTuple):
    """Independent `train` and `test` demonstrations, whose signal indices refer to `signals`."""

    signals: SignalAlphabet
    train: Demonstrations
    test: Demonstrations


def check_finite_task(task: Task) -> None:
    """Raise NotFiniteError if `task` has continuous actions, or too many signals in random play."""
    if not isinstance(task.actions, DiscreteActions):
        raise NotFiniteError(f"{task.name} has continuous actions")
    index_history_signals(task, task.random_episodes, np.asarray(task.random_episodes.mask) > 0)


def get_finite_tracker(task: Task) -> FiniteBeliefTracker | None:
    """Return the Bayes reference of `task` if it lists its outcomes, and otherwise None."""
    if task.has_reference and implements_protocol(task.bayes, FiniteBeliefTracker):
        return task.bayes
    return None


def index_history_signals(
    task: Task, history: History, mask: Bool[np.ndarray, "time episodes"]
) -> tuple[SignalAlphabet, Int[np.ndarray, "time episodes"]]:
    """Index the signal that precedes each step of some episodes.

    Args:
        task: The task, for the error message.
        history: The episodes.
        mask: The steps to index.

    Returns:
        The distinct signals, and each step's index among them, which is 0 outside `mask`.

    Raises:
        NotFiniteError: If there are over `MAX_SIGNAL_COUNT` distinct signals.
    """
    rewards = np.pad(history.steps.reward[:-1], ((1, 0), (0, 0)))
    observations = np.concatenate([history.first_observation[None], history.steps.observation[:-1]])
    signals, masked_indices = SignalAlphabet.from_samples(rewards[mask], observations[mask])
    if signals.size > MAX_SIGNAL_COUNT:
        raise NotFiniteError(
            f"{task.name} has at least {signals.size:,} distinct (reward, observation) pairs, "
            f"over the limit of {MAX_SIGNAL_COUNT:,}"
        )
    indices = np.zeros(mask.shape, int)
    indices[mask] = masked_indices
    return signals, indices


def get_episode_count(task: Task) -> int:
    """Return the number of episodes of `task` that are sampled for one set of demonstrations."""
    elements_per_episode = task.horizon * (task.observation_size + task.actions.head_size)
    affordable_count = _MAX_SET_ELEMENTS // elements_per_episode
    return int(np.clip(affordable_count, _MIN_EPISODE_COUNT, _MAX_EPISODE_COUNT))


def collect_demonstrations(task: Task, agent: Agent, seed: int) -> DemonstrationSplit:
    """Sample train and test episodes of `task` from `seed`, with the greedy policy of `agent`."""
    episode_count = get_episode_count(task)
    key = derive_key(seed, Stream.MACHINES, 0)
    history, has_preference = _collect_greedy_episodes(
        task, as_pytree(agent), key, 2 * episode_count
    )
    allowed_actions = np.array(_find_equivalent_actions(task, get_finite_tracker(task), history))

    # Drop the final steps at which all actions tie, as for a Bayes agent with no reward left.
    is_informative = np.asarray(has_preference & (history.mask > 0))
    mask = np.logical_or.accumulate(is_informative[::-1])[::-1]
    mask[0] = True
    allowed_actions[~mask] = True

    signals, signal_indices = index_history_signals(task, jax.device_get(history), mask)
    train, test = (
        Demonstrations.from_episodes(
            signal_indices[:, episodes], allowed_actions[:, episodes], mask[:, episodes].sum(0)
        )
        for episodes in (slice(episode_count), slice(episode_count, None))
    )
    return DemonstrationSplit(signals, train, test)


class _GreedyAgent(struct.PyTreeNode):
    """Takes the most probable action of `agent`, and the lowest index on a tie."""

    agent: Agent

    def initial_state(self, observation: Array) -> State:
        return self.agent.initial_state(observation)

    def update(self, state: State, experience: Experience) -> State:
        return self.agent.update(state, experience)

    def policy(self, state: State) -> distrax.Categorical:
        probabilities = self.agent.policy(state).probs
        return make_uniform_policy(jnp.arange(len(probabilities)) == probabilities.argmax())


@jax.jit(static_argnames="episode_count")
def _collect_greedy_episodes(
    task: Task, agent: Agent, key: PRNGKeyArray, episode_count: int
) -> tuple[History, Array]:
    """Return the episodes, and whether the policy of `agent` was non-uniform at each step."""

    def has_preference(state: State) -> Array:
        return jnp.ptp(agent.policy(state).probs) > 0

    return task.play(_GreedyAgent(agent), key, episode_count, record_fn=has_preference)


class _ActionEffect(NamedTuple):
    """What an action implies at one step, given the signal that was observed."""

    expected_reward: Float[Array, ""]
    signal_probability: Float[Array, ""]
    next_belief: State


@jax.jit
def _find_equivalent_actions(
    task: Task, tracker: FiniteBeliefTracker | None, history: History
) -> Bool[Array, "time episodes actions"]:
    """Mark each step's action, and with a `tracker`, all actions with the same `_ActionEffect`."""
    actions = jnp.arange(task.actions.head_size)
    is_taken = history.steps.action[..., None] == actions
    if tracker is None:
        return is_taken

    def compute_effect(belief: State, experience: Experience) -> _ActionEffect:
        probabilities, outcomes = tracker.outcomes(belief, experience.action)
        is_match, _ = match_outcomes(tracker, belief, experience)
        signal_probability = jnp.sum(probabilities * is_match)
        expected_reward = jnp.sum(probabilities * outcomes.reward)
        return _ActionEffect(
            expected_reward, signal_probability, tracker.update(belief, experience)
        )

    def step(belief: State, experience: Experience) -> tuple[State, Array]:
        effects = jax.vmap(
            lambda action: compute_effect(belief, experience._replace(action=action))
        )(actions)
        actual = index_tree(effects, experience.action)
        is_close = jax.tree.map(
            functools.partial(jnp.isclose, rtol=_RELATIVE_TOLERANCE, atol=0), effects, actual
        )
        by_leaf = [leaf.reshape(len(actions), -1).all(1) for leaf in jax.tree.leaves(is_close)]
        return actual.next_belief, jnp.all(jnp.stack(by_leaf), 0)

    initial_beliefs = jax.vmap(tracker.initial_state)(history.first_observation)
    return is_taken | jax.lax.scan(jax.vmap(step), initial_beliefs, history.steps)[1]
