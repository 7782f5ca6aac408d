"""The distributions of the normal samplers."""

import jax
import numpy as np
import scipy.stats

from pcmeta.backend.prng import sample_antithetic_normal, sample_normal


def test_samples_are_standard_normal():
    samples = np.ravel(sample_normal(jax.random.key(0), (1000, 1000)))
    assert np.isfinite(samples).all()
    assert scipy.stats.kstest(samples, "norm").pvalue > 1e-4


def test_antithetic_samples_are_standard_normal_in_negated_pairs():
    samples = sample_antithetic_normal(jax.random.key(0), (2, 5, 4000))
    np.testing.assert_array_equal(samples[:, 3:], -samples[:, :2])
    np.testing.assert_array_equal(samples[0], samples[1])
    assert scipy.stats.kstest(samples[0, :3].ravel(), "norm").pvalue > 1e-4
