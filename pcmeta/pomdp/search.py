"""Point-based search that tightens a lower and an upper bound over a growing set of beliefs.

Each iteration interpolates every successor of the set as a convex combination of its members.
That defines a finite MDP over the set, the *interpolation MDP*, whose value is an upper bound.
Point-based backups at the same beliefs give a lower bound. The gap at the initial belief is at most
the sum of the interpolation errors of the lower bound, over the edges that the MDP's optimal policy
takes. The successors with the largest terms are added to the set.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from pcmeta.pomdp.backups import (
    AlphaVectors,
    AlphaVectorsByStep,
    BellmanOperator,
    deduplicate_vectors,
    find_best_vectors,
)
from pcmeta.pomdp.beliefs import (
    BeliefMatrix,
    hash_beliefs,
    sample_reachable,
    select_new_beliefs,
    stack_rows,
)
from pcmeta.pomdp.interpolation import interpolate_beliefs
from pcmeta.pomdp.limits import MAX_ENTRIES
from pcmeta.pomdp.storage import estimate_product_cost, optimize_matrix_format
from pcmeta.pomdp.trajectories import compute_sample_size, improve_lower_bound
from pcmeta.utils.progress import track_stage

# The budget at effort 1. One unit of cost is roughly a nanosecond on one core.
BASE_BUDGET = 4e9
MAX_VECTORS = 256  # per timestep
# The search stops at this gap, relative to the largest return that the rewards allow.
GAP_TOLERANCE = 1e-9
# From this many states on, the upper bound stays near its value at the corners and guides the
# search poorly. A fraction of the budget is then reserved for `improve_lower_bound`.
_LARGE_STATE_COUNT = 200
_RESERVED_BUDGET_FRACTION = 1 / 3
# The factor by which an iteration grows the belief set. The search stops below the minimum.
_MIN_GROWTH, _MAX_GROWTH = 1.05, 1.5
# The cost that a timestep may spend on candidate alpha vectors, before it prunes them.
_CANDIDATE_BUDGET = 4e6
# Occupancies are those of an ε-greedy policy, so that beliefs off the greedy path are also refined.
_EPSILON = 0.02


class ReturnBounds(NamedTuple):
    """A lower and an upper bound on the optimal return from the initial belief."""

    lower: float
    upper: float


class TailBounds(NamedTuple):
    """Bounds on the value after the last timestep that the search backs up.

    Attributes:
        lower_vectors: The alpha vectors of a lower bound.
        informed_vectors: The vectors of the fast informed bound, an upper bound at any belief.
        upper_values: An upper bound at each belief of the search, or one for all of them.
    """

    lower_vectors: AlphaVectors
    informed_vectors: AlphaVectors
    upper_values: Float[np.ndarray, " beliefs"] | float


class BoundSearchResult(NamedTuple):
    """The `bounds` on the return, and each timestep's alpha `vectors` for the lower bound."""

    bounds: ReturnBounds
    vectors: AlphaVectorsByStep


def compute_vector_limit(bellman: BellmanOperator, step_count: int) -> int:
    """Return the limit on alpha vectors per timestep, for `step_count` steps of `bellman`."""
    return max(1, min(MAX_VECTORS, MAX_ENTRIES // ((step_count + 1) * bellman.state_count)))


def tighten_bounds(
    bellman: BellmanOperator,
    start: BeliefMatrix,
    step_count: int,
    budget: float,
    infinite_tail: TailBounds | None = None,
) -> BoundSearchResult:
    """Bound the optimal return, refining until the bounds meet or the budget is spent.

    Args:
        bellman: The backups of the model.
        start: The initial belief, [1, states].
        step_count: The number of timesteps that each iteration backs up.
        budget: The approximate limit on the cost. The first iteration always runs.
        infinite_tail: Initial bounds on the infinite-horizon value. If given, each iteration starts
            from the bounds that the previous one reached, and the result bounds the
            infinite-horizon return. Otherwise the horizon is `step_count`.

    Returns:
        The bounds at `start`, and the alpha vectors that attain the lower one.
    """
    state_count = bellman.state_count
    capacity = max(MAX_ENTRIES // max(step_count, bellman.action_count), state_count + 1)
    beliefs = _sample_initial_beliefs(bellman, start, step_count)[:capacity]
    # No values are known yet. With any convex function, interpolation prefers nearby points.
    value_estimates = (beliefs**2).sum(1)
    zero_vector = np.zeros((1, state_count))
    tail = infinite_tail or TailBounds(zero_vector, zero_vector, 0.0)
    max_return = np.abs(bellman.rewards).max() * (bellman.gamma ** np.arange(step_count)).sum()

    reserve = _RESERVED_BUDGET_FRACTION * budget if state_count >= _LARGE_STATE_COUNT else 0.0
    sample_size = compute_sample_size(bellman, beliefs[state_count:], step_count, reserve)
    if sample_size:
        budget -= reserve

    lower, upper, vectors, total_budget = -np.inf, np.inf, [], budget
    while True:
        with track_stage("planning: tightening the bounds") as stage:
            stage.fraction = 1 - budget / total_budget
            iteration = _SearchIteration(
                bellman, beliefs, value_estimates, step_count, tail, budget
            )
        budget -= iteration.cost
        upper = min(upper, iteration.bounds.upper)
        if iteration.bounds.lower >= lower:
            lower, vectors = iteration.bounds.lower, iteration.vectors
        has_converged = upper - lower <= GAP_TOLERANCE * max_return
        # The cost can be quadratic in the size of the set, so the last iterations grow it less.
        growth = min(_MAX_GROWTH, np.sqrt(max(budget, 0) / iteration.cost))
        belief_count = beliefs.shape[0]
        max_added = min(int(growth * belief_count), capacity) - belief_count
        added = iteration.select_edges_to_add(max(max_added, 0))
        if has_converged or growth < _MIN_GROWTH or not (len(added) or infinite_tail):
            break
        beliefs = stack_rows([beliefs, iteration.successors[added]])
        value_estimates = np.concatenate(
            [iteration.mean_upper_values, iteration.successor_estimates[added]]
        )
        if infinite_tail:
            tail = iteration.make_tail_bounds(added)

    if sample_size and not has_converged:
        vector_limit = compute_vector_limit(bellman, step_count)
        vectors = improve_lower_bound(bellman, start, vectors, sample_size, vector_limit)
        lower = _evaluate_vectors(vectors[0], start)
    return BoundSearchResult(ReturnBounds(lower, max(lower, upper)), vectors)


def _sample_initial_beliefs(
    bellman: BellmanOperator, start: BeliefMatrix, step_count: int
) -> BeliefMatrix:
    """Return the corners of the simplex, then `start`, then a few reachable beliefs."""
    required = stack_rows([sparse.eye_array(bellman.state_count, format="csr"), start])
    samples = sample_reachable(bellman.belief_filter, start, step_count)
    samples = bellman.belief_filter.truncate_to_entry_limit(select_new_beliefs(samples, required))
    return stack_rows([required, samples])


def _evaluate_vectors(vectors: AlphaVectors, belief: BeliefMatrix) -> float:
    return float((vectors @ belief.toarray()[0]).max())


class _SearchIteration:
    """Both bounds over a fixed set of beliefs, backed up from `tail` for `step_count` steps.

    `beliefs` begins with the corners, followed by the initial belief. The interpolation weights are
    chosen once, from `value_estimates`, and used at every timestep. The bounds are valid for any
    estimates.

    Attributes:
        bounds: The bounds at the initial belief.
        vectors: Each timestep's alpha vectors.
        cost: The cost of the iteration.
        successors: The successor belief of each edge from `beliefs`.
        mean_upper_values: The upper bound at each belief, averaged over timesteps with discounting.
        successor_estimates: An estimate of the same at `successors`.
    """

    def __init__(
        self,
        bellman: BellmanOperator,
        beliefs: BeliefMatrix,
        value_estimates: Float[np.ndarray, " beliefs"],
        step_count: int,
        tail: TailBounds,
        budget: float,
    ) -> None:
        self._bellman, self._beliefs = bellman, beliefs
        self._belief_matrix = optimize_matrix_format(beliefs)
        self._start_index = bellman.state_count
        edges = bellman.belief_filter.expand_beliefs(beliefs)
        self.successors, self._edges = edges.successor, edges.optimize_format()
        self._weights, self.cost = interpolate_beliefs(
            self.successors, beliefs, value_estimates, budget
        )
        self.cost += 3e6 + step_count * (3 * self._weights.nnz + bellman.informed_backup_cost)
        discounts = bellman.gamma ** np.arange(step_count)
        self._step_weights = discounts / discounts.sum()

        # If even the first iteration exceeds the budget, fewer vectors limit its cost.
        comparison_cost = estimate_product_cost(self._edges.successor)
        cost_per_vector = step_count * (comparison_cost + bellman.vector_cost)
        vectors_in_budget = max(8, int(budget / cost_per_vector))
        self._max_vectors = min(compute_vector_limit(bellman, step_count), vectors_in_budget)
        self._max_candidates = max(self._max_vectors, int(_CANDIDATE_BUDGET / bellman.vector_cost))

        policy = self._back_up_upper_bound(step_count, tail)
        self._back_up_lower_bound(policy, self._compute_occupancies(policy), tail)
        self.bounds = ReturnBounds(
            lower=_evaluate_vectors(self.vectors[0], beliefs[[self._start_index]]),
            upper=float(self._upper_values[self._start_index]),
        )

    def select_edges_to_add(self, max_count: int) -> Int[np.ndarray, " edges"]:
        """Return up to `max_count` edges to distinct new beliefs that add most to the gap."""
        hashes, first_edges, groups = np.unique(
            hash_beliefs(self.successors), return_index=True, return_inverse=True
        )
        is_new = ~np.isin(hashes, hash_beliefs(self._beliefs))
        priorities = np.bincount(groups, self._gap_contributions) * is_new
        top_groups = np.argsort(-priorities, kind="stable")[:max_count]
        edges = first_edges.take(top_groups[priorities[top_groups] > 0])
        extended = stack_rows([self._beliefs, self.successors[edges]])
        max_belief_count = self._bellman.belief_filter.truncate_to_entry_limit(extended).shape[0]
        return edges[: max(max_belief_count - self._beliefs.shape[0], 0)]

    def make_tail_bounds(self, added_edges: Int[np.ndarray, " edges"]) -> TailBounds:
        """Return the bounds at timestep 0, for the beliefs and the successors of `added_edges`."""
        added_values = self._weights[added_edges] @ self._upper_values
        upper_values = np.concatenate([self._upper_values, added_values])
        return TailBounds(self.vectors[0], self._informed_vectors, upper_values)

    def _back_up_upper_bound(
        self, step_count: int, tail: TailBounds
    ) -> Int[np.ndarray, "steps beliefs"]:
        """Solve the interpolation MDP, capped by the fast informed bound, and return its policy."""
        bellman, beliefs, belief_count = self._bellman, self._belief_matrix, self._beliefs.shape[0]
        rewards = beliefs @ bellman.rewards.T
        policy = np.empty((step_count, belief_count), np.int32)
        values = np.broadcast_to(tail.upper_values, belief_count)
        informed_vectors = tail.informed_vectors
        self.mean_upper_values = np.zeros(belief_count)
        for step in reversed(range(step_count)):
            informed_vectors = bellman.back_up_informed_bound(informed_vectors)
            interpolated = bellman.compute_action_values(
                rewards, self._edges, self._weights @ values
            )
            action_values = np.minimum(interpolated, beliefs @ informed_vectors.T)
            policy[step] = action_values.argmax(1)
            values = action_values[np.arange(belief_count), policy[step]]
            self.mean_upper_values += self._step_weights[step] * values
        self._upper_values, self._informed_vectors = values, informed_vectors
        return policy

    def _compute_occupancies(
        self, policy: Int[np.ndarray, "steps beliefs"]
    ) -> Float[np.ndarray, "steps beliefs"]:
        """Return the probability of each belief at each timestep, in the interpolation MDP."""
        occupancies = np.zeros(policy.shape)
        occupancies[0, self._start_index] = 1
        edges_to_beliefs = self._weights.T
        for step in range(len(policy) - 1):
            edge_occupancy = self._compute_edge_occupancy(policy[step], occupancies[step])
            occupancies[step + 1] = edges_to_beliefs @ edge_occupancy
        return occupancies

    def _compute_edge_occupancy(
        self, actions: Int[np.ndarray, " beliefs"], occupancy: Float[np.ndarray, " beliefs"]
    ) -> Float[np.ndarray, " edges"]:
        """Return the probability of each edge under the ε-greedy version of `actions`."""
        action_count = self._bellman.action_count
        action_occupancy = np.repeat(occupancy * (_EPSILON / action_count), action_count)
        greedy_indices = np.arange(len(actions)) * action_count + actions
        action_occupancy[greedy_indices] += occupancy * (1 - _EPSILON)
        return action_occupancy[self._edges.source_action] * self._edges.probability

    def _back_up_lower_bound(
        self,
        policy: Int[np.ndarray, "steps beliefs"],
        occupancies: Float[np.ndarray, "steps beliefs"],
        tail: TailBounds,
    ) -> None:
        """Back up the alpha vectors, and accumulate each edge's weighted interpolation error."""
        bellman, beliefs, edges = self._bellman, self._belief_matrix, self._edges
        self.vectors = [tail.lower_vectors]
        self._gap_contributions, mean_error = np.zeros((2, len(edges.source)))
        values = find_best_vectors(beliefs, tail.lower_vectors).values
        for step in reversed(range(len(policy))):
            next_vectors, occupancy = self.vectors[-1], occupancies[step]
            backup = bellman.back_up_beliefs(beliefs, edges, next_vectors)
            error = self._step_weights[step] * (self._weights @ values - backup.successor_values)
            self._gap_contributions += self._compute_edge_occupancy(policy[step], occupancy) * error
            mean_error += error
            values = backup.values

            selected = _prune_indices(np.arange(len(values)), occupancy, self._max_candidates)
            candidates = bellman.build_alpha_vectors(backup, edges, next_vectors, selected)
            self.cost += bellman.estimate_backup_cost(edges, len(next_vectors), len(candidates))
            first_indices, groups = deduplicate_vectors(candidates)
            group_occupancy = np.bincount(groups, occupancy[selected])
            kept = _prune_indices(first_indices, group_occupancy, self._max_vectors)
            self.vectors.append(candidates[kept])
        self.vectors.reverse()
        self.successor_estimates = self._weights @ self.mean_upper_values - mean_error


def _prune_indices(
    indices: Int[np.ndarray, " beliefs"], occupancy: Float[np.ndarray, " beliefs"], max_count: int
) -> Int[np.ndarray, " kept"]:
    """Keep up to `max_count` of `indices`: half by highest `occupancy`, and half by lowest index.

    A low index is a belief that was added early, and those are spread widely over the simplex.
    """
    if len(indices) <= max_count:
        return indices
    sort_keys = indices.copy()
    sort_keys[np.argsort(-occupancy)[: (max_count + 1) // 2]] = -1
    return np.sort(indices[np.argsort(sort_keys)[:max_count]])
