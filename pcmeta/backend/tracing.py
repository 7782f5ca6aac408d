"""Freezing a function by tracing it once."""

from collections.abc import Callable

import jax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import PyTree


def freeze_function(function: Callable[..., PyTree], *examples: PyTree) -> Callable[..., PyTree]:
    """Trace `function` on `examples`, and return it with its closed-over values frozen.

    The result takes arguments with the structure, shapes and dtypes of `examples`. Later changes
    to the globals or attributes that `function` reads have no effect on it.
    """
    jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    output_structure = jax.tree.structure(output_shapes)

    def evaluate_jaxpr(*args: PyTree) -> PyTree:
        return jax.tree.unflatten(output_structure, jaxpr_as_fun(jaxpr)(*jax.tree.leaves(args)))

    return evaluate_jaxpr
