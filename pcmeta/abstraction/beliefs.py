"""Breadth-first expansion of the beliefs that are reachable in a task, in float64.

Without merging, the result is the tree of histories (`histories.history_tree`). With equal beliefs
merged, it is the belief MDP (`controllers.belief_mdp`).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from pcmeta.protocols import (
    Experience,
    FiniteBeliefTracker,
    HasTermination,
    State,
    implements_protocol,
)
from pcmeta.utils.batching import map_in_batches
from pcmeta.utils.pytrees import concatenate_trees, count_rows, index_tree

_MAX_BATCH_SIZE = 512
_MAX_BATCH_ELEMENTS = 1_000_000  # array elements in the outcomes of one batch
# A level is expanded in chunks of this many batches, so that it stops soon after reaching the
# belief limit, and the outcomes of a whole level need not fit in memory.
_BATCHES_PER_CHUNK = 64
_KEY_MANTISSA_BITS = 36  # beliefs that agree to this precision are equal


class BeliefBranches(NamedTuple):
    """The non-terminal outcomes of positive probability of some belief-action pairs.

    Attributes:
        source: The index of each branch's belief-action pair, in ascending order.
        probability: The branch's probability, given that pair.
        experience: The branch's action, reward and observation, as an `Experience` of NumPy arrays.
    """

    source: Int[np.ndarray, " branches"]
    probability: Float[np.ndarray, " branches"]
    experience: Any


class BeliefExpansion(NamedTuple):
    """The result of taking one step from some belief-action pairs.

    Attributes:
        rewards: Each pair's expected reward.
        termination_probability: The probability that the step ends the episode.
        branches: The outcomes after which the episode continues.
    """

    rewards: Float[np.ndarray, " pairs"]
    termination_probability: Float[np.ndarray, " pairs"]
    branches: BeliefBranches


class BeliefGraph(NamedTuple):
    """The reachable beliefs in breadth-first order, and the transitions between them.

    Attributes:
        beliefs: The beliefs, stacked.
        depth: The timestep at which each belief first occurs.
        initial_indices: The index in `beliefs` of each initial belief.
        rewards: The expected reward of each action.
        termination_probability: The probability that each action ends the episode. Beliefs that
            first occur at the last expanded step have no branches, and a probability of 1.
        branches: The edges. Their `source` is belief × actions + action.
        successors: The belief that each branch leads to.
        step_count: The number of steps that the graph covers. It is less than the horizon only if
            the next step would exceed the belief limit.
    """

    beliefs: State
    depth: Int[np.ndarray, " beliefs"]
    initial_indices: Int[np.ndarray, " starts"]
    rewards: Float[np.ndarray, "beliefs actions"]
    termination_probability: Float[np.ndarray, "beliefs actions"]
    branches: BeliefBranches
    successors: Int[np.ndarray, " branches"]
    step_count: int


class BeliefDynamics:
    """A belief tracker's methods, applied in float64 to any number of stacked beliefs.

    Args:
        reference: The belief tracker. It must be a pytree.
        first_observations: The observations that an episode can begin with, [starts, features].
        use_expected_rewards: Whether to call `reference.expected_rewards`, which only a Bayes
            reference has. Otherwise the expected reward is the mean over `reference.outcomes`.

    Attributes:
        initial_beliefs: The belief after each of `first_observations`, stacked.
        outcome_count: The number of outcomes that `reference` lists for an action.
        belief_size: The number of array elements in a belief.
        batch_size: The number of rows in each compiled call.
    """

    @jax.enable_x64()
    def __init__(
        self,
        reference: FiniteBeliefTracker,
        first_observations: np.ndarray,
        *,
        use_expected_rewards: bool = False,
    ) -> None:
        self._reference = reference
        self._use_expected_rewards = use_expected_rewards
        initial_beliefs = jax.vmap(reference.initial_state)(jnp.asarray(first_observations))
        self.initial_beliefs = jax.device_get(initial_beliefs)
        belief = index_tree(self.initial_beliefs, 0)
        probabilities, _ = jax.eval_shape(reference.outcomes, belief, np.int32(0))
        self.outcome_count = len(probabilities)
        self.belief_size = sum(leaf.size for leaf in jax.tree.leaves(belief))
        elements_per_row = self.outcome_count * (self.belief_size + first_observations[0].size)
        self.batch_size = int(np.clip(_MAX_BATCH_ELEMENTS // elements_per_row, 1, _MAX_BATCH_SIZE))

    def expand_beliefs(self, beliefs: State, actions: Int[np.ndarray, " pairs"]) -> BeliefExpansion:
        """List the outcomes of taking `actions[i]` in `beliefs[i]`, for each i."""
        list_outcomes = functools.partial(
            _list_outcomes, use_expected_rewards=self._use_expected_rewards
        )
        outcomes = self._map_rows(list_outcomes, beliefs, np.int32(actions))
        source, outcome = np.nonzero(outcomes.probabilities * ~outcomes.is_terminal)
        branches = BeliefBranches(
            source=source,
            probability=outcomes.probabilities[source, outcome],
            experience=index_tree(outcomes.experiences, (source, outcome)),
        )
        termination_probability = np.sum(outcomes.probabilities * outcomes.is_terminal, -1)
        return BeliefExpansion(outcomes.expected_reward, termination_probability, branches)

    def update_beliefs(self, beliefs: State, branches: BeliefBranches) -> State:
        """Return the belief after each of `branches`, whose `source` indexes `beliefs`."""
        sources = index_tree(beliefs, branches.source)
        return self._map_rows(_update_beliefs, sources, branches.experience)

    @jax.enable_x64()
    def _map_rows(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Call `function(reference, *arguments)` on batches of one size, so it compiles once."""
        return map_in_batches(
            lambda batch: function(self._reference, *batch), arguments, self.batch_size
        )


def build_belief_graph(
    dynamics: BeliefDynamics,
    action_count: int,
    horizon: int,
    *,
    max_belief_count: int,
    merge_equal_beliefs: bool,
) -> BeliefGraph:
    """Expand every belief that is reachable in fewer than `horizon` steps.

    Args:
        dynamics: The initial beliefs and the belief tracker.
        action_count: The number of actions.
        horizon: The number of steps in an episode.
        max_belief_count: Expansion stops before a step that would exceed this many beliefs.
        merge_equal_beliefs: Whether equal beliefs share a node, even at different timesteps.
            Otherwise the graph is a tree.

    Returns:
        The graph. Its `step_count` tells whether it reaches `horizon`.
    """
    registry = _BeliefRegistry(merge_equal_beliefs)
    initial_indices, frontier = registry.add_beliefs(dynamics.initial_beliefs)
    max_belief_count = max(max_belief_count, registry.count)
    frontiers, levels, step_count = [], [], horizon
    for step in range(1, horizon + 1):
        frontiers.append(frontier)
        # No belief may follow the last step.
        level, frontier = _expand_level(
            dynamics, frontier, action_count, registry, max_belief_count if step < horizon else 0
        )
        levels.append(level)
        if registry.count > max_belief_count:
            step_count = step
        if frontier is None:
            break

    expansion, successors = concatenate_trees(levels)
    return BeliefGraph(
        beliefs=concatenate_trees(frontiers),
        depth=np.repeat(np.arange(len(frontiers)), list(map(count_rows, frontiers))),
        initial_indices=initial_indices,
        rewards=expansion.rewards.reshape(-1, action_count),
        termination_probability=expansion.termination_probability.reshape(-1, action_count),
        branches=expansion.branches,
        successors=successors,
        step_count=step_count,
    )


def compute_belief_keys(beliefs: State) -> np.ndarray:
    """Return a bytes key for each of `beliefs`, equal for beliefs that differ only by rounding."""
    leaves = [np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(beliefs)]
    # The precision is relative, since later evidence can make a tiny probability large.
    mantissas, exponents = np.frexp(np.hstack(leaves, dtype=float))
    rounded = np.ldexp(np.rint(np.ldexp(mantissas, _KEY_MANTISSA_BITS)), exponents)
    rounded = np.ascontiguousarray(rounded + 0)  # Adding 0 turns −0 into 0.
    return rounded.view(f"V{rounded[0].nbytes}").ravel()


class _BeliefRegistry:
    """Assigns consecutive indices to beliefs, optionally reusing the index of an equal belief."""

    def __init__(self, merge_equal_beliefs: bool) -> None:
        self.count = 0
        self._index_by_key: dict[bytes, int] | None = {} if merge_equal_beliefs else None

    def add_beliefs(self, beliefs: State) -> tuple[np.ndarray, State]:
        """Return the index of each of `beliefs`, and the new beliefs in index order."""
        previous_count, index_by_key = self.count, self._index_by_key
        if index_by_key is None:
            self.count += count_rows(beliefs)
            return np.arange(previous_count, self.count), beliefs
        keys = compute_belief_keys(beliefs).tolist()
        indices = np.array([index_by_key.setdefault(key, len(index_by_key)) for key in keys])
        self.count = len(index_by_key)
        distinct, first_occurrence = np.unique(indices, return_index=True)
        return indices, index_tree(beliefs, first_occurrence[distinct >= previous_count])


class _Level(NamedTuple):
    """The expansion of a frontier, with `source` and `successors` as indices in the whole graph."""

    expansion: BeliefExpansion
    successors: Int[np.ndarray, " branches"]


def _expand_level(
    dynamics: BeliefDynamics,
    frontier: State,
    action_count: int,
    registry: _BeliefRegistry,
    max_belief_count: int,
) -> tuple[_Level, State | None]:
    """Take every action in `frontier`, which holds the beliefs most recently added to `registry`.

    If `registry` exceeds `max_belief_count`, every action of this level ends the episode.

    Returns:
        The level, and the next frontier, or None if there is none.
    """
    previous_count = registry.count
    pair_count = count_rows(frontier) * action_count
    source_offset = previous_count * action_count - pair_count
    chunk_size = _BATCHES_PER_CHUNK * dynamics.batch_size
    expansions, successors, new_beliefs = [], [np.zeros(0, int)], []
    for start in range(0, pair_count, chunk_size):
        pairs = np.arange(start, min(start + chunk_size, pair_count))
        beliefs = index_tree(frontier, pairs // action_count)
        expansion = dynamics.expand_beliefs(beliefs, pairs % action_count)
        branches = expansion.branches
        if registry.count > max_belief_count:
            branches = _remove_branches(branches)
        elif len(branches.source):
            indices, added = registry.add_beliefs(dynamics.update_beliefs(beliefs, branches))
            successors.append(indices)
            new_beliefs.append(added)
        branches = branches._replace(source=source_offset + start + branches.source)
        expansions.append(expansion._replace(branches=branches))

    expansion = concatenate_trees(expansions)
    if registry.count > max_belief_count:
        no_branches = _remove_branches(expansion.branches)
        terminal = BeliefExpansion(expansion.rewards, np.ones(pair_count), no_branches)
        return _Level(terminal, np.zeros(0, int)), None
    next_frontier = concatenate_trees(new_beliefs) if registry.count > previous_count else None
    return _Level(expansion, np.concatenate(successors)), next_frontier


def _remove_branches(branches: BeliefBranches) -> BeliefBranches:
    """Return zero branches with the dtypes and trailing shapes of `branches`."""
    return index_tree(branches, np.zeros(0, int))  # Unlike a slice, this frees the memory.


class _Outcomes(NamedTuple):
    expected_reward: Float[Array, " pairs"]
    probabilities: Float[Array, "pairs outcomes"]
    is_terminal: Bool[Array, "pairs outcomes"]
    experiences: Experience


@jax.jit(static_argnames="use_expected_rewards")
def _list_outcomes(
    reference: Any, beliefs: State, actions: Array, use_expected_rewards: bool
) -> _Outcomes:
    def list_pair_outcomes(belief: State, action: Array) -> _Outcomes:
        probabilities, experiences = reference.outcomes(belief, action)
        if use_expected_rewards:
            expected_reward = reference.expected_rewards(belief)[action]
        else:
            expected_reward = probabilities @ experiences.reward
        is_terminal = jnp.zeros(len(probabilities), bool)
        if implements_protocol(reference, HasTermination):
            is_terminal = jnp.logical_or(is_terminal, reference.ends(belief, action))
        return _Outcomes(expected_reward, probabilities, is_terminal, experiences)

    return jax.vmap(list_pair_outcomes)(beliefs, actions)


@jax.jit
def _update_beliefs(reference: Any, beliefs: State, experiences: Experience) -> State:
    return jax.vmap(reference.update)(beliefs, experiences)
