"""Long short-term memory (Hochreiter and Schmidhuber 1997), with a forget gate."""

import jax
import jax.numpy as jnp

from pcmeta.nn.cells.gated import Blocks, GatedCell


class LSTM(GatedCell):
    """An LSTM with input, forget and output gates i, f, o. A prime marks the previous step.

    i, f, o = σ(x U + b + h′ W)
    g = tanh(x U_g + b_g + h′ W_g)
    c = f c′ + i g
    h = o tanh(c)
    """

    carry_count = 2  # h and c
    bias_offsets = (0.0, 1.0, 0.0, 0.0)  # for i, f, g, o: the forget gate starts mostly open
    input_delta_indices = recurrent_delta_indices = (0, 1, 2, 3)

    @staticmethod
    def forward_gates(
        input_terms: Blocks, recurrent_terms: Blocks, previous_carry: Blocks
    ) -> tuple[Blocks, Blocks]:
        i, f, g, o = map(jnp.add, input_terms, recurrent_terms, strict=True)
        i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
        c = f * previous_carry[1] + i * g
        tanh_c = jnp.tanh(c)
        return (o * tanh_c, c), (i, f, g, o, tanh_c)

    @staticmethod
    def backward_gates(
        carry: Blocks, gates: Blocks, previous_carry: Blocks, d_carry: Blocks
    ) -> tuple:
        (i, f, g, o, tanh_c), (d_hidden, d_c) = gates, d_carry
        d_c += d_hidden * o * (1 - tanh_c**2)
        d_i, d_f = d_c * g * i * (1 - i), d_c * previous_carry[1] * f * (1 - f)
        d_g, d_o = d_c * i * (1 - g**2), d_hidden * tanh_c * o * (1 - o)
        return (d_i, d_f, d_g, d_o), (0.0, d_c * f)
