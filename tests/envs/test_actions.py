"""Sampling from discrete and continuous action spaces."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np

from pcmeta.envs.actions import ContinuousActions, DiscreteActions


def test_discrete_samples_have_exact_frequencies_and_skip_impossible_actions():
    policy = distrax.Categorical(probs=jnp.array([0, 0.25, 0, 0.75, 0]))
    quantiles = jnp.append(jnp.arange(1000) / 1000, 1 - 2**-24)
    actions = jax.vmap(lambda noise: DiscreteActions(5).sample_action(policy, noise))(quantiles)
    assert np.bincount(actions, minlength=5).tolist() == [0, 250, 0, 751, 0]


def test_grid_probabilities_match_the_frequencies_of_clipped_samples():
    space, sample_count = ContinuousActions((0.0,), (4.0,)), 100_000
    policy = space.make_distribution(jnp.array([0.6, 0.0]))
    noise = space.sample_noise(jax.random.key(0), (sample_count,))
    actions = space.clip_action(space.sample_action(policy, noise))
    counts = np.bincount(np.abs(actions - space.grid).argmin(1), minlength=len(space.grid))
    np.testing.assert_allclose(
        space.compute_probabilities(policy), counts / sample_count, atol=0.005
    )
