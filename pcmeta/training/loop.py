"""The training loop of one seed: blocks of updates, with SOAP's refresh between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike

from pcmeta.backend import loops
from pcmeta.training.diagnostics import make_sum_increments
from pcmeta.training.soap_refresh import get_refresh_period, refresh_if_due
from pcmeta.training.trainer import Trainer, TrainState

_MAX_BLOCK_LENGTH = 32


class _LoopCarry(NamedTuple):
    state: TrainState
    flat_diagnostic_sums: Array  # one vector, so that adding to all of them is one operation
    env_steps: Array


def get_block_length(trainer: Trainer) -> int:
    """Return the maximum number of updates in one block of `trainer`'s loop."""
    return min(get_refresh_period(trainer) or _MAX_BLOCK_LENGTH, _MAX_BLOCK_LENGTH)


def run_updates(
    trainer: Trainer, state: TrainState, start: ArrayLike, stop: ArrayLike
) -> tuple[TrainState, Array]:
    """Run the updates from `start` to `stop` − 1.

    The result does not depend on how training is split into calls. Each block of updates is a loop
    with a static bound, so an accelerator synchronizes with the host only between blocks.

    Args:
        trainer: The trainer.
        state: The training state after `start` updates.
        start: The index of the first update. It may be traced, as may `stop`.
        stop: The index after the last update.

    Returns:
        The new state, and the number of environment steps in these updates, as a uint32.
    """
    period, max_length = get_refresh_period(trainer), get_block_length(trainer)
    flat_sums, unravel_sums = ravel_pytree(state.diagnostic_sums)

    def run_update(update_index: Array, carry: _LoopCarry) -> _LoopCarry:
        state, info = trainer.update(carry.state, update_index)
        increments, _ = ravel_pytree(make_sum_increments(info.diagnostics))
        flat_sums = carry.flat_diagnostic_sums + increments
        return _LoopCarry(state, flat_sums, carry.env_steps + info.env_steps)

    def run_block(loop_state: tuple[Array, _LoopCarry]) -> tuple[Array, _LoopCarry]:
        block_start, carry = loop_state
        length = jnp.minimum(stop - block_start, max_length)
        if period is not None:  # the block ends at the next refresh
            length = jnp.minimum(length, period - block_start % period)
        block_stop = block_start + length
        carry = loops.bounded_fori_loop(block_start, block_stop, max_length, run_update, carry)
        return block_stop, carry._replace(state=refresh_if_due(trainer, carry.state, block_stop))

    def has_updates_left(loop_state: tuple[Array, _LoopCarry]) -> Array:
        next_index, _ = loop_state
        return next_index < stop

    carry = _LoopCarry(state, flat_sums, jnp.uint32(0))
    _, carry = jax.lax.while_loop(has_updates_left, run_block, (jnp.int32(start), carry))
    diagnostic_sums = unravel_sums(carry.flat_diagnostic_sums)
    return carry.state._replace(diagnostic_sums=diagnostic_sums), carry.env_steps
