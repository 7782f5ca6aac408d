"""PRNG keys and normal samples. Every key derives from a seed and a stream, so none is stored.

The optimization barriers and the formula of `sample_normal` are workarounds for JAX 0.11.2.
"""

import enum
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from pcmeta.backend.workarounds import Workaround, is_enabled


class Stream(enum.IntEnum):
    """An independent sequence of keys for one purpose. Changing a value changes the results."""

    INIT = 0
    TRAINING = 1
    EVALUATION = 2
    ANALYSIS = 3
    REFERENCE = 4
    PROBE = 5
    MINIBATCHES = 6
    STATES = 7
    SUBJECTS = 8
    LANES = 9
    MACHINES = 10


def derive_key(seed: ArrayLike, stream: Stream, *counters: ArrayLike) -> PRNGKeyArray:
    """Return the key of `seed` with `stream` and `counters`, such as an update index, folded in."""
    key = _apply_barrier(jax.random.key(seed, impl="philox4x32"))
    for value in (int(stream), *counters):
        key = _apply_barrier(jax.random.fold_in(key, value))
    return key


def split_key(key: PRNGKeyArray, count: int = 2) -> list[PRNGKeyArray]:
    """Return the keys of `jax.random.split(key, count)`, in a form that compiles faster."""
    return list(_apply_barrier(jax.random.split(key, count)))


def _apply_barrier(keys: Array) -> Array:
    """Stop XLA from emitting the hash function again for each word of each key."""
    return jax.lax.optimization_barrier(keys) if is_enabled(Workaround.KEY_BARRIERS) else keys


def sample_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Draw standard normal float32 samples of `shape` from `key`, by the inverse CDF.

    `jax.random.normal` calls `log1p`, which XLA does not vectorize on a CPU.
    """
    if not is_enabled(Workaround.AVOID_LOG1P):
        return jax.random.normal(key, shape, "float32")
    quantiles = jax.random.uniform(key, (math.prod(shape),), "float32") + 2**-24
    return jax.scipy.special.ndtri(quantiles).reshape(shape)


def sample_antithetic_normal(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Draw standard normal samples that are constant in time and antithetic across episodes.

    This needs few draws, and is unbiased for a sum whose terms each use one (time, episode) entry.

    Args:
        key: A PRNG key.
        shape: (time, episodes, ...).

    Returns:
        Samples of `shape`. The second half of the episodes has the negated samples of the first.
    """
    _, episode_count, *event_shape = shape
    draws = sample_normal(key, (2, math.ceil(episode_count / 2), *event_shape))
    # ±(x − y) / √2 as a matmul. XLA would not vectorize a concatenation, and would repeat the
    # draws at every step.
    signs = jnp.float32([[1, -1], [-1, 1]]) / 2**0.5
    pairs = jnp.tensordot(signs, draws, 1, precision="highest")
    return jnp.broadcast_to(jax.lax.collapse(pairs, 0, 2)[:episode_count], shape)
