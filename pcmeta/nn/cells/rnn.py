"""The vanilla recurrent cell."""

import jax.numpy as jnp

from pcmeta.nn.cells.gated import Blocks, GatedCell


class RNN(GatedCell):
    """A cell with h = tanh(x U + b + h′ W), where h′ is the previous hidden state."""

    bias_offsets = (0.0,)
    input_delta_indices = recurrent_delta_indices = (0,)

    @staticmethod
    def forward_gates(
        input_terms: Blocks, recurrent_terms: Blocks, previous_carry: Blocks
    ) -> tuple[Blocks, Blocks]:
        return (jnp.tanh(input_terms[0] + recurrent_terms[0]),), ()

    @staticmethod
    def backward_gates(
        carry: Blocks, gates: Blocks, previous_carry: Blocks, d_carry: Blocks
    ) -> tuple:
        return (d_carry[0] * (1 - carry[0] ** 2),), (0.0,)
