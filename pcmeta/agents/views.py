"""Views: the vectors through which the state of a tracker or an agent is analyzed."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from pcmeta.protocols import (
    HasViews,
    State,
    StateTracker,
    StepIndex,
    Vector,
    View,
    implements_protocol,
)


def get_views(tracker: StateTracker, observation_size: int) -> dict[str, View]:
    """Return the views of `tracker` by name, or its flattened state as `paper` if it has none.

    Args:
        tracker: An agent or a Bayes reference.
        observation_size: The length of an observation, from which the state's shapes are traced.
    """
    if implements_protocol(tracker, HasViews):
        return tracker.views()
    template = jax.eval_shape(tracker.initial_state, jnp.zeros(observation_size))
    return {"paper": make_flat_view(template)}


def make_flat_view(template: State) -> View:
    """Return the view that concatenates all leaves of a state like `template`, as float32.

    Its `write` rounds the entries of leaves that are not floating-point.
    """

    def cast_leaf(value: Array, template_leaf: Array) -> Array:
        is_float = jnp.issubdtype(template_leaf.dtype, jnp.floating)
        return (value if is_float else value.round()).astype(template_leaf.dtype)

    def write_state(vector: Vector, step: StepIndex) -> State:
        _, unravel = ravel_pytree(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), template))
        return jax.tree.map(cast_leaf, unravel(vector), template)

    return View(lambda state: jnp.float32(ravel_pytree(state)[0]), write_state)
