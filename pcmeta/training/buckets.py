"""Batches of zero-padded matrices, so that one kernel serves several layers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

MatrixShape = tuple[int, int]


class Bucket(NamedTuple):
    """Matrices that are padded to one shape.

    Attributes:
        indices: Their indices in the list of all matrices.
        shapes: Their shapes before padding.
    """

    indices: tuple[int, ...]
    shapes: tuple[MatrixShape, ...]

    @property
    def padded_shape(self) -> MatrixShape:
        """The smallest shape that contains each of `shapes`."""
        row_counts, column_counts = zip(*self.shapes, strict=True)
        return max(row_counts), max(column_counts)

    @property
    def cost(self) -> int:
        """The number of multiplications that rotate each padded matrix on both sides."""
        row_count, column_count = self.padded_shape
        return len(self.indices) * row_count * column_count * (row_count + column_count)

    def merge_with(self, other: Self) -> Self:
        """Return the bucket that holds the matrices of this one and of `other`."""
        return type(self)(self.indices + other.indices, self.shapes + other.shapes)

    def stack_matrices(self, matrices: Sequence[Array]) -> Float[Array, "matrices rows columns"]:
        """Pad this bucket's entries of `matrices` with zeros, and stack them."""
        paddings = np.subtract(self.padded_shape, self.shapes)
        return jnp.stack(
            [
                jnp.pad(matrices[index], [(0, rows), (0, columns)])
                for index, (rows, columns) in zip(self.indices, paddings, strict=True)
            ]
        )

    def get_mask(self, axis: int) -> np.ndarray:
        """Return a boolean (matrices, size) array that is false in the padding along `axis`."""
        sizes = np.array(self.shapes)[:, axis]
        return np.arange(sizes.max()) < sizes[:, None]


def assign_buckets(
    shapes: Sequence[MatrixShape], size_threshold: int, max_cost_ratio: float
) -> tuple[Bucket, ...]:
    """Group matrices into few buckets, by greedily merging the two that need the least padding.

    Args:
        shapes: The shape of each matrix.
        size_threshold: An axis of at most this size is never padded beyond it.
        max_cost_ratio: The limit on the buckets' total `cost`, relative to that without padding.

    Returns:
        Buckets that contain each index of `shapes` once.
    """

    def have_same_large_axes(pair: tuple[Bucket, Bucket]) -> bool:
        first, second = ([size > size_threshold for size in each.padded_shape] for each in pair)
        return first == second

    def get_added_cost(pair: tuple[Bucket, Bucket]) -> int:
        first, second = pair
        return first.merge_with(second).cost - first.cost - second.cost

    buckets = [Bucket((index,), (shape,)) for index, shape in enumerate(shapes)]
    budget = (max_cost_ratio - 1) * sum(bucket.cost for bucket in buckets)
    while True:
        pairs = itertools.combinations(buckets, 2)
        compatible = filter(have_same_large_axes, pairs)
        cheapest = min(compatible, key=get_added_cost, default=None)
        if cheapest is None or get_added_cost(cheapest) > budget:
            return tuple(buckets)
        budget -= get_added_cost(cheapest)
        buckets = [bucket for bucket in buckets if bucket not in cheapest]
        buckets.append(Bucket.merge_with(*cheapest))
