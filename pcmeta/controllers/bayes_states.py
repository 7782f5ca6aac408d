"""Comparison of an agent's state with the minimal Bayes state, without training a mapper.

The minimal Bayes state of a history is its belief's class: the block of that belief in the coarsest
bisimulation of the belief MDP.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pcmeta.agents.views import get_views
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.controllers.belief_mdp import BeliefMDP
from pcmeta.controllers.demonstrations import index_history_signals
from pcmeta.envs.rollout import track_states
from pcmeta.evaluation.histories import HISTORY_EPSILONS
from pcmeta.evaluation.linear_probes import compute_decoding_r2
from pcmeta.pomdp.beliefs import hash_rows
from pcmeta.protocols import Agent, History, StateTracker
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree
from pcmeta.utils.static import as_pytree

_SAMPLED_STEP_COUNT = 6000
_MIN_EPISODE_COUNT = 64
_MAX_QUERY_COUNT = 512  # histories whose nearest neighbor is searched
_MAX_PROBE_ROW_COUNT = 2000  # histories on which the reward probe is fitted
_PROBE_FOLD_COUNT = 3
_ACTION_SEQUENCE_COUNT = 16
_MAX_SEQUENCE_LENGTH = 10

Vectors = Float[np.ndarray, "histories size"]
Indices = Int[np.ndarray, " histories"]


class StateMetrics(NamedTuple):
    """How well a state follows the minimal Bayes state: 1 at best, and NaN with too little data.

    Attributes:
        sufficiency: See `compute_sufficiency`.
        minimality: See `compute_minimality`.
        reward_r2: The held-out R² of a linear probe from the state to the expected rewards of
            random action sequences.
    """

    sufficiency: float
    minimality: float
    reward_r2: float


class LabelledHistories:
    """Distinct histories of the ε-greedy Bayes agent, each labelled with its minimal Bayes state.

    Args:
        task: The task to sample episodes from.
        belief_mdp: The task's belief MDP.
    """

    def __init__(self, task: Task, belief_mdp: BeliefMDP) -> None:
        self._task = task
        self._history, mask = _sample_exploring_history(task, belief_mdp.step_count)

        signals, signal_indices = index_history_signals(task, self._history, mask)
        actions = np.asarray(self._history.steps.action, int)
        model_signal_indices = belief_mdp.model.signals.find_indices(signals)[signal_indices]
        beliefs = belief_mdp.track_beliefs(actions, model_signal_indices)
        is_distinct = _mark_distinct_histories(actions, signal_indices, mask & (beliefs >= 0))
        self._timesteps, self._episodes = np.nonzero(is_distinct)
        beliefs = beliefs[is_distinct]
        self._classes = belief_mdp.classes[beliefs]

        sequence_length = min(_MAX_SEQUENCE_LENGTH, max(belief_mdp.step_count // 2, 1))
        has_full_sequence = self._timesteps + sequence_length <= belief_mdp.step_count
        self._probe_rows = _subsample_rows(has_full_sequence, _MAX_PROBE_ROW_COUNT)
        self._probe_targets = _compute_reward_targets(
            belief_mdp, beliefs[self._probe_rows], sequence_length
        )

    def compute_metrics(self, tracker: StateTracker) -> dict[str, StateMetrics]:
        """Run `tracker` along the histories, and return the metrics of each view of its state."""
        views = _read_views(
            self._task, as_pytree(tracker), self._history, self._timesteps, self._episodes
        )
        return {name: self._score_view(np.asarray(vectors)) for name, vectors in views.items()}

    def _score_view(self, vectors: Vectors) -> StateMetrics:
        folds = self._episodes[self._probe_rows] % _PROBE_FOLD_COUNT
        reward_r2 = np.nan
        if len(np.unique(folds)) == _PROBE_FOLD_COUNT:
            reward_r2 = compute_decoding_r2(vectors[self._probe_rows], self._probe_targets, folds)
        return StateMetrics(
            sufficiency=compute_sufficiency(vectors, self._classes, self._episodes),
            minimality=compute_minimality(vectors, self._classes),
            reward_r2=reward_r2,
        )


def compute_sufficiency(vectors: Vectors, classes: Indices, episodes: Indices) -> float:
    """Compute how often a state's nearest neighbor from another episode has the same class.

    Args:
        vectors: The state after each history.
        classes: Each history's class.
        episodes: The episode that each history comes from.

    Returns:
        The fraction among the histories whose class occurs in two or more episodes, or NaN if there
        are none.
    """
    _, first_occurrence, class_index = np.unique(classes, return_index=True, return_inverse=True)
    spans_episodes = (
        np.bincount(class_index, episodes != episodes[first_occurrence][class_index]) > 0
    )
    queries = _subsample_rows(spans_episodes[class_index], _MAX_QUERY_COUNT)
    if not len(queries):
        return np.nan
    centered = vectors - vectors.mean(0, dtype=float)
    # Squared distances minus the query's squared norm, which does not affect their order.
    distances = -2 * centered[queries] @ centered.T
    distances += np.vecdot(centered, centered)
    distances[episodes[queries, None] == episodes] = np.inf
    return float(np.mean(classes[distances.argmin(1)] == classes[queries]))


def compute_minimality(vectors: Vectors, classes: Indices) -> float:
    """Compute 1 − within-class variance / total variance, over classes that occur at least twice.

    Args:
        vectors: The state after each history.
        classes: Each history's class.

    Returns:
        The minimality, or NaN if there are fewer than two such classes or the states are constant.
    """
    is_repeated = np.bincount(classes)[classes] > 1
    _, class_index, counts = np.unique(
        classes[is_repeated], return_inverse=True, return_counts=True
    )
    vectors = vectors[is_repeated].astype(float)
    if len(counts) < 2 or not np.ptp(vectors, 0).any():
        return np.nan
    means = np.column_stack([np.bincount(class_index, column) / counts for column in vectors.T])
    within_variance = np.sum((vectors - means[class_index]) ** 2) / (len(vectors) - len(counts))
    return float(1 - within_variance / vectors.var(0, ddof=1).sum())


def _sample_exploring_history(
    task: Task, mdp_step_count: int
) -> tuple[History, Bool[np.ndarray, "time episodes"]]:
    """Return ε-greedy Bayes episodes and their mask, cut to the steps that have valid classes."""
    episode_count = max(_SAMPLED_STEP_COUNT // mdp_step_count, _MIN_EPISODE_COUNT)
    agent = task.bayes_agent(HISTORY_EPSILONS["exploring"])
    key = derive_key(0, Stream.MACHINES, 1)
    history = jax.device_get(_collect_episodes(task, agent, key, episode_count))
    # In a truncated belief MDP, the classes of the last step depend only on the next reward.
    is_truncated = mdp_step_count != task.horizon
    valid_step_count = max(mdp_step_count - 1, 1) if is_truncated else mdp_step_count
    step_count = min(valid_step_count, int(history.mask.sum(0).max()))
    mask = np.asarray(history.mask[:step_count]) > 0
    return History(history.first_observation, index_tree(history.steps, slice(step_count))), mask


def _compute_reward_targets(belief_mdp: BeliefMDP, beliefs: Indices, length: int) -> Vectors:
    """Return the expected rewards of random action sequences, reduced to their span by an SVD."""
    sequences = np.random.default_rng(0).integers(
        belief_mdp.mdp.action_count, size=(_ACTION_SEQUENCE_COUNT, length)
    )
    rewards = np.hstack([belief_mdp.predict_rewards(actions)[beliefs] for actions in sequences])
    left_vectors, singular_values, _ = np.linalg.svd(rewards - rewards.mean(0), full_matrices=False)
    return (left_vectors * singular_values)[:, singular_values > 1e-9 * np.linalg.norm(rewards)]


def _mark_distinct_histories(
    actions: Int[np.ndarray, "time episodes"],
    signals: Int[np.ndarray, "time episodes"],
    mask: Bool[np.ndarray, "time episodes"],
) -> Bool[np.ndarray, "time episodes"]:
    """Return which steps of `mask` are the first occurrence of the history that leads to them."""
    is_first = np.zeros_like(mask)
    prefix_id = previous_action = np.zeros(mask.shape[1], int)
    for step, signal in enumerate(signals):
        keys = hash_rows(np.column_stack([prefix_id, previous_action, signal, mask[step]]))
        _, first_episodes, prefix_id = np.unique(keys, return_index=True, return_inverse=True)
        is_first[step, first_episodes] = True
        previous_action = actions[step]
    return is_first & mask


def _subsample_rows(mask: Bool[np.ndarray, " rows"], max_count: int) -> np.ndarray:
    """Return the indices of up to `max_count` random rows of `mask`, with a fixed seed."""
    return np.random.default_rng(0).permutation(np.flatnonzero(mask))[:max_count]


@jax.jit(static_argnames="episode_count")
def _collect_episodes(task: Task, agent: Agent, key: PRNGKeyArray, episode_count: int) -> History:
    return task.play(agent, key, episode_count)[0]


@jax.jit
def _read_views(
    task: Task, tracker: StateTracker, history: History, timesteps: Array, episodes: Array
) -> dict[str, Array]:
    states = index_tree(track_states(tracker, history), (timesteps, episodes))
    views = get_views(tracker, task.observation_size)
    return {name: jax.vmap(view.read)(states) for name, view in views.items()}
