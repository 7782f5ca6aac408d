"""A cell whose memory is a linear recurrence."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcmeta.nn.cells.base import InputSequence, OutputSequence, SegmentContext, SequenceCell
from pcmeta.nn.cells.diagonal import ComplexState, DiagonalRecurrence
from pcmeta.nn.layers import Linear


class LinearMemory(SequenceCell):
    """A `DiagonalRecurrence` of `features` units, between an embedding and a gated linear unit.

    The embedding e = tanh(x U + b) enters the recurrence m through a linear layer. The output is
    y₁ σ(y₂), where y is linear in m and e.

    Attributes:
        horizon: The time constant of the recurrence.
    """

    horizon: int = 100

    @property
    def recurrence(self) -> DiagonalRecurrence:
        return DiagonalRecurrence(self.features, self.horizon)

    @nn.nowrap
    def initialize_carry(self, rng: Any, input_shape: tuple[int, ...]) -> ComplexState:
        return self.recurrence.initialize_state(input_shape[:-1])

    def __call__(self, carry: ComplexState, inputs: Array) -> tuple[ComplexState, Array]:
        return self._apply_layers(inputs, lambda drive: self.recurrence.step(carry, drive))

    def unroll(
        self, inputs: InputSequence, cached: Any = None, segment: SegmentContext | None = None
    ) -> OutputSequence:
        return self._apply_layers(inputs, lambda drive: self.recurrence.unroll(drive, segment))[1]

    @nn.compact
    def _apply_layers(
        self, inputs: Array, run_recurrence: Callable[[Array], ComplexState]
    ) -> tuple[ComplexState, Array]:
        """Return the state and the output, for one step or for sequences."""
        embedding = self.embed_inputs(inputs)
        state = run_recurrence(Linear(self.features, name="drive")(embedding))
        features = jnp.concatenate([*state, embedding], -1)
        value, gate = (Linear(self.features, name=name)(features) for name in ("value", "gate"))
        return state, value * jax.nn.sigmoid(gate)
