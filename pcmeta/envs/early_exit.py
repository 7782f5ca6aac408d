"""A scan over the steps of an episode, which exits early once every episode in its batch ends."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from pcmeta.backend import loops
from pcmeta.utils.pytrees import index_tree

EPISODE_AXIS = "episodes"  # the axis name of the `vmap` around the scan
BLOCK_LENGTH = 32  # the number of steps between two checks


class MaskedOutput(NamedTuple):
    """The `value` that a step outputs, and whether its episode `is_active` at that step."""

    value: PyTree
    is_active: Array | None


class _BlockCarry(NamedTuple):
    step_carry: PyTree
    last_output: MaskedOutput


StepFn = Callable[[PyTree, PyTree], tuple[PyTree, MaskedOutput]]


def scan_until_done(step_fn: StepFn, carry: PyTree, inputs: PyTree) -> PyTree:
    """Scan one episode in blocks of steps, and skip the blocks in which no episode is active.

    It must be called inside a `vmap` over episodes with the axis name `EPISODE_AXIS`.

    Args:
        step_fn: Maps a carry and one step's inputs to the next carry and a `MaskedOutput`.
        carry: The initial carry.
        inputs: A pytree whose leaves have time as their first axis.

    Returns:
        The stacked output values. Skipped steps repeat the last value that was computed.
    """
    length = len(jax.tree.leaves(inputs)[0])
    if length <= 2 * BLOCK_LENGTH:
        _, outputs = loops.scan(step_fn, carry, inputs)
        return outputs.value

    def run_block(carry: _BlockCarry, block_inputs: PyTree) -> tuple[_BlockCarry, PyTree]:
        step_carry, outputs = loops.scan(step_fn, carry.step_carry, block_inputs)
        return _BlockCarry(step_carry, index_tree(outputs, -1)), outputs.value

    def skip_block(carry: _BlockCarry, block_inputs: PyTree) -> tuple[_BlockCarry, PyTree]:
        last_value = carry.last_output.value
        return carry, jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, [BLOCK_LENGTH]), last_value)

    def run_or_skip_block(carry: _BlockCarry, block_inputs: PyTree) -> tuple[_BlockCarry, PyTree]:
        assert carry.last_output.is_active is not None
        is_any_active = loops.any_across_batch(carry.last_output.is_active, EPISODE_AXIS)
        return jax.lax.cond(is_any_active, run_block, skip_block, carry, block_inputs)

    step_fn = jax.jit(step_fn, inline=True)  # `eval_shape` and the scan share one trace
    _, output_shapes = jax.eval_shape(step_fn, carry, index_tree(inputs, 0))
    zeros = jax.tree.map(jnp.zeros_like, output_shapes.value)
    # The last block is padded by repeating the last step's inputs.
    padded_length = -(-length // BLOCK_LENGTH) * BLOCK_LENGTH
    step_indices = jnp.minimum(jnp.arange(padded_length), length - 1).reshape(-1, BLOCK_LENGTH)
    block_carry = _BlockCarry(carry, MaskedOutput(zeros, jnp.bool(True)))
    _, values = jax.lax.scan(run_or_skip_block, block_carry, index_tree(inputs, step_indices))
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:length], values)
