"""Advantages and losses against hand-computed values and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from pcmeta.nn import losses

REWARDS, VALUES = jnp.array([[1.0], [2.0], [4.0]]), jnp.array([[0.5], [1.0], [3.0]])
FULL_MASK = jnp.ones((3, 1))


@pytest.mark.parametrize(
    ("mask", "last_value", "lambda_", "targets"),
    [
        (FULL_MASK, 0, 1, [1 + 1 + 1, 2 + 2, 4]),  # terminated: the discounted return
        (FULL_MASK, 8, 1, [1 + 1 + 1 + 1, 2 + 2 + 2, 4 + 4]),  # truncated: bootstrapped
        (FULL_MASK, 0, 0, [1 + 0.5, 2 + 1.5, 4]),  # one-step TD
        (FULL_MASK.at[2].set(0), 0, 0, [1 + 0.5, 2, 3]),  # terminated after two steps
        (FULL_MASK.at[2].set(0), 0, 1, [1 + 1, 2, 3]),
    ],
)
def test_gae_gives_the_expected_value_targets(mask, last_value, lambda_, targets):
    advantage = losses.compute_gae(REWARDS, VALUES, last_value, mask, 0.5, lambda_)
    np.testing.assert_allclose((advantage + VALUES)[:, 0], targets)


def test_the_baseline_is_the_mean_of_the_other_running_episodes():
    advantage = jnp.array([[1.0, 2, 6, 0], [5, 0, 0, 0]])
    mask = jnp.array([[1.0, 1, 1, 0], [1, 0, 0, 0]])
    actual = losses.subtract_leave_one_out_baseline(advantage, mask, 4) * mask
    np.testing.assert_allclose(actual, [[-3, -1.5, 4.5, 0], [5, 0, 0, 0]])


def test_the_bernoulli_log_likelihood_and_its_gradient_are_accurate_for_extreme_logits():
    logits = np.array([-200, -3, 0, 0.5, 200], np.float32)
    targets = np.ones((1, 5, 1), np.float32)

    def compute_log_probs(logits):
        return losses.compute_log_likelihood(logits[None, :, None], targets, binary=True)[0]

    np.testing.assert_allclose(
        compute_log_probs(logits), scipy.special.log_expit(logits), atol=1e-6
    )
    gradients = jax.grad(lambda logits: compute_log_probs(logits).sum())(logits)
    np.testing.assert_allclose(gradients, scipy.special.expit(-logits), atol=1e-6)
