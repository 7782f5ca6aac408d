"""Improvement of a lower bound by point-based backups along the trajectories of its own policy.

While the gap between the bounds is large, the upper bound's policy is a poor guide to the beliefs
that matter. These backups do not use it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcmeta.pomdp.backups import AlphaVectorsByStep, BellmanOperator, deduplicate_vectors
from pcmeta.pomdp.beliefs import BeliefMatrix, hash_beliefs, stack_rows

_ITERATION_COUNT = 4
_EPSILON = 0.1  # of the ε-greedy policy that samples the beliefs
# A timestep is also backed up at the beliefs of timesteps this near, so its vectors generalise.
_WINDOW_RADIUS = 2
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 8, 512
_COST_PER_STEP = 2e6
_COST_PER_SUCCESSOR_ENTRY = 30


class WeightedBeliefs(NamedTuple):
    """A weighted sample of one timestep's beliefs."""

    beliefs: BeliefMatrix
    weights: Float[np.ndarray, " beliefs"]


def compute_sample_size(
    bellman: BellmanOperator, example_beliefs: BeliefMatrix, step_count: int, budget: float
) -> int:
    """Compute the `sample_size` at which `improve_lower_bound` stays within a budget.

    Args:
        bellman: The backups of the model.
        example_beliefs: Reachable beliefs, from which the cost per belief is estimated.
        step_count: The number of timesteps.
        budget: The limit on the cost.

    Returns:
        The number of beliefs per timestep, or 0 if that is too few to be useful.
    """
    entry_count = bellman.belief_filter.count_successor_entries(example_beliefs).mean()
    cost_per_belief = _COST_PER_SUCCESSOR_ENTRY * entry_count + bellman.vector_cost
    budget_per_step = budget / (_ITERATION_COUNT * step_count) - _COST_PER_STEP
    sample_size = int(budget_per_step / ((2 * _WINDOW_RADIUS + 1) * cost_per_belief))
    return min(sample_size, _MAX_SAMPLE_SIZE) if sample_size >= _MIN_SAMPLE_SIZE else 0


def improve_lower_bound(
    bellman: BellmanOperator,
    start: BeliefMatrix,
    vectors: AlphaVectorsByStep,
    sample_size: int,
    max_vectors: int,
) -> AlphaVectorsByStep:
    """Alternate between sampling the beliefs of the current policy and backing up at them.

    Args:
        bellman: The backups of the model.
        start: The initial belief, [1, states].
        vectors: The alpha vectors of the initial lower bound, for each timestep and the tail.
        sample_size: The maximum number of beliefs to sample per timestep.
        max_vectors: The maximum number of alpha vectors to keep per timestep.

    Returns:
        The iterate with the highest value at `start`, which may be `vectors` itself.
    """
    rng, best_vectors = np.random.default_rng(0), vectors
    for _ in range(_ITERATION_COUNT):
        samples = sample_policy_beliefs(bellman, start, vectors, sample_size, rng)
        vectors = _back_up_samples(bellman, samples, vectors[-1], max_vectors)
        best_vectors = max(best_vectors, vectors, key=lambda steps: (start @ steps[0].T).max())
    return best_vectors


def sample_policy_beliefs(
    bellman: BellmanOperator,
    start: BeliefMatrix,
    vectors: AlphaVectorsByStep,
    sample_size: int,
    rng: np.random.Generator,
) -> list[WeightedBeliefs]:
    """Sample each timestep's beliefs under the ε-greedy one-step lookahead policy of `vectors`."""
    samples = [WeightedBeliefs(start, np.ones(1))]
    for next_vectors in vectors[1:-1]:
        beliefs, weights = samples[-1]
        edges = bellman.belief_filter.expand_beliefs(beliefs)
        if not len(edges.source):
            samples.append(samples[-1])  # every episode has ended, so the beliefs are arbitrary
            continue
        actions = bellman.back_up_beliefs(beliefs, edges.optimize_format(), next_vectors).actions
        is_greedy = edges.source_action % bellman.action_count == actions[edges.source]
        action_probability = _EPSILON / bellman.action_count + (1 - _EPSILON) * is_greedy
        occupancy = weights[edges.source] * action_probability * edges.probability
        successors = WeightedBeliefs(edges.successor, occupancy / occupancy.sum())
        samples.append(_subsample_beliefs(successors, sample_size, rng))
    return samples


def _subsample_beliefs(
    population: WeightedBeliefs, sample_size: int, rng: np.random.Generator
) -> WeightedBeliefs:
    """Select up to `sample_size` distinct beliefs, with unbiased weights, by priority sampling."""
    _, first_indices, groups = np.unique(
        hash_beliefs(population.beliefs), return_index=True, return_inverse=True
    )
    weights = np.bincount(groups, population.weights)
    priorities = weights / (1 - rng.random(len(weights)))
    order = np.argsort(-priorities)
    kept, threshold = order[:sample_size], priorities[order[sample_size:]].max(initial=0)
    beliefs = population.beliefs[first_indices[kept]]
    return WeightedBeliefs(beliefs, np.maximum(weights[kept], threshold))


def _back_up_samples(
    bellman: BellmanOperator,
    samples: list[WeightedBeliefs],
    tail_vectors: np.ndarray,
    max_vectors: int,
) -> AlphaVectorsByStep:
    """Back up from `tail_vectors`, keeping at each timestep the vectors with the most weight."""
    vectors = [tail_vectors]
    for step in reversed(range(len(samples))):
        window = samples[max(step - _WINDOW_RADIUS, 0) : step + _WINDOW_RADIUS + 1]
        beliefs = stack_rows([sample.beliefs for sample in window])
        weights = np.concatenate([sample.weights for sample in window])
        edges = bellman.belief_filter.expand_beliefs(beliefs).optimize_format()
        backup = bellman.back_up_beliefs(beliefs, edges, vectors[-1])
        built = bellman.build_alpha_vectors(backup, edges, vectors[-1], np.arange(len(weights)))
        first_indices, groups = deduplicate_vectors(built)
        top_groups = np.argsort(-np.bincount(groups, weights))[:max_vectors]
        vectors.append(built[first_indices[top_groups]])
    return vectors[::-1]
