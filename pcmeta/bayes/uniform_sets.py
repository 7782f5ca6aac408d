"""Beliefs that are uniform over a set of candidates."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def find_nearest_uniform_set(vector: Float[Array, " size"]) -> Bool[Array, " size"]:
    """Return the set S whose uniform distribution is nearest to `vector`.

    That is the S that maximizes (2 Σ_S `vector` − 1) / |S|.
    """
    top_sets = vector >= vector[:, None]  # the optimum consists of the largest entries
    best = jnp.argmax((2 * jnp.sum(top_sets * vector, 1) - 1) / top_sets.sum(1))
    return top_sets[best]
