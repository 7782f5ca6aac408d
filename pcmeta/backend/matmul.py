"""Matrix products and their gradients, in the forms that XLA runs fastest with JAX 0.11.2.

On a CPU, XLA's kernels for a transposed operand, and for a sum down columns, are up to ten times
slower than its plain matmul. The optimization barriers here stop it from folding a transpose back
into a matmul. A small product is written as a sum where that compiles or runs faster.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pcmeta.backend import loops
from pcmeta.backend.workarounds import Workaround, is_enabled

_MAX_FUSED_WEIGHT_COUNT = 32 * 32
# On a CPU, a sum of products compiles in a tenth of the time of XLA's tiled matmul, and up to the
# first contraction size it runs as fast. Code that runs rarely accepts slower sums.
_MAX_FUSED_CONTRACTION, _MAX_RARE_FUSED_CONTRACTION = 20, 48
_MAX_SPLIT_BLOCK_SIZE = 16
_MAX_TILED_SHORT_SIDE, _MAX_TILED_LONG_SIDE = 32, 64
_MAX_CPU_PADDING_COST, _MAX_GPU_PADDING_COST = 1.5, 6.0


def fusible_matmul(
    inputs: Float[Array, "*batch n"], weights: Float[ArrayLike, "n m"], precision: str | None = None
) -> Float[Array, "*batch m"]:
    """Return `inputs @ weights`, with the `precision` of `jnp.matmul`.

    In an unrolled scan, a small product is written as a sum, which XLA fuses with its neighbors.
    """
    is_fusible = loops.is_in_unrolled_scan() and jnp.size(weights) <= _MAX_FUSED_WEIGHT_COUNT
    if is_fusible and is_enabled(Workaround.FUSED_MATMULS):
        return jnp.sum(inputs[..., None] * weights, -2)
    return jnp.matmul(inputs, weights, precision=precision)


def batched_matmul(left: Array, right: Array, runs_rarely: bool = False) -> Array:
    """Return `left @ right`, as a fusible sum if the contracted axis is short.

    Args:
        left: Shape (batch, rows, contracted).
        right: Shape (batch, contracted, columns).
        runs_rarely: Whether compile time matters more than run time.
    """
    max_contraction = _MAX_RARE_FUSED_CONTRACTION if runs_rarely else _MAX_FUSED_CONTRACTION
    if left.shape[-1] <= max_contraction and is_enabled(Workaround.FUSED_MATMULS):
        return jnp.sum(left[..., None] * right[:, None], -2)
    return left @ right


def materialize_transpose(matrix: Float[Array, "n m"]) -> Float[Array, "m n"]:
    """Return `matrix.T`, which on a CPU is written to memory before a matmul reads it."""
    return _apply_cpu_barrier(matrix.T)


def sum_outer_products(
    left: Float[Array, "*batch n"], right: Float[Array, "*batch m"]
) -> Float[Array, "n m"]:
    """Return the sum over the batch of the outer products of `left` and `right`."""
    if left.shape[-1] > right.shape[-1]:  # transpose the narrower operand
        return _apply_cpu_barrier(sum_outer_products(right, left)).T
    return materialize_transpose(_apply_cpu_barrier(_flatten_batch(left))) @ _flatten_batch(right)


@jax.custom_vjp
def matmul(
    inputs: Float[Array, "*batch n"], weights: Float[Array, "n m"]
) -> Float[Array, "*batch m"]:
    """Return `inputs @ weights`, with a backward pass that has no transposed operand."""
    return fusible_matmul(inputs, weights)


def _matmul_forward(inputs: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    return fusible_matmul(inputs, weights), (inputs, weights)


def _matmul_backward(residuals: tuple[Array, Array], d_output: Array) -> tuple[Array, Array]:
    inputs, weights = residuals
    return d_output @ materialize_transpose(weights), sum_outer_products(inputs, d_output)


matmul.defvjp(_matmul_forward, _matmul_backward)


@jax.custom_vjp
def add_bias(
    inputs: Float[Array, "*batch m"], bias: Float[Array, " m"]
) -> Float[Array, "*batch m"]:
    """Return `inputs + bias`, with a backward pass that sums over the batch by a matmul."""
    return inputs + bias


def _add_bias_backward(residuals: None, d_output: Array) -> tuple[Array, Array]:
    rows = _flatten_batch(d_output)
    return d_output, _apply_cpu_barrier(jnp.ones(len(rows), rows.dtype)) @ rows


add_bias.defvjp(lambda inputs, bias: (inputs + bias, None), _add_bias_backward)


def is_small_matmul(batch_size: int, feature_count: int, precision: str) -> bool:
    """Return whether XLA tiles the recurrent matmul of a cell on a CPU, faster than a library.

    Args:
        batch_size: The number of rows.
        feature_count: The size of the hidden state.
        precision: The dtype of the operands.
    """
    short_side, long_side = sorted([batch_size, feature_count])
    fits_tile = short_side <= _MAX_TILED_SHORT_SIDE and long_side <= _MAX_TILED_LONG_SIDE
    return fits_tile and precision == "float32"


def should_split_matmul(block_size: int) -> bool:
    """Return whether a matmul for each block of `block_size` columns beats one for all blocks.

    XLA slices the weights again at every step of a scan, which pays only for small blocks.
    """
    return block_size <= _MAX_SPLIT_BLOCK_SIZE and is_enabled(Workaround.SPLIT_MATMULS)


def should_transpose_in_scan() -> bool:
    """Return whether a scan should transpose each step's operand for a matmul that follows it.

    On a CPU that is faster than one transpose afterwards, because the operand is in the cache.
    """
    return not loops.are_seeds_batched() and is_enabled(Workaround.TRANSPOSE_IN_SCAN)


def get_max_padding_cost(batched: bool) -> float:
    """Return the factor by which padding may multiply FLOPs, so that matrices share a kernel.

    Args:
        batched: Whether seeds are batched, as on a GPU. There a kernel launch costs far more than
            the arithmetic of a small layer.
    """
    return _MAX_GPU_PADDING_COST if batched else _MAX_CPU_PADDING_COST


def _apply_cpu_barrier(array: Array) -> Array:
    # A GPU's matmul reads transposed operands directly, so there a barrier only adds a kernel.
    if loops.are_seeds_batched() or not is_enabled(Workaround.TRANSPOSE_BARRIERS):
        return array
    return jax.lax.optimization_barrier(array)


def _flatten_batch(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
