"""The base class of the RNN, GRU and LSTM, with a hand-written backward pass through time.

Such a cell computes its carry elementwise from x_t U + b, h_{t−1} W and the previous carry.
On-policy, the rollout has already computed the forward pass. The backward scan then needs one
matmul per step, and the gradient of each weight is one large matmul after the scan.

A name `d_x` is the gradient of the loss with respect to x.
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pcmeta.backend import loops
from pcmeta.backend.matmul import (
    fusible_matmul,
    materialize_transpose,
    should_split_matmul,
    should_transpose_in_scan,
    sum_outer_products,
)
from pcmeta.nn.cells.base import InputSequence, OutputSequence, SegmentContext, SequenceCell

# One array of `features` units for each gate or carry vector. Concatenating them would be slow.
Blocks = tuple[Array, ...]
CellWeights = dict[str, Array]  # "input" is U, "bias" is b, and "recurrent" is W


class _ForwardPass(NamedTuple):
    """The values of a forward pass over sequences that the backward pass needs."""

    carries: Blocks
    gates: Blocks
    initial_carry: Blocks
    timestep: Array | None


class _BackwardStepInputs(NamedTuple):
    carry: Blocks
    gates: Blocks
    previous_carry: Blocks
    d_output: Array
    timestep: Array | None


class GatedCell(SequenceCell):
    """A cell whose carry is a tuple of vectors. The first is the hidden state h, and the output.

    A subclass implements `forward_gates` and `backward_gates`, and sets the class variables.

    Attributes:
        recurrent_gain: The gain of the orthogonal initial recurrent weights.
        precision: The dtype of the operands of the recurrent matmuls.
        carry_count: The number of vectors in the carry.
        bias_offsets: For each block of units, a constant that is added to its initial bias.
        input_delta_indices: For each block of `input_terms`, the index of its gradient among the
            deltas of `backward_gates`.
        recurrent_delta_indices: The same for each block of `recurrent_terms`.
    """

    recurrent_gain: float = 1.0
    precision: str = "float32"

    carry_count: ClassVar[int] = 1
    bias_offsets: ClassVar[tuple[float, ...]]
    input_delta_indices: ClassVar[tuple[int, ...]]
    recurrent_delta_indices: ClassVar[tuple[int, ...]]

    @staticmethod
    def forward_gates(
        input_terms: Blocks, recurrent_terms: Blocks, previous_carry: Blocks
    ) -> tuple[Blocks, Blocks]:
        """Compute the elementwise part of a step.

        Args:
            input_terms: x_t U + b.
            recurrent_terms: h_{t−1} W.
            previous_carry: The carry before the step.

        Returns:
            The new carry, and the gate activations that `backward_gates` needs.
        """
        raise NotImplementedError

    @staticmethod
    def backward_gates(
        carry: Blocks, gates: Blocks, previous_carry: Blocks, d_carry: Blocks
    ) -> tuple[Blocks, tuple[Any, ...]]:
        """Compute the vector-Jacobian product of `forward_gates`.

        Args:
            carry: The carry that `forward_gates` returned.
            gates: The activations that it returned.
            previous_carry: The carry before the step.
            d_carry: The gradient with respect to `carry`.

        Returns:
            The deltas, which are the distinct blocks of the gradients of `input_terms` and
            `recurrent_terms`; and the gradient of `previous_carry`, without the path through W.
        """
        raise NotImplementedError

    @nn.nowrap
    def initialize_carry(self, rng: Any, input_shape: tuple[int, ...]) -> Blocks:
        return (jnp.zeros((*input_shape[:-1], self.features), jnp.float32),) * self.carry_count

    def __call__(self, carry: Blocks, inputs: Array) -> tuple[Blocks, Array]:
        return self.step(carry, inputs)[:2]

    def step(self, carry: Blocks, inputs: Array) -> tuple[Blocks, Array, Blocks]:
        weights = self._get_weights(inputs.shape[-1])
        carry, gates = _forward_step(type(self), self.precision, weights, carry, inputs)
        return carry, carry[0], gates

    def unroll(
        self,
        inputs: InputSequence,
        cached: tuple[Blocks, Blocks] | None = None,
        segment: SegmentContext | None = None,
    ) -> OutputSequence:
        weights, cell_type = dict(self._get_weights(inputs.shape[-1])), type(self)
        initial_carry, timestep = segment or (self.initialize_carry(None, inputs.shape[1:]), None)
        if cached is None:
            detached_weights, detached_inputs = jax.lax.stop_gradient((weights, inputs))

            def step(carry: Blocks, scanned: tuple) -> tuple[Blocks, tuple[Blocks, Blocks]]:
                step_inputs, timestep = scanned
                carry = SegmentContext.reset_at_episode_start(carry, timestep)
                carry, gates = _forward_step(
                    cell_type, self.precision, detached_weights, carry, step_inputs
                )
                return carry, (carry, gates)

            _, cached = loops.scan(step, initial_carry, (detached_inputs, timestep))
        forward_pass = jax.lax.stop_gradient(_ForwardPass(*cached, initial_carry, timestep))
        return _get_outputs(cell_type, self.precision, weights, inputs, forward_pass)

    @nn.compact
    def _get_weights(self, input_size: int) -> CellWeights:
        return self.param("weights", self._init_weights, input_size)

    @nn.nowrap
    def _make_bias_offsets(self) -> Array:
        return jnp.repeat(jnp.array(self.bias_offsets), self.features)

    @nn.nowrap
    def _init_weights(self, key: PRNGKeyArray, input_size: int) -> CellWeights:
        block_count = len(self.bias_offsets)
        input_key, *recurrent_keys = jax.random.split(key, 1 + block_count)
        input_weights = self.init_input_weights(input_key, input_size, block_count)
        bias = input_weights[-1] + self._make_bias_offsets()
        orthogonal, block_shape = nn.initializers.orthogonal(), (self.features, self.features)
        recurrent = jnp.hstack([orthogonal(key, block_shape) for key in recurrent_keys])
        return {
            "input": input_weights[:-1],
            "bias": bias,
            "recurrent": self.recurrent_gain * recurrent,
        }


def _forward_step(
    cell_type: type[GatedCell], precision: str, weights: CellWeights, carry: Blocks, inputs: Array
) -> tuple[Blocks, Blocks]:
    """Return the carry and the gate activations after one step."""
    block_count = len(cell_type.bias_offsets)

    def project_to_blocks(vectors: Array, matrix: Array, precision: str) -> Sequence[Array]:
        if should_split_matmul(carry[0].shape[-1]):
            blocks = jnp.split(matrix, block_count, -1)
            return [_matmul_with_precision(vectors, block, precision) for block in blocks]
        return jnp.split(_matmul_with_precision(vectors, matrix, precision), block_count, -1)

    biases = jnp.split(weights["bias"], block_count)
    projected_inputs = project_to_blocks(inputs, weights["input"], "float32")
    input_terms = tuple(map(jnp.add, projected_inputs, biases, strict=True))
    recurrent_terms = tuple(project_to_blocks(carry[0], weights["recurrent"], precision))
    return cell_type.forward_gates(input_terms, recurrent_terms, carry)


def _split_weights(weights: CellWeights, block_count: int) -> list[CellWeights]:
    """Return the weights of each block of units."""
    parts = {name: jnp.split(array, block_count, -1) for name, array in weights.items()}
    return [{name: parts[name][index] for name in parts} for index in range(block_count)]


def _matmul_with_precision(left: Array, right: Array, precision: str) -> Array:
    """Return `left @ right`, with the operands rounded to `precision` and a float32 accumulator."""
    if precision == "float32":
        return fusible_matmul(left, right)
    return jnp.dot(
        left.astype(precision), right.astype(precision), preferred_element_type="float32"
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _get_outputs(
    cell_type: type[GatedCell],
    precision: str,
    weights: CellWeights,
    inputs: Array,
    forward_pass: _ForwardPass,
) -> Array:
    """Return the outputs of `forward_pass`, differentiable with respect to weights and inputs."""
    return forward_pass.carries[0]


def _save_residuals(
    cell_type: type[GatedCell],
    precision: str,
    weights: CellWeights,
    inputs: Array,
    forward_pass: _ForwardPass,
) -> tuple:
    return forward_pass.carries[0], (weights, inputs, forward_pass)


def _backpropagate_through_time(
    cell_type: type[GatedCell], precision: str, residuals: tuple, d_outputs: Array
) -> tuple:
    """Return the gradients of the arguments of `_get_outputs`."""
    weights, inputs, (carries, gates, initial_carry, timestep) = residuals
    previous_carries = jax.tree.map(
        lambda first, later: jnp.concatenate([first[None], later[:-1]]), initial_carry, carries
    )
    weight_blocks = _split_weights(weights, len(cell_type.bias_offsets))
    is_split = should_split_matmul(d_outputs.shape[-1])
    transposed_kernels = [
        materialize_transpose(part["recurrent"].astype(precision))
        for part in (weight_blocks if is_split else [weights])
    ]
    transposes_in_scan = should_transpose_in_scan()
    reset = SegmentContext.reset_at_episode_start

    def step(d_from_future: Blocks, current: _BackwardStepInputs) -> tuple[Blocks, tuple]:
        previous_carry = reset(current.previous_carry, current.timestep)
        d_carry = d_from_future[0] + current.d_output, *d_from_future[1:]
        deltas, (d_hidden, *d_other_vectors) = cell_type.backward_gates(
            current.carry, current.gates, previous_carry, d_carry
        )
        d_recurrent_terms = [deltas[index] for index in cell_type.recurrent_delta_indices]
        if not is_split:
            d_recurrent_terms = [jnp.concatenate(d_recurrent_terms, -1)]
        for d_term, kernel in zip(d_recurrent_terms, transposed_kernels, strict=True):
            d_hidden += _matmul_with_precision(d_term, kernel, precision)
        transposed_hidden = previous_carry[0].T if transposes_in_scan else None
        return reset((d_hidden, *d_other_vectors), current.timestep), (deltas, transposed_hidden)

    d_final_carry = (jnp.zeros_like(d_outputs[0]),) * cell_type.carry_count
    scanned = _BackwardStepInputs(carries, gates, previous_carries, d_outputs, timestep)
    _, (deltas, transposed_hidden) = loops.scan(step, d_final_carry, scanned, reverse=True)
    if not transposes_in_scan:
        transposed_hidden = reset(previous_carries[0], timestep).mT
    # From (time, features, episodes) to (features, time × episodes).
    transposed_hidden = jax.lax.collapse(transposed_hidden.swapaxes(0, 1), 1)

    # A constant input of 1 makes the bias's gradient the last row of the input weights'.
    inputs_with_one = jnp.pad(inputs, [(0, 0), (0, 0), (0, 1)], constant_values=1)
    d_input_terms = [deltas[index] for index in cell_type.input_delta_indices]
    d_input_weights = jnp.hstack(
        [sum_outer_products(inputs_with_one, d_term) for d_term in d_input_terms]
    )
    d_recurrent_terms = [
        jax.lax.collapse(deltas[index], 0, 2) for index in cell_type.recurrent_delta_indices
    ]
    d_weights = {
        "input": d_input_weights[:-1],
        "bias": d_input_weights[-1],
        "recurrent": jnp.hstack(
            [
                _matmul_with_precision(transposed_hidden, d_term, precision)
                for d_term in d_recurrent_terms
            ]
        ),
    }
    # The compiler removes this if no parameter precedes the cell.
    d_inputs = sum(
        d_term @ materialize_transpose(block["input"])
        for d_term, block in zip(d_input_terms, weight_blocks, strict=True)
    )
    return d_weights, d_inputs, None


_get_outputs.defvjp(_save_residuals, _backpropagate_through_time)
