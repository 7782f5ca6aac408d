"""SOAP (Vyas et al. 2024): Adam in the eigenbases of a matrix's row and column covariances.

Matrices of similar shapes are zero-padded and updated as one batch. Every statistic and basis is
zero in the padding, so the result is that of the unpadded matrices.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Float, PyTree

from pcmeta.backend.matmul import batched_matmul
from pcmeta.backend.ops import compute_eigenvectors
from pcmeta.training.buckets import Bucket, MatrixShape, assign_buckets

# A batch of square matrices, or None for an axis that is longer than `max_basis_size`.
OptionalMatrices = Array | None

_EPSILON = 1e-8  # Adam's
_MAX_CONSTANT_SIZE = 1024  # of a diagonal matrix that is built in NumPy


class SoapStatistics(NamedTuple):
    """The running statistics of the gradient G of one matrix, or of a batch of matrices.

    Attributes:
        first_moment: The moving average of Q_Lᵀ G Q_R.
        second_moment: The moving average of its elementwise square.
        left_covariance: The moving average of G Gᵀ.
        right_covariance: The moving average of Gᵀ G.
        left_basis: Q_L, the eigenvectors of `left_covariance` at the last refresh. None stands for
            the identity.
        right_basis: Q_R, the same for `right_covariance`.
    """

    first_moment: Float[Array, "*batch rows columns"]
    second_moment: Float[Array, "*batch rows columns"]
    left_covariance: OptionalMatrices
    right_covariance: OptionalMatrices
    left_basis: OptionalMatrices
    right_basis: OptionalMatrices


class SoapState(struct.PyTreeNode):
    """The `statistics` of each of the `buckets`, batched over that bucket's matrices."""

    buckets: tuple[Bucket, ...] = struct.field(pytree_node=False)
    statistics: list[SoapStatistics]


def scale_by_soap(
    b1: float, b2: float, max_basis_size: int, max_padding_cost: float = 1.0
) -> optax.GradientTransformationExtraArgs:
    """Return SOAP for a tree of matrices. It equals Adam until the first `refresh_bases`.

    Args:
        b1: The decay of the gradient's mean.
        b2: The decay of its square and its covariances.
        max_basis_size: A longer axis is not rotated, so time and memory are linear in its size.
        max_padding_cost: The factor by which padding may multiply the FLOPs of an update.

    Returns:
        A transformation whose `update` takes the number of earlier updates as `step`.
    """

    def init_statistics(bucket: Bucket) -> SoapStatistics:
        masks = bucket.get_mask(0), bucket.get_mask(1)
        bases = [
            _make_diagonal(mask) if mask.shape[1] <= max_basis_size else None for mask in masks
        ]
        zeros = jnp.zeros((len(bucket.indices), *bucket.padded_shape), jnp.float32)
        return SoapStatistics(zeros, zeros, *optax.tree.zeros_like(bases), *bases)

    def init(params: PyTree) -> SoapState:
        shapes = [matrix.shape for matrix in jax.tree.leaves(params)]
        buckets = assign_buckets(shapes, max_basis_size, max_padding_cost)
        return SoapState(buckets, list(map(init_statistics, buckets)))

    def update_covariance(rows: Array, covariance: OptionalMatrices) -> OptionalMatrices:
        if covariance is None:
            return None
        return optax.incremental_update(batched_matmul(rows, rows.mT), covariance, 1 - b2)

    def update_statistics(gradients: Array, old: SoapStatistics) -> SoapStatistics:
        rotated = _apply_bases(_transpose_basis(old.left_basis), gradients, old.right_basis)
        return old._replace(
            first_moment=optax.incremental_update(rotated, old.first_moment, 1 - b1),
            second_moment=optax.incremental_update(rotated**2, old.second_moment, 1 - b2),
            left_covariance=update_covariance(gradients, old.left_covariance),
            right_covariance=update_covariance(gradients.mT, old.right_covariance),
        )

    def compute_directions(statistics: SoapStatistics, step: Array) -> Array:
        """Return Adam's bias-corrected direction, rotated back to the original basis."""
        first_moment = statistics.first_moment / (1 - b1 ** (step + 1))
        second_moment = statistics.second_moment / (1 - b2 ** (step + 1))
        rotated = first_moment / (jnp.sqrt(second_moment) + _EPSILON)
        right_inverse = _transpose_basis(statistics.right_basis)
        return _apply_bases(statistics.left_basis, rotated, right_inverse)

    def update(
        gradients: PyTree, state: SoapState, params: Any = None, *, step: Array, **extra_args: Any
    ) -> tuple[PyTree, SoapState]:
        matrices, structure = jax.tree.flatten(gradients)
        statistics, updates = [], list(matrices)
        for bucket, old in zip(state.buckets, state.statistics, strict=True):
            statistics.append(update_statistics(bucket.stack_matrices(matrices), old))
            directions = compute_directions(statistics[-1], step)
            for position, (index, shape) in enumerate(zip(*bucket, strict=True)):
                updates[index] = _unpad_matrix(directions, position, shape)
        return jax.tree.unflatten(structure, updates), state.replace(statistics=statistics)

    return optax.GradientTransformationExtraArgs(init, update)


def refresh_bases(opt_state: PyTree) -> PyTree:
    """Return `opt_state` with every `SoapState` in the current eigenbases of its covariances.

    This is separate from `update`, because `eigh` would stop an accelerator from running a block
    of updates without the host.
    """

    def refresh_state(state: SoapState) -> SoapState:
        statistics = map(_change_bases, state.buckets, state.statistics, strict=True)
        return state.replace(statistics=list(statistics))

    return _map_soap_states(refresh_state, opt_state)


def unpack_soap_states(opt_state: PyTree) -> PyTree:
    """Replace each `SoapState` in `opt_state` by a list of per-matrix, unpadded `SoapStatistics`.

    Checkpoints store this form, which does not depend on the buckets. The arrays are NumPy's, and
    may have leading axes.
    """

    def unpack_state(state: SoapState) -> list[SoapStatistics]:
        by_index = {}
        for bucket, statistics in zip(state.buckets, state.statistics, strict=True):
            for position, (index, shape) in enumerate(zip(*bucket, strict=True)):
                fields = zip(statistics, _get_field_shapes(shape), strict=True)
                by_index[index] = SoapStatistics._make(
                    _unpad_matrix(field, position, field_shape) for field, field_shape in fields
                )
        return [by_index[index] for index in sorted(by_index)]

    return _map_soap_states(unpack_state, opt_state)


def pack_soap_states(template: PyTree, unpacked: PyTree) -> PyTree:
    """Convert `unpacked` from `unpack_soap_states` to an optimizer state like `template`."""

    def pack_field(padded: Any, *matrices: np.ndarray) -> np.ndarray:
        packed = np.zeros(padded.shape, padded.dtype)
        for position, matrix in enumerate(matrices):
            _unpad_matrix(packed, position, matrix.shape[-2:])[...] = matrix
        return packed

    def pack_node(node: Any, saved: Any) -> Any:
        if not isinstance(node, SoapState):
            return saved
        statistics = [
            jax.tree.map(pack_field, padded, *(saved[index] for index in bucket.indices))
            for bucket, padded in zip(node.buckets, node.statistics, strict=True)
        ]
        return node.replace(statistics=statistics)

    return jax.tree.map(pack_node, template, unpacked, is_leaf=_is_soap_state)


def _is_soap_state(node: Any) -> bool:
    return isinstance(node, SoapState)


def _map_soap_states(function: Callable[[SoapState], Any], opt_state: PyTree) -> PyTree:
    def map_node(node: Any) -> Any:
        return function(node) if _is_soap_state(node) else node

    return jax.tree.map(map_node, opt_state, is_leaf=_is_soap_state)


def _get_field_shapes(shape: MatrixShape) -> list[MatrixShape]:
    """Return the shape of each field of `SoapStatistics`, for one matrix of `shape`."""
    sides = [(size, size) for size in shape]
    return [shape, shape, *sides, *sides]


def _unpad_matrix(batch: Any, position: int, shape: MatrixShape) -> Any:
    return None if batch is None else batch[..., position, : shape[0], : shape[1]]


def _change_bases(bucket: Bucket, old: SoapStatistics) -> SoapStatistics:
    """Compute the covariances' eigenbases, and express both moments in them."""
    left_basis = _compute_eigenbases(old.left_covariance, old.left_basis, bucket.get_mask(0))
    right_basis = _compute_eigenbases(old.right_covariance, old.right_basis, bucket.get_mask(1))
    multiply = functools.partial(batched_matmul, runs_rarely=True)
    left_change = jax.tree.map(multiply, _transpose_basis(left_basis), old.left_basis)
    right_change = jax.tree.map(multiply, _transpose_basis(old.right_basis), right_basis)
    left_square, right_square = jax.tree.map(jnp.square, (left_change, right_change))
    return old._replace(
        first_moment=_apply_bases(left_change, old.first_moment, right_change, runs_rarely=True),
        second_moment=_apply_bases(left_square, old.second_moment, right_square, runs_rarely=True),
        left_basis=left_basis,
        right_basis=right_basis,
    )


def _compute_eigenbases(
    covariances: OptionalMatrices, old_bases: OptionalMatrices, mask: np.ndarray
) -> OptionalMatrices:
    """Return eigenvectors as columns, by descending eigenvalue, and zeros where `mask` is false.

    Where `eigh` does not converge it returns NaN, and the old basis is kept.
    """
    if covariances is None or old_bases is None:
        return None
    # Negative eigenvalues keep the padding's eigenvectors out of a covariance's null space.
    scale = covariances.max((1, 2), keepdims=True)
    separated = covariances - jnp.where(scale > 0, scale, 1) * _make_diagonal(~mask)
    bases = compute_eigenvectors(separated)
    return jnp.where(jnp.isnan(bases), old_bases, bases * (mask[:, None] & mask[..., None]))


def _make_diagonal(mask: np.ndarray) -> Array:
    """Return a diagonal matrix for each row of `mask`.

    Small ones are constants, which compile to no kernel. Large ones are traced, so that estimating
    memory with `jax.eval_shape` allocates nothing.
    """
    size = mask.shape[-1]
    array_module = np if size <= _MAX_CONSTANT_SIZE else jnp
    return jnp.asarray(array_module.eye(size, dtype=np.float32) * mask[..., None])


def _apply_bases(
    left: OptionalMatrices, matrices: Array, right: OptionalMatrices, runs_rarely: bool = False
) -> Array:
    """Return `left @ matrices @ right`, where None is the identity. See `batched_matmul`."""
    matrices = matrices if left is None else batched_matmul(left, matrices, runs_rarely)
    return matrices if right is None else batched_matmul(matrices, right, runs_rarely)


def _transpose_basis(basis: OptionalMatrices) -> OptionalMatrices:
    return None if basis is None else basis.mT
