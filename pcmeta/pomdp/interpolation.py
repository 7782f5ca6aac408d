"""Interpolation of an upper bound between beliefs, by linear programming.

The optimal value function is convex. So given upper bounds v_i at the points b_i, any weights
w ≥ 0 with Σ w_i b_i = b give the upper bound Σ w_i v_i at a query b. Minimising it over w is a
linear programme: see Hauskrecht (2000), "Value-function approximations for partially observable
Markov decision processes". Sawtooth interpolation restricts w to the corners and one other point.
This module instead takes a bounded number of simplex pivots, of which the first is such a step.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from pcmeta.pomdp.backups import BLOCK_ENTRIES
from pcmeta.pomdp.beliefs import BeliefMatrix, hash_beliefs, stack_rows
from pcmeta.pomdp.storage import Matrix, estimate_product_cost, optimize_matrix_format, to_dense

_MAX_PIVOTS = 24
_PIVOT_TOLERANCE = 1e-10
_MIN_PROBABILITY = 1e-40  # replaces zeros in a denominator
# After a pivot that scales the basis inverse by more than this, too few digits remain for another.
_MAX_ERROR_GROWTH = 1e9
_FACE_OVERHEAD_COST = 1e6  # of the SciPy calls that restrict the problem to one face

_DenseQueries = Float[np.ndarray, "queries states"]


class Interpolation(NamedTuple):
    """The `weights` of the points for each query, [queries, points], and the `cost` incurred."""

    weights: sparse.csr_array
    cost: float


def interpolate_beliefs(
    queries: BeliefMatrix, points: BeliefMatrix, values: Float[np.ndarray, " points"], budget: float
) -> Interpolation:
    """Write each query as a convex combination of the points, with a low interpolated value.

    Args:
        queries: The beliefs to interpolate, [queries, states].
        points: The known beliefs, [points, states]. They begin with the corners of the simplex,
            in the order of the states.
        values: The value at each point.
        budget: The approximate limit on the cost. It determines the number of pivots.

    Returns:
        Weights ≥ 0 with `weights @ points == queries` that approximately minimise
        `weights @ values`, and the cost. A query that equals a point has weight 1 on that point.
    """
    point_count = points.shape[0]
    hashes = np.concatenate([hash_beliefs(points), hash_beliefs(queries)])
    _, first_indices, groups = np.unique(hashes, return_index=True, return_inverse=True)
    known_groups = np.flatnonzero(first_indices < point_count)
    new_groups = np.flatnonzero(first_indices >= point_count)
    # Sorted by the mean index of their support, adjacent queries tend to lie on the same face.
    mean_support = queries.astype(bool) @ np.arange(queries.shape[1]) / np.diff(queries.indptr)
    order = np.argsort(mean_support[first_indices[new_groups] - point_count], kind="stable")
    new_groups = new_groups[order]

    solver = _BatchedSimplexSolver(points, values, budget / max(len(new_groups), 1))
    solution = _solve_in_blocks(queries[first_indices[new_groups] - point_count], solver)
    known_weights = sparse.eye_array(point_count, format="csr")[first_indices[known_groups]]
    weights = stack_rows([known_weights, solution.weights])
    row_by_group = np.argsort(np.concatenate([known_groups, new_groups]))
    return Interpolation(weights[row_by_group[groups[point_count:]]], solution.cost)


def _solve_in_blocks(queries: BeliefMatrix, solver: _BatchedSimplexSolver) -> Interpolation:
    """Bisect `queries` into blocks, and solve each on the face of the simplex that contains it."""
    (query_count, state_count), point_count = queries.shape, solver.points.shape[0]
    if not query_count:
        return Interpolation(sparse.csr_array((0, point_count)), 0.0)
    is_in_support = np.bincount(queries.indices, minlength=state_count) > 0
    if 2 * is_in_support.sum() <= state_count:
        face_states = np.flatnonzero(is_in_support)
        face_points = np.flatnonzero(solver.points @ ~is_in_support == 0)
        face_solver = _BatchedSimplexSolver(
            solver.points[face_points][:, face_states],
            solver.values[face_points],
            solver.budget_per_query,
        )
        weights, cost = _solve_in_blocks(queries[:, face_states], face_solver)
        entries = weights.data, face_points[weights.indices], weights.indptr
        weights = sparse.csr_array(entries, (query_count, point_count))
        return Interpolation(weights, cost + _FACE_OVERHEAD_COST)
    block_size = max(32, BLOCK_ENTRIES // (point_count + 4 * state_count))
    if query_count <= block_size:
        return solver.solve_queries(queries.toarray())
    middle = block_size * -(-query_count // (2 * block_size))
    first = _solve_in_blocks(queries[:middle], solver)
    second = _solve_in_blocks(queries[middle:], solver)
    return Interpolation(stack_rows([first.weights, second.weights]), first.cost + second.cost)


class _BatchedSimplexSolver:
    """The revised simplex method, vectorised over one linear programme per query.

    The initial basis is the corners, and every iterate is feasible. So stopping early loosens the
    bound but keeps it valid.
    """

    def __init__(
        self, points: BeliefMatrix, values: Float[np.ndarray, " points"], budget_per_query: float
    ) -> None:
        self.points, self.values, self.budget_per_query = points, values, budget_per_query
        # Subtracting the plane through the corners makes the initial dual variables zero.
        objective = values - points @ values[: points.shape[1]]
        self._objective = objective / max(np.abs(objective).max(), np.finfo(float).tiny)

    @cached_property
    def _point_matrix(self) -> Matrix:
        return optimize_matrix_format(self.points)

    @cached_property
    def _pricing_matrix(self) -> Matrix:
        """The constraint matrix with the objective as its last row, [states + 1, points]."""
        objective_row = sparse.csr_array(self._objective[None])
        return optimize_matrix_format(stack_rows([self.points.T, objective_row]))

    @cached_property
    def _fourth_powers(self) -> Matrix:
        return self._point_matrix.T**4

    def solve_queries(self, queries: _DenseQueries) -> Interpolation:
        """Pivot until each of `queries` is optimal or its budget is spent."""
        query_count, state_count = queries.shape
        basis = np.tile(np.arange(state_count), (query_count, 1))
        basis_weights = queries.copy()
        duals = np.zeros((query_count, state_count))
        pivot_cost = self._estimate_pivot_cost()
        max_pivots = int(np.clip(self.budget_per_query / pivot_cost - 1, 1, _MAX_PIVOTS))
        cost = query_count * pivot_cost
        # The basis inverse is I + leftᵀ right, with one rank per pivot. That avoids storing
        # states² numbers per query.
        left, right = np.zeros((2, query_count, max_pivots, state_count))
        step_sizes = self._estimate_step_sizes(queries)
        active = np.arange(query_count)
        for rank in range(max_pivots):
            cost += len(active) * pivot_cost
            entering, is_improving = self._select_entering(duals[active], step_sizes[active])
            active, entering = active[is_improving], entering[is_improving]
            if not len(active):
                break

            # The ratio test selects the point that leaves the basis.
            rows, point = np.arange(len(active)), to_dense(self._point_matrix[entering])
            active_left, active_right = left[active, :rank], right[active, :rank]
            coefficients = np.einsum("qrs,qs->qr", active_right, point)
            direction = point + _combine_rows(coefficients, active_left)
            ratios = np.where(direction > _PIVOT_TOLERANCE, basis_weights[active], np.inf)
            ratios /= np.maximum(direction, _PIVOT_TOLERANCE)
            leaving = ratios.argmin(1)
            step = ratios[rows, leaving]
            basis_weights[active] = np.maximum(basis_weights[active] - step[:, None] * direction, 0)
            basis_weights[active, leaving], basis[active, leaving] = step, entering

            # Update the dual variables and the basis inverse.
            pivot_row = _combine_rows(active_left[rows, :, leaving], active_right)
            pivot_row[rows, leaving] += 1
            pivot_row /= direction[rows, leaving][:, None]
            reduced_cost = self._objective[entering] - np.einsum("qs,qs->q", duals[active], point)
            duals[active] += reduced_cost[:, None] * pivot_row
            direction[rows, leaving] -= 1
            left[active, rank], right[active, rank] = -direction, pivot_row
            error_growth = np.abs(pivot_row).max(1) * np.abs(direction).max(1)
            active = active[error_growth < _MAX_ERROR_GROWTH]
        return Interpolation(self._restore_feasibility(queries, basis, basis_weights), cost)

    def _estimate_pivot_cost(self) -> float:
        point_count, state_count = self.points.shape
        pricing_cost = 0.8 * point_count + estimate_product_cost(self._point_matrix)
        return pricing_cost + 600 + _MAX_PIVOTS * state_count

    def _estimate_step_sizes(self, queries: _DenseQueries) -> Float[np.ndarray, "queries points"]:
        """Approximate the largest feasible weight of each point, 1 / max_s(point(s) / query(s)).

        That is the coefficient of sawtooth interpolation. The 4-norm replaces the maximum, so that
        one matrix product computes it.
        """
        inverse_powers = np.maximum(queries, _MIN_PROBABILITY) ** -4
        return 1 / np.sqrt(np.sqrt(inverse_powers @ self._fourth_powers))

    def _select_entering(
        self,
        duals: Float[np.ndarray, "queries states"],
        step_sizes: Float[np.ndarray, "queries points"],
    ) -> tuple[Int[np.ndarray, " queries"], Bool[np.ndarray, " queries"]]:
        """Return the point that is estimated to lower the objective most, and whether it does."""
        changes = np.column_stack([-duals, np.ones(len(duals))]) @ self._pricing_matrix
        changes *= step_sizes  # the reduced cost alone would favour points with a negligible weight
        entering = changes.argmin(1)
        return entering, changes[np.arange(len(duals)), entering] < -_PIVOT_TOLERANCE

    def _restore_feasibility(
        self,
        queries: _DenseQueries,
        basis: Int[np.ndarray, "queries states"],
        basis_weights: Float[np.ndarray, "queries states"],
    ) -> sparse.csr_array:
        """Return weights that satisfy the constraints despite the pivots' rounding errors.

        The weights of the non-corner points are scaled down until their combination is at most the
        query in every state. The corners get the remainder.
        """
        shape = len(queries), len(self._objective)
        rows, columns = np.nonzero((basis >= queries.shape[1]) & (basis_weights > 0))
        entries = basis_weights[rows, columns], (rows, basis[rows, columns])
        weights = sparse.csr_array(entries, shape)
        combination = to_dense(weights @ self._point_matrix)
        scale = 1 / np.maximum((combination / (queries + 1e-14)).max(1, keepdims=True), 1)
        corner_weights = sparse.csr_array(np.maximum(queries - scale * combination, 0))
        corner_weights.resize(shape)
        return sparse.csr_array(weights * scale) + corner_weights


def _combine_rows(
    coefficients: Float[np.ndarray, "queries rank"], rows: Float[np.ndarray, "queries rank states"]
) -> Float[np.ndarray, "queries states"]:
    return np.einsum("qr,qrs->qs", coefficients, rows)
