"""The gated recurrent unit (Cho et al. 2014)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcmeta.nn.cells.gated import Blocks, GatedCell


class GRU(GatedCell):
    """A GRU with reset gate r, update gate z and candidate n. A prime marks the previous step.

        r, z = σ(x U + b + h′ W)
        n = tanh(x U_n + b_n + r · h′ W_n)
        h = (1 − z) n + z h′

    Attributes:
        max_time_constant: If given, the units' time constants start log-spaced from 1.5 to this.
    """

    max_time_constant: int | None = None

    non_setting_fields = ("max_time_constant",)
    bias_offsets = (0.0, 0.0, 0.0)
    input_delta_indices = (0, 1, 2)
    recurrent_delta_indices = (0, 1, 3)

    @nn.nowrap
    def _make_bias_offsets(self) -> Array:
        if self.max_time_constant is None:
            return super()._make_bias_offsets()
        # A unit's time constant is 1 / (1 − z) steps (Tallec and Ollivier 2018).
        time_constants = jnp.geomspace(1.5, max(self.max_time_constant, 2), self.features)
        return jnp.pad(jnp.log(time_constants - 1), self.features)  # zeros for r and n

    @staticmethod
    def forward_gates(
        input_terms: Blocks, recurrent_terms: Blocks, previous_carry: Blocks
    ) -> tuple[Blocks, Blocks]:
        input_r, input_z, input_n = input_terms
        recurrent_r, recurrent_z, recurrent_n = recurrent_terms
        r, z = jax.nn.sigmoid(input_r + recurrent_r), jax.nn.sigmoid(input_z + recurrent_z)
        n = jnp.tanh(input_n + r * recurrent_n)
        return (n + z * (previous_carry[0] - n),), (r, z, n, recurrent_n)

    @staticmethod
    def backward_gates(
        carry: Blocks, gates: Blocks, previous_carry: Blocks, d_carry: Blocks
    ) -> tuple:
        (r, z, n, recurrent_n), (d_hidden,) = gates, d_carry
        d_n = d_hidden * (1 - z) * (1 - n**2)
        d_r = d_n * recurrent_n * r * (1 - r)
        d_z = d_hidden * (previous_carry[0] - n) * z * (1 - z)
        return (d_r, d_z, d_n, d_n * r), (d_hidden * z,)
