"""Gradient accumulation over microbatches of episodes, which are small enough for a CPU's cache."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import optax
from jaxtyping import PyTree

from pcmeta.utils.pytrees import index_tree

TARGET_MICROBATCH_SIZE = 64
_MIN_MICROBATCH_SIZE = TARGET_MICROBATCH_SIZE // 4


class MicrobatchOutputs(NamedTuple):
    """The results of a function of one microbatch, grouped by how microbatches combine them.

    Attributes:
        averaged: Values that are averaged over microbatches, such as gradients.
        concatenated: Values that are concatenated along their first axis, such as episodes.
    """

    averaged: PyTree = None
    concatenated: PyTree = None


def get_microbatch_size(episode_count: int) -> int:
    """Return the divisor of `episode_count` that is nearest to the target size, on a log scale.

    A batch is never split into microbatches of less than a quarter of the target size.
    """
    candidates = range(_MIN_MICROBATCH_SIZE, episode_count)
    divisors = [*(size for size in candidates if episode_count % size == 0), episode_count]
    return min(divisors, key=lambda size: abs(math.log(size / TARGET_MICROBATCH_SIZE)))


def get_microbatch_count(episode_count: int) -> int:
    """Return the number of microbatches in a batch of `episode_count` episodes."""
    return episode_count // get_microbatch_size(episode_count)


def split_first_axis(tree: PyTree, part_count: int) -> PyTree:
    """Reshape the first axis of each leaf of `tree` into `part_count` equal parts."""
    return jax.tree.map(
        lambda leaf: leaf.reshape(part_count, len(leaf) // part_count, *leaf.shape[1:]), tree
    )


def merge_first_axes(tree: PyTree) -> PyTree:
    """Merge the first two axes of each leaf of `tree`. This inverts `split_first_axis`."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)


def map_microbatches(
    function: Callable[[PyTree], MicrobatchOutputs], inputs: PyTree, batched: bool
) -> MicrobatchOutputs:
    """Apply `function` to each microbatch, and combine the results.

    Args:
        function: A function of one microbatch's inputs.
        inputs: A pytree whose leaves have the microbatch as their first axis.
        batched: Whether to process all microbatches at once with `vmap`, or in sequence.
    """
    microbatch_count = len(jax.tree.leaves(inputs)[0])
    if microbatch_count == 1:
        return function(index_tree(inputs, 0))
    if batched:
        terms, stacked = jax.vmap(function)(inputs)
        total = jax.tree.map(lambda leaf: leaf.sum(0), terms)
    else:
        function = jax.jit(function, inline=True)  # `eval_shape` and the scan share one trace

        def accumulate_outputs(total: PyTree, microbatch: PyTree) -> tuple[PyTree, PyTree]:
            outputs = function(microbatch)
            return optax.tree.add(total, outputs.averaged), outputs.concatenated

        zeros = optax.tree.zeros_like(jax.eval_shape(function, index_tree(inputs, 0)).averaged)
        total, stacked = jax.lax.scan(accumulate_outputs, zeros, inputs)
    concatenated = merge_first_axes(stacked)
    return MicrobatchOutputs(optax.tree.scale(1 / microbatch_count, total), concatenated)
