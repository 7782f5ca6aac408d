"""Principal component analysis, in NumPy or under `jit`."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

_OVERSAMPLING = 16
_POWER_ITERATION_COUNT = 2
_RANK_TOLERANCE = 1e-9  # a smaller fraction of the largest variance is rounding error in float32


class PrincipalComponents(NamedTuple):
    """The result of a PCA.

    Attributes:
        variances: The variance along each axis, in descending order.
        axes: The axes as columns, each with its entry of largest magnitude positive.
    """

    variances: Float[Any, " size"]
    axes: Float[Any, "size size"]


def compute_pca_from_covariance(covariance: Float[Any, "size size"]) -> PrincipalComponents:
    """Solve C v = λ v for the axes v and the variances λ.

    Args:
        covariance: C, whose array library and precision the result keeps. Any positive multiple of
            it has the same axes.
    """
    xp = covariance.__array_namespace__()
    variances, axes = xp.linalg.eigh(covariance)
    variances, axes = variances[::-1], axes[:, ::-1]
    # The signs that `eigh` returns depend on the linear algebra library.
    return PrincipalComponents(variances, xp.where(axes.max(0) + axes.min(0) < 0, -axes, axes))


def compute_pca(points: Float[np.ndarray, "points size"]) -> PrincipalComponents:
    """Return the principal components of `points` about their mean, in float64."""
    centered = points - points.mean(0, dtype=float)
    return compute_pca_from_covariance(centered.T @ centered / len(points))


def compute_leading_axes(
    points: Float[np.ndarray, "points size"], max_count: int
) -> Float[np.ndarray, "size axes"]:
    """Approximate the leading principal axes of `points`, at a cost that is linear in their size.

    This is the randomized SVD of Halko, Martinsson and Tropp (2011), with a fixed seed. It is exact
    if the rank of the centred points is at most `max_count`.

    Returns:
        Orthonormal columns, by descending variance: as many as that rank, from 1 to `max_count`.
    """
    varying = np.flatnonzero(np.ptp(points, axis=0))
    if not len(varying):
        return np.eye(points.shape[1], 1)
    centered = points[:, varying]
    centered -= centered.mean(0, dtype=float)
    sketch_shape = len(varying), max_count + _OVERSAMPLING
    basis = np.random.default_rng(0).standard_normal(sketch_shape).astype(points.dtype)
    for _ in range(_POWER_ITERATION_COUNT):
        basis = np.linalg.qr(centered.T @ np.linalg.qr(centered @ basis).Q).Q
    variances, rotation = compute_pca(centered @ basis)
    count = min(int(np.count_nonzero(variances > _RANK_TOLERANCE * variances[0])), max_count)
    axes = np.zeros((points.shape[1], count))
    axes[varying] = basis @ rotation[:, :count]
    return axes
