"""Compute the gradients and Hessians of a batch of scalar functions, in forward mode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class ValueAndDerivatives(NamedTuple):
    """The value of each function of a batch at its own point, and its first two derivatives."""

    value: Float[Any, " batch"]
    gradient: Float[Any, "batch size"]
    hessian: Float[Any, "batch size size"]


def compute_derivatives(
    function: Callable[[Array], Array], points: Float[Array, "batch size"]
) -> ValueAndDerivatives:
    """Evaluate a batched function with its gradients and Hessians.

    They are assembled from the first and second directional derivatives along e_i + e_j for
    i ≤ j, which is much faster than nested calls of `jax.jacfwd`.

    Args:
        function: Maps shape [batch, size] to [batch]. Each result depends only on its own row.
        points: The arguments.
    """
    size = points.shape[1]
    rows, columns = np.triu_indices(size)
    directions = np.eye(size)[rows] + np.eye(size)[columns]
    direction_index = np.zeros((size, size), int)
    direction_index[rows, columns] = direction_index[columns, rows] = np.arange(len(rows))

    def differentiate_along(direction: Array) -> tuple[Array, Array, Array]:
        tangents = (jnp.broadcast_to(direction, points.shape),)

        def compute_value_and_slope(primals: Array) -> tuple[Array, Array]:
            return jax.jvp(function, (primals,), tangents)

        (value, slope), (_, curvature) = jax.jvp(compute_value_and_slope, (points,), tangents)
        return value, slope, curvature

    differentiate_all = jax.vmap(differentiate_along, out_axes=(None, 1, 1))
    value, slopes, curvatures = differentiate_all(jnp.asarray(directions))
    # Along e_i + e_j the curvature is H_ii + 2 H_ij + H_jj, and so along 2 e_i it is 4 H_ii.
    diagonal = curvatures[:, direction_index.diagonal()] / 4
    hessian = (curvatures[:, direction_index] - diagonal[:, :, None] - diagonal[:, None, :]) / 2
    return ValueAndDerivatives(value, slopes[:, direction_index.diagonal()] / 2, hessian)
