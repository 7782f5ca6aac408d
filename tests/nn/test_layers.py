"""Feed-forward layers against NumPy."""

import jax
import numpy as np
import pytest

from pcmeta.nn.layers import Decoder, LayerInitializer


@pytest.mark.parametrize("output_size", [2, 7], ids=["narrow", "wide"])
def test_a_per_action_decoder_returns_the_head_of_the_action(output_size):
    latent, actions = np.float32(np.random.default_rng(0).normal(size=(5, 2))), [0, 2, 1, 1, 2]
    inputs = jax.device_put((latent, np.eye(3, dtype=np.float32)[actions]))
    decoder = Decoder(4, output_size, per_action=True, initializer=LayerInitializer("uniform"))
    actual, variables = jax.jit(decoder.init_with_output)(jax.random.key(0), *inputs)
    params = jax.device_get(variables["params"]["mlp"])
    hidden = np.maximum(latent @ params["hidden_0"]["kernel"] + params["hidden_0"]["bias"], 0)
    all_heads = (hidden @ params["output"]["kernel"] + params["output"]["bias"]).reshape(5, 3, -1)
    np.testing.assert_allclose(actual, all_heads[range(5), actions], atol=1e-6)
