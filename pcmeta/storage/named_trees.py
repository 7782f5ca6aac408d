"""Pytrees as arrays keyed by path, so that a reordered field cannot be loaded as another."""

from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import PyTree

from pcmeta.errors import check_input


def flatten_by_path(tree: PyTree) -> dict[str, np.ndarray]:
    """Return the leaves of `tree` by path, in order. Orbax rejects empty ones, so omit those."""
    return {_format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}


def unflatten_like(template: PyTree, arrays: Mapping[str, np.ndarray]) -> PyTree:
    """Invert `flatten_by_path`: return `template` with `arrays` as its leaves.

    Raises:
        PcmetaError: If the paths or the shapes of `arrays` are not those of `template`.
    """
    expected_arrays = flatten_by_path(template)
    for name, expected in expected_arrays.items():
        check_input(name in arrays, f"checkpoint array {name!r} is missing")
        check_input(
            arrays[name].shape == expected.shape,
            f"checkpoint array {name!r} has shape {arrays[name].shape}; expected {expected.shape}",
        )
    for name in arrays:
        check_input(name in expected_arrays, f"checkpoint array {name!r} is unexpected")
    return jax.tree.map_with_path(lambda path, leaf: arrays.get(_format_path(path), leaf), template)


def _format_path(path: tuple) -> str:
    # Orbax uses the result in a directory name, so the separator cannot be a slash.
    return jax.tree_util.keystr(path, simple=True, separator="-")
