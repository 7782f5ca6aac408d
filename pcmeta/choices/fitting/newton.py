"""Maximize a batch of smooth functions on the unit cube, by a damped, projected Newton method.

SciPy's optimizers solve one problem at a time. Here each iteration evaluates all unconverged
problems in one call, and converged ones cost nothing more.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from pcmeta.choices.fitting.derivatives import ValueAndDerivatives
from pcmeta.utils.pytrees import index_tree

_Points = Float[np.ndarray, "problems size"]
_Objective = Callable[[Int[np.ndarray, " problems"], _Points], ValueAndDerivatives]

_MAX_ITERATIONS = 200
_MIN_IMPROVEMENT = 1e-9  # of the value, as the gradient predicts it for a step
_INITIAL_RADIUS = 0.5
_RADIUS_FACTOR = 4  # by which the trust region grows or shrinks


class LocalMaxima(NamedTuple):
    """Each problem's maximizer, and its value, which is −∞ if the objective is undefined there."""

    points: _Points
    values: Float[np.ndarray, " problems"]


def maximize_batch(objective: _Objective, starts: _Points) -> LocalMaxima:
    """Find a local maximum of each of a batch of independent problems.

    Args:
        objective: Takes the indices of some problems and a point for each, and returns their
            values, gradients and Hessians.
        starts: The initial point of each problem, in the unit cube.
    """
    points, active = starts.copy(), np.arange(len(starts))
    current = _replace_nonfinite(objective(active, points))
    radii = np.full(len(points), _INITIAL_RADIUS)
    for _ in range(_MAX_ITERATIONS):
        steps = _compute_steps(points[active], index_tree(current, active), radii[active])
        is_unconverged = np.vecdot(current.gradient[active], steps) > _MIN_IMPROVEMENT
        active, steps = active[is_unconverged], steps[is_unconverged]
        if not active.size:
            break
        proposed_points = np.clip(points[active] + steps, 0, 1)
        proposed = _replace_nonfinite(objective(active, proposed_points))
        is_accepted = proposed.value > current.value[active]
        for target, source in zip((points, *current), (proposed_points, *proposed), strict=True):
            target[active[is_accepted]] = source[is_accepted]
        reduced_radii = np.linalg.norm(steps, axis=1) / _RADIUS_FACTOR
        radii[active] = np.where(is_accepted, radii[active] * _RADIUS_FACTOR, reduced_radii)
    return LocalMaxima(points, current.value)


def _compute_steps(
    points: _Points, derivatives: ValueAndDerivatives, radii: Float[np.ndarray, " problems"]
) -> _Points:
    """Return (|H| + ‖g‖ / radius)⁻¹ g, over the coordinates whose bounds are not active.

    This is an ascent direction for any curvature, is no longer than the radius, and tends to
    Newton's step as g → 0.
    """
    is_free = np.where(derivatives.gradient > 0, points < 1, points > 0)
    gradients = derivatives.gradient * is_free
    hessians = derivatives.hessian * is_free[:, :, None] * is_free[:, None, :]
    eigenvalues, eigenvectors = np.linalg.eigh(hessians)
    damping = np.linalg.norm(gradients, axis=1) / radii + np.finfo(float).tiny
    rotated_steps = np.vecmat(gradients, eigenvectors) / (np.abs(eigenvalues) + damping[:, None])
    return np.matvec(eigenvectors, rotated_steps) * is_free


def _replace_nonfinite(result: ValueAndDerivatives) -> ValueAndDerivatives:
    """Replace a non-finite value with −∞, and a non-finite derivative with 0."""
    return ValueAndDerivatives(
        np.where(np.isfinite(result.value), result.value, -np.inf),
        np.nan_to_num(result.gradient, posinf=0, neginf=0),
        np.nan_to_num(result.hessian, posinf=0, neginf=0),
    )
