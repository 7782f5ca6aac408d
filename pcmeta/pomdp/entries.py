"""A sparse array that is defined by a sequence of assignments with wildcard indices."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from pcmeta.pomdp.limits import check_entry_count

WildcardIndex = Sequence[int | slice]  # a slice is a wildcard: it selects the whole axis


class _AssignmentLog(NamedTuple):
    """The scalar assignments that have an explicit index on the same axes."""

    offsets: np.ndarray  # the flat index, with 0 for each wildcard
    sequence_numbers: np.ndarray  # the position among all assignments to the array
    values: np.ndarray


class WildcardArray:
    """An array of the given `shape` that stores its assignments without expanding wildcards.

    Later assignments overwrite earlier ones, and unassigned entries are zero. Assignments are
    grouped by their explicit (non-wildcard) axes. An entry then matches at most one offset in each
    group, and its value is that of the latest match.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._assignment_count = 0
        self._strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        # The columns of an `_AssignmentLog`, by explicit axes. `array` takes 8 bytes per number.
        self._logs: dict[tuple[int, ...], tuple[array, array, array]]
        self._logs = defaultdict(lambda: (array("q"), array("q"), array("d")))

    def assign_values(
        self, index: WildcardIndex, values: float | np.ndarray | sparse.coo_array
    ) -> int:
        """Record the assignment `self[index] = values`.

        Args:
            index: An index or a wildcard for each leading axis.
            values: A scalar, or an array with the shape of the remaining axes.

        Returns:
            The number of scalars that were stored.
        """
        explicit = {axis: item for axis, item in enumerate(index) if isinstance(item, int)}
        axes = tuple(explicit)
        offset = sum(item * self._strides[axis] for axis, item in explicit.items())
        if isinstance(values, int | float):
            self._append_to_log(axes, [offset], [values])
            return 1
        # Clear the whole block, so that only its non-zeros need to be stored.
        self._append_to_log(axes, [offset], [0.0])
        flat_values = values.reshape(-1)
        (positions,) = flat_values.nonzero()
        is_dense = isinstance(flat_values, np.ndarray)
        nonzeros = np.asarray(flat_values[positions] if is_dense else flat_values.data)
        remaining_axes = range(len(index), len(self.shape))
        offsets = offset + positions.astype(int)
        self._append_to_log((*axes, *remaining_axes), offsets.tolist(), nonzeros.tolist())
        return 1 + len(positions)

    @property
    def broadcast_shape(self) -> tuple[int, ...]:
        """The shape, with size 1 for each axis on which every assignment has a wildcard."""
        explicit_axes = {axis for axes in self._logs for axis in axes}
        return tuple(size if axis in explicit_axes else 1 for axis, size in enumerate(self.shape))

    def get_values(self, indices: Sequence[np.ndarray]) -> Float[np.ndarray, " entries"]:
        """Return `self[indices]`, where `indices` has one integer array for each axis."""
        entry_count = len(indices[0])
        values, latest = np.zeros(entry_count), np.full(entry_count, -1)
        for axes, log in self._iterate_compacted_logs():
            offsets = np.zeros(entry_count, int)
            for axis in axes:
                offsets += indices[axis].astype(int) * self._strides[axis]
            match = np.searchsorted(log.offsets, offsets).clip(max=len(log.offsets) - 1)
            is_newer = (log.offsets[match] == offsets) & (log.sequence_numbers[match] > latest)
            values[is_newer] = log.values[match[is_newer]]
            latest[is_newer] = log.sequence_numbers[match[is_newer]]
        return values

    def to_sparse(self, name: str) -> sparse.coo_array:
        """Expand all wildcards. Raise an error that names `name` if the result is too large."""
        candidates = [np.zeros(0, int)]  # the flat indices that were ever assigned a non-zero
        for axes, log in self._iterate_compacted_logs():
            wildcard_axes = [axis for axis in range(len(self.shape)) if axis not in axes]
            offsets = log.offsets[log.values != 0]
            entry_count = len(offsets) * math.prod(self.shape[axis] for axis in wildcard_axes)
            check_entry_count(entry_count, f"non-zero entries of {name}")
            for axis in wildcard_axes:
                offsets = np.add.outer(offsets, np.arange(self.shape[axis]) * self._strides[axis])
            candidates.append(offsets.ravel())
        flat_indices = np.sort(np.concatenate(candidates))
        is_first = np.diff(flat_indices, prepend=-1) > 0
        indices = np.unravel_index(flat_indices[is_first], self.shape)
        return sparse.coo_array((self.get_values(indices), indices), self.shape)

    def _append_to_log(
        self, axes: tuple[int, ...], offsets: list[int], values: list[float]
    ) -> None:
        logged_offsets, sequence_numbers, logged_values = self._logs[axes]
        start = self._assignment_count
        self._assignment_count += len(offsets)
        logged_offsets.extend(offsets)
        sequence_numbers.extend(range(start, self._assignment_count))
        logged_values.extend(values)

    def _iterate_compacted_logs(self) -> Iterator[tuple[tuple[int, ...], _AssignmentLog]]:
        """Yield the axes and the log of each group, with only the last write to each offset."""
        for axes, columns in self._logs.items():
            offsets, sequence_numbers, values = (np.asarray(column)[::-1] for column in columns)
            offsets, last = np.unique(offsets, return_index=True)
            if len(offsets):
                yield axes, _AssignmentLog(offsets, sequence_numbers[last], values[last])
