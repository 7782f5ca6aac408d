"""Policies that are rebuilt from state vectors, on a task with action masks."""

import distrax
import jax.numpy as jnp
import numpy as np

from pcmeta import make_task
from pcmeta.protocols import View
from pcmeta.similarity.state_machines import VectorStateMachine
from pcmeta.utils.static import as_pytree


class LogitAgent:
    """An agent whose state vector is its logits."""

    def views(self):
        return {"paper": View(jnp.asarray, policy=lambda vector, step: distrax.Categorical(vector))}


def test_policy_at_a_vector_is_conditioned_on_the_valid_actions():
    machine = VectorStateMachine(as_pytree(LogitAgent()), "paper", make_task("tiger"))
    logits = jnp.log(jnp.array([[[0.1, 0.3, 0.6]]]))
    masked = machine.compute_policy(logits, jnp.array([[[True, True, False]]]))
    np.testing.assert_allclose(masked[0, 0], [0.25, 0.75, 0], rtol=1e-6)
