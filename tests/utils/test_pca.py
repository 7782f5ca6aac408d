"""PCA against known axes."""

import jax
import numpy as np
import pytest

from pcmeta.utils.pca import compute_leading_axes, compute_pca, compute_pca_from_covariance

AXES = np.array([[0.8, -0.6], [0.6, 0.8]])


def test_axes_are_sorted_by_variance_with_their_largest_entry_positive():
    points = np.array([[3, 0], [-3, 0], [0, 1], [0, -1]]) @ AXES.T + 100
    variances, axes = compute_pca(points)
    np.testing.assert_allclose(variances, [4.5, 0.5])
    np.testing.assert_allclose(axes, AXES)
    assert compute_pca(np.float32(points)).axes.dtype == np.float64


def test_pca_from_a_covariance_runs_under_jit():
    variances, axes = jax.jit(compute_pca_from_covariance)(AXES * [4.5, 0.5] @ AXES.T)
    np.testing.assert_allclose(variances, [4.5, 0.5], rtol=1e-5)
    np.testing.assert_allclose(axes, AXES, rtol=1e-5)


@pytest.mark.parametrize(("rank", "expected_count"), [(0, 1), (3, 3), (12, 5)])
def test_leading_axes_are_those_of_the_full_pca_up_to_the_rank(rank, expected_count):
    rng = np.random.default_rng(rank)
    points = np.ones((50, 300))
    points[:, ::3] += rng.normal(size=(50, rank)) @ rng.normal(size=(rank, 100))
    axes = compute_leading_axes(np.float32(points), max_count=5)
    np.testing.assert_allclose(axes.T @ axes, np.eye(expected_count), atol=1e-5)
    expected_variances = compute_pca(points).variances[:expected_count]
    np.testing.assert_allclose((points @ axes).var(0), expected_variances, rtol=1e-4)
