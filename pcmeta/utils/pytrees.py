"""Array operations that apply to every leaf of a pytree."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree


def count_rows(tree: PyTree) -> int:
    """Return the length of the first axis, which all leaves of `tree` share."""
    return np.shape(jax.tree.leaves(tree)[0])[0]


def stack_trees(trees: Sequence[PyTree]) -> PyTree:
    """Stack `trees`, which have one structure, along a new first axis into NumPy arrays."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def concatenate_trees(trees: Sequence[PyTree], axis: int = 0) -> PyTree:
    """Concatenate `trees`, which have one structure, along `axis` into NumPy arrays."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *trees)


def index_tree(tree: PyTree, index: Any) -> PyTree:
    """Return `leaf[index]` for every leaf of `tree`."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def copy_to_host(tree: PyTree) -> PyTree:
    """Convert every leaf of `tree` to a NumPy array."""
    return jax.tree.map(np.asarray, tree)


def select_tree(condition: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Return `on_true` if `condition`, an array of one element, is true, and else `on_false`."""
    condition = jnp.reshape(condition, ())
    return jax.tree.map(lambda *leaves: jnp.where(condition, *leaves), on_true, on_false)
