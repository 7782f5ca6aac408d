"""Replacements for operations that are slow, or that can deadlock, on a CPU with JAX 0.11.2."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcmeta.backend.workarounds import Workaround, is_enabled


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """Return log(1 + eˣ). `jax.nn.softplus` calls `log1p`, which is not vectorized on a CPU."""
    if not is_enabled(Workaround.AVOID_LOG1P):
        return jax.nn.softplus(x)
    return jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x)))


softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def compute_eigenvectors(matrices: Array) -> Array:
    """Return the eigenvectors of symmetric matrices as columns, by descending eigenvalue.

    Args:
        matrices: Shape (batch, size, size).

    Returns:
        The same shape, with NaN where `eigh` does not converge.
    """
    if not is_enabled(Workaround.SEQUENTIAL_EIGH):
        return _run_eigh(matrices)
    # On a CPU, jaxlib schedules a batched `eigh` on the thread pool that also runs the programs,
    # and blocks until it is done. That can deadlock when every thread has a program.
    run_sequentially = functools.partial(jax.lax.map, _run_eigh)
    return jax.lax.platform_dependent(matrices, cpu=run_sequentially, default=_run_eigh)


def _run_eigh(matrices: Array) -> Array:
    return jnp.linalg.eigh(matrices, symmetrize_input=False)[1][..., ::-1]
