"""A cell with two parallel memories: a GRU for inference, and a linear one for long delays."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcmeta.nn.cells.base import (
    InputSequence,
    OutputSequence,
    SegmentContext,
    SequenceCell,
    use_cached_value,
)
from pcmeta.nn.cells.diagonal import ComplexState, DiagonalRecurrence
from pcmeta.nn.cells.gated import Blocks
from pcmeta.nn.cells.gru import GRU
from pcmeta.nn.layers import LayerInitializer, Linear

MAX_TIME_CONSTANT = 256
# Wider inputs are scaled down, so that an update of their weights changes the embedding no more.
_MAX_UNSCALED_INPUT_SIZE = 64


class HybridCarry(NamedTuple):
    """The states of the GRU and of the diagonal recurrence. The field names are checkpoint keys."""

    gru: Blocks
    diagonal: ComplexState


class HybridActivations(NamedTuple):
    """The activations of a step that `Hybrid.unroll` can reuse."""

    gru_gates: Blocks
    value: Array
    gate: Array


class Hybrid(SequenceCell):
    """A GRU and a `DiagonalRecurrence` in parallel, between an embedding and a gated linear unit.

    The embedding e = tanh(x U + b) is the input of the GRU h and, through a linear layer, of the
    recurrence m. The output is y₁ σ(y₂), where y is linear in e, h and m. The sizes of e and h are
    half of `features`.

    Attributes:
        bank: The number of complex units of the recurrence.
        horizon: The maximum length of an episode. Capped at MAX_TIME_CONSTANT, it is the time
            constant of the recurrence and the longest initial one of the GRU.
        recurrent_gain: The gain of the GRU's initial recurrent weights.
        precision: The dtype of the operands of the GRU's recurrent matmuls.
    """

    bank: int = 32
    horizon: int = 100
    recurrent_gain: float = 1.0
    precision: str = "float32"

    @property
    def gru_size(self) -> int:
        return (self.features + 1) // 2

    @property
    def recurrence(self) -> DiagonalRecurrence:
        return DiagonalRecurrence(self.bank, min(self.horizon, MAX_TIME_CONSTANT), self.horizon)

    def setup(self) -> None:
        initializer = LayerInitializer(gain=self.input_scale, bias_scale=0.3)
        self.embedding = Linear(self.gru_size, initializer)
        self.gru = GRU(
            self.gru_size,
            input_init="orthogonal",
            input_scale=1.5,
            recurrent_gain=self.recurrent_gain,
            precision=self.precision,
            max_time_constant=self.recurrence.time_constant,
        )
        self.drive = Linear(self.bank)  # computes the input of the recurrence
        self.value, self.gate = Linear(self.features), Linear(self.features)

    @nn.nowrap
    def initialize_carry(self, rng: Any, input_shape: tuple[int, ...]) -> HybridCarry:
        batch_shape = input_shape[:-1]
        hidden = jnp.zeros((*batch_shape, self.gru_size), jnp.float32)
        return HybridCarry((hidden,), self.recurrence.initialize_state(batch_shape))

    def __call__(self, carry: HybridCarry, inputs: Array) -> tuple[HybridCarry, Array]:
        return self.step(carry, inputs)[:2]

    def step(
        self, carry: HybridCarry, inputs: Array
    ) -> tuple[HybridCarry, Array, HybridActivations]:
        embedding = self._compute_embedding(inputs)
        gru_carry, hidden, gru_gates = self.gru.step(carry.gru, embedding)
        diagonal = self.recurrence.step(carry.diagonal, self.drive(embedding))
        value, gate = self._compute_value_and_gate(embedding, hidden, diagonal)
        activations = HybridActivations(gru_gates, value, gate)
        return HybridCarry(gru_carry, diagonal), value * jax.nn.sigmoid(gate), activations

    def unroll(
        self,
        inputs: InputSequence,
        cached: tuple[HybridCarry, HybridActivations] | None = None,
        segment: SegmentContext | None = None,
    ) -> OutputSequence:
        gru_segment = diagonal_segment = None
        if segment is not None:
            gru_segment = segment._replace(carry=segment.carry.gru)
            diagonal_segment = segment._replace(carry=segment.carry.diagonal)
        cached_gru = cached_diagonal = cached_value_and_gate = None
        if cached is not None:
            carries, activations = cached
            cached_gru, cached_diagonal = (carries.gru, activations.gru_gates), carries.diagonal
            cached_value_and_gate = activations.value, activations.gate

        embedding = self._compute_embedding(inputs)
        hidden = self.gru.unroll(embedding, cached_gru, gru_segment)
        diagonal = self.recurrence.unroll(self.drive(embedding), diagonal_segment)
        diagonal = use_cached_value(diagonal, cached_diagonal)
        value_and_gate = self._compute_value_and_gate(embedding, hidden, diagonal)
        value, gate = use_cached_value(value_and_gate, cached_value_and_gate)
        return value * jax.nn.sigmoid(gate)

    def _compute_embedding(self, inputs: Array) -> Array:
        scale = min(_MAX_UNSCALED_INPUT_SIZE / inputs.shape[-1], 1) ** 0.5
        return jnp.tanh(self.embedding(inputs * scale))

    def _compute_value_and_gate(
        self, embedding: Array, hidden: Array, diagonal: ComplexState
    ) -> tuple[Array, Array]:
        features = jnp.concatenate([embedding, hidden, *diagonal], -1)
        return self.value(features), self.gate(features)
