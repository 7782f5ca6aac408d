"""Groups of seeds, and per-seed arrays that stay on the groups' devices between programs.

A sharded `jax.Array` has one shard per device, and all shards have the same length. Here a device
may hold several groups, and groups may differ in length. So `GroupedArray` keeps a single-device
array for each group.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pcmeta.utils.batching import make_batch_indices


class SeedGroup(NamedTuple):
    """The seeds that one job computes.

    Attributes:
        rows: Their indices along the seed axis.
        size: The batch size. A group with fewer rows repeats its last, so that all groups share
            one compiled program.
        device: The device that runs the job.
    """

    rows: range
    size: int
    device: Any

    @property
    def padded_indices(self) -> np.ndarray:
        """The indices in `rows`, padded to `size`."""
        return self.rows.start + make_batch_indices(len(self.rows), self.size)[0]


def split_into_groups(seed_count: int, group_count: int, devices: Sequence[Any]) -> list[SeedGroup]:
    """Split `seed_count` seeds into `group_count` groups, assigned round-robin to `devices`.

    The lengths of the groups differ by at most one, and the longer groups come first.
    """
    min_length, remainder = divmod(seed_count, group_count)
    bounds = [index * min_length + min(index, remainder) for index in range(group_count + 1)]
    ranges = itertools.starmap(range, itertools.pairwise(bounds))
    return [
        SeedGroup(rows, size=bounds[1], device=device)
        for rows, device in zip(ranges, itertools.cycle(devices))
    ]


class GroupedArray:
    """An array of shape (seeds, ...) that is stored in parts. `np.asarray` copies it to the host.

    Attributes:
        parts: The padded rows of each group, on the group's device.
        shape: The shape of the whole array, without padding.
        dtype: The type of its elements.
    """

    def __init__(self, groups: Sequence[SeedGroup], *parts: jax.Array) -> None:
        # NumPy has no weak types, and a program must not depend on where its input was stored.
        strongly_typed = (jnp.array(part, part.dtype) if part.weak_type else part for part in parts)
        self.parts = dict(zip(groups, strongly_typed, strict=True))
        self.shape = (groups[-1].rows.stop, *parts[0].shape[1:])
        self.dtype = parts[0].dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(concatenate_groups(list(self.parts), *self.parts.values()), dtype)


def concatenate_groups(groups: Sequence[SeedGroup], *parts: Any) -> np.ndarray:
    """Concatenate `parts`, one for each of `groups`, on the host and without their padding."""
    return np.concatenate(
        [np.asarray(part)[: len(group.rows)] for group, part in zip(groups, parts, strict=True)]
    )


def prepare_input(groups: Sequence[SeedGroup], array: Any) -> GroupedArray | np.ndarray:
    """Return `array` unchanged if it is already stored in `groups`, and otherwise on the host."""
    is_in_groups = isinstance(array, GroupedArray) and list(array.parts) == groups
    return array if is_in_groups else np.asarray(array)


def get_group_input(group: SeedGroup, array: GroupedArray | np.ndarray) -> jax.Array:
    """Return the padded rows of `array` that belong to `group`, on the group's device."""
    if isinstance(array, GroupedArray):
        return array.parts[group]
    return jax.device_put(array[group.padded_indices], group.device)


def get_group_input_shape(group: SeedGroup, array: Any) -> jax.ShapeDtypeStruct:
    """Return the shape, type and device of `get_group_input(group, array)`, without a transfer."""
    return jax.ShapeDtypeStruct(
        (group.size, *array.shape[1:]),
        jax.dtypes.canonicalize_dtype(array.dtype),
        sharding=jax.sharding.SingleDeviceSharding(group.device),
    )
