"""The hand-written matrix products against JAX's own."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcmeta.backend.matmul import matmul


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_matmul_has_the_gradient_of_jnp_matmul(shape):
    random = np.random.default_rng(0)
    inputs, weights = random.normal(size=(4, 5, shape[0])), random.normal(size=shape)

    def compute_gradients(multiply):
        return jax.grad(lambda *operands: jnp.sin(multiply(*operands)).sum(), (0, 1))(
            inputs, weights
        )

    chex.assert_trees_all_close(compute_gradients(matmul), compute_gradients(jnp.matmul), atol=1e-5)
