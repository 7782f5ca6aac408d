"""SOAP's padded batches, against the algorithm on each matrix alone in NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pcmeta.training.buckets import assign_buckets
from pcmeta.training.soap import pack_soap_states, refresh_bases, scale_by_soap, unpack_soap_states

SHAPES = [(5, 3), (2, 4), (4, 4), (22, 3), (3, 50)]
B1, B2, MAX_BASIS_SIZE, REFRESH_PERIOD, STEP_COUNT = 0.8, 0.9, 30, 30, 70


def compute_reference_directions(gradients):
    """Return SOAP's direction after each of one matrix's `gradients`, in float64."""
    row_count, column_count = gradients.shape[1:]
    left, right = np.eye(row_count), np.eye(column_count)
    mean = square = left_covariance = right_covariance = 0
    directions = []
    for step, gradient in enumerate(gradients, 1):
        rotated = left.T @ gradient @ right
        mean, square = B1 * mean + (1 - B1) * rotated, B2 * square + (1 - B2) * rotated**2
        left_covariance = B2 * left_covariance + (1 - B2) * gradient @ gradient.T
        right_covariance = B2 * right_covariance + (1 - B2) * gradient.T @ gradient
        adam_direction = mean / (1 - B1**step) / np.sqrt(square / (1 - B2**step))
        directions.append(left @ adam_direction @ right.T)
        if step % REFRESH_PERIOD == 0:
            new_left, new_right = np.linalg.eigh(left_covariance)[1], right
            if column_count <= MAX_BASIS_SIZE:
                new_right = np.linalg.eigh(right_covariance)[1]
            left_change, right_change = new_left.T @ left, right.T @ new_right
            mean = left_change @ mean @ right_change
            square = left_change**2 @ square @ right_change**2
            left, right = new_left, new_right
    return np.array(directions)


def sample_gradients():
    rng = np.random.default_rng(0)
    return [np.float32(rng.normal(size=(STEP_COUNT, *shape))) for shape in SHAPES]


def run_soap(gradients, max_padding_cost):
    """Return the last state, and each matrix's directions."""
    soap = scale_by_soap(B1, B2, MAX_BASIS_SIZE, max_padding_cost)

    def take_step(state, inputs):
        index, matrices = inputs
        directions, state = soap.update(matrices, state, step=index)
        is_due = (index + 1) % REFRESH_PERIOD == 0
        return jax.lax.cond(is_due, refresh_bases, lambda same: same, state), directions

    state = soap.init([each[0] for each in gradients])
    return jax.device_get(jax.lax.scan(take_step, state, (np.arange(STEP_COUNT), gradients)))


@pytest.mark.parametrize(("max_padding_cost", "bucket_count"), [(1, 5), (100, 2)])
def test_padding_does_not_change_the_directions(max_padding_cost, bucket_count):
    gradients = sample_gradients()
    state, directions = run_soap(gradients, max_padding_cost)
    assert len(state.buckets) == bucket_count
    expected = [compute_reference_directions(np.float64(each)) for each in gradients]
    chex.assert_trees_all_close(directions, expected, atol=2e-3)


def test_singular_covariance_keeps_an_orthonormal_basis_outside_the_padding():
    gradients = sample_gradients()
    gradients[0][:, 1:] = gradients[1][:] = 0
    state, _ = run_soap(gradients, 100)
    for statistics in unpack_soap_states(state)[:2]:
        for basis in (statistics.left_basis, statistics.right_basis):
            np.testing.assert_allclose(basis.T @ basis, np.eye(len(basis)), atol=1e-5)


def test_saved_form_is_unpadded_and_restores_the_state_exactly():
    state, _ = run_soap(sample_gradients(), 100)
    unpacked = unpack_soap_states(state)
    assert [statistics.first_moment.shape for statistics in unpacked] == SHAPES
    chex.assert_trees_all_equal(pack_soap_states(state, unpacked), state)


@pytest.mark.parametrize("seed", range(5))
def test_buckets_partition_the_matrices_within_the_cost_limit(seed):
    shapes = [tuple(shape) for shape in np.random.default_rng(seed).integers(1, 60, (12, 2))]
    buckets = assign_buckets(shapes, 40, 1.5)
    assert len(buckets) < len(shapes)
    assert sorted(index for bucket in buckets for index in bucket.indices) == list(range(12))
    unpadded_cost = sum(rows * columns * (rows + columns) for rows, columns in shapes)
    assert sum(bucket.cost for bucket in buckets) <= 1.5 * unpadded_cost
    for bucket in buckets:
        assert np.all((np.array(bucket.shapes) > 40) == (np.array(bucket.padded_shape) > 40))


def test_soap_starts_as_adam_and_then_whitens_correlated_gradients():
    rng = np.random.default_rng(0)
    row_mixing, column_mixing = rng.normal(size=(3, 3)) + 1, rng.normal(size=(2, 2)) + 1
    gradients = np.float32(row_mixing @ rng.normal(size=(6000, 3, 2)) @ column_mixing)

    def compute_directions(transform):
        def take_step(state, index):
            direction, state = transform.update(jnp.asarray(gradients)[index], state, step=index)
            is_due = index % 10 == 9
            return jax.lax.cond(is_due, refresh_bases, lambda same: same, state), direction

        _, directions = jax.lax.scan(take_step, transform.init(gradients[0]), jnp.arange(6000))
        return directions.reshape(-1, 6)

    soap = compute_directions(scale_by_soap(0.0, 0.99, 256))
    adam = compute_directions(optax.with_extra_args_support(optax.scale_by_adam(0.0, 0.99)))
    np.testing.assert_allclose(soap[:10], adam[:10], rtol=1e-4)
    np.testing.assert_allclose(np.cov(soap[2000:].T), np.eye(6), atol=0.15)
    assert np.abs(np.cov(adam[2000:].T) - np.eye(6)).max() > 0.5

    # An axis longer than `max_basis_size` stays correlated. If both are, SOAP equals Adam.
    correlations = np.corrcoef(compute_directions(scale_by_soap(0.0, 0.99, 2))[2000:].T)
    assert abs(correlations[0, 1]) < 0.1 < abs(correlations[0, 2])
    np.testing.assert_allclose(compute_directions(scale_by_soap(0.0, 0.99, 1)), adam, atol=1e-3)
