"""The loops of training, in the form that is fastest on the executor that traces them.

On a GPU, straight-line code becomes one CUDA graph, whereas the host launches each step of a loop,
and waits for the device at each step of a loop of unknown length. On a CPU, plain loops are faster.
Only scans inside `bounded_fori_loop` are unrolled, since other programs run too rarely to gain.

The unrolling and the layout constraints are workarounds for JAX 0.11.2.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, ArrayLike, PyTree

from pcmeta.backend.compile_options import Unrolling
from pcmeta.backend.workarounds import Workaround, is_enabled
from pcmeta.utils.pytrees import count_rows

SEED_AXIS = "seeds"  # the axis name of `vmap_over_seeds`

# The values of these contexts are part of the key of `jit`'s trace cache.
_unrolling = jax.make_user_context(None)  # set by `vmap_over_seeds`
_in_bounded_loop = jax.make_user_context(False)
_in_unrolled_scan = jax.make_user_context(False)


def vmap_over_seeds(function: Callable[[PyTree, PyTree], PyTree], unrolling: Unrolling) -> Callable:
    """Batch `function` over its second argument, and unroll its training loops by `unrolling`."""
    batched = jax.vmap(function, in_axes=(None, 0), axis_name=SEED_AXIS)

    @functools.wraps(function)
    def run_batch(shared: PyTree, per_seed: PyTree) -> PyTree:
        with _unrolling(unrolling):
            return batched(shared, per_seed)

    return run_batch


def are_seeds_batched() -> bool:
    """Return whether the current trace is inside `vmap_over_seeds`."""
    return _unrolling.value is not None


def is_in_unrolled_scan() -> bool:
    """Return whether the current trace is inside an unrolled scan, which repeats its kernels."""
    return _in_unrolled_scan.value


def any_across_batch(condition: Array, axis_name: str) -> Array:
    """Return whether `condition` holds anywhere along `axis_name`, for any of the batched seeds.

    The result is not batched, so a `jax.lax.cond` on it runs one branch and not both.
    """
    true_count = jax.lax.psum(jnp.int32(condition), axis_name)
    if are_seeds_batched():
        true_count = jax.lax.psum(true_count, SEED_AXIS)
    return true_count > 0


def scan[Output](
    step: Callable[[Any, Any], tuple[Any, Output]],
    carry: PyTree,
    inputs: PyTree,
    reverse: bool = False,
) -> tuple[Any, Output]:
    """Run `jax.lax.scan`, unrolled if seeds are batched and it is inside `bounded_fori_loop`.

    Args:
        step: A function from (carry, one step's inputs) to (carry, output).
        carry: The initial carry.
        inputs: A pytree whose leaves have shape (time, ...).
        reverse: Whether to run from the last step to the first.

    Returns:
        The final carry, and the outputs stacked along time.
    """
    if not (_in_bounded_loop.value and is_enabled(Workaround.SCAN_UNROLLING)):
        return jax.lax.scan(step, carry, inputs, reverse=reverse)

    def constrained_step(carry: PyTree, step_inputs: PyTree) -> tuple[Any, Output]:
        return jax.tree.map(_constrain_to_row_major, step(carry, step_inputs))

    length, unrolling = count_rows(inputs), _unrolling.value
    unroll = length if length <= unrolling.max_full_length else unrolling.block_length
    with _in_unrolled_scan(True):
        return jax.lax.scan(constrained_step, carry, inputs, reverse=reverse, unroll=unroll)


def _constrain_to_row_major(array: Array) -> Array:
    """Fix the layout. A later matmul's would propagate into every step, and slow compilation."""
    is_float_matrix = jnp.ndim(array) >= 2 and jnp.issubdtype(array.dtype, jnp.floating)
    if not (is_float_matrix and is_enabled(Workaround.LAYOUT_CONSTRAINTS)):
        return array
    return with_layout_constraint(array, Layout(major_to_minor=tuple(range(array.ndim))))


def bounded_fori_loop(
    start: ArrayLike, stop: ArrayLike, max_step_count: int, step: Callable, carry: PyTree
) -> PyTree:
    """Run `jax.lax.fori_loop` with a static upper bound on its length.

    Args:
        start: The first index.
        stop: One past the last index.
        max_step_count: An upper bound on `stop - start`.
        step: A function from (index, carry) to the next carry.
        carry: The initial carry.

    Returns:
        The final carry.
    """
    if not are_seeds_batched():
        return jax.lax.fori_loop(start, stop, step, carry)

    def step_or_skip(offset: Array, carry: PyTree) -> PyTree:
        index = start + offset
        return jax.lax.cond(index < stop, step, lambda _, carry: carry, index, carry)

    # The length is static, and a CUDA graph evaluates the condition without the host.
    with _in_bounded_loop(True):
        return jax.lax.fori_loop(0, max_step_count, step_or_skip, carry)
