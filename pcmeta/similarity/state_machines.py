"""An agent as a state machine whose states are vectors."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from pcmeta.agents.views import get_views
from pcmeta.envs.action_masks import ActionMask, mask_policy
from pcmeta.envs.rollout import map_over_timesteps, track_states, vmap_over_steps
from pcmeta.errors import check_input
from pcmeta.nn.losses import StepArray, masked_mean
from pcmeta.protocols import Agent, Experience, History, State, Vector, View
from pcmeta.similarity.coordinates import Coordinates, EncodedVector, PrincipalCoordinates, States
from pcmeta.tasks import Task


class VectorStateMachine(struct.PyTreeNode):
    """An agent whose state is read and written through one of its views.

    Each method is jitted separately, so that all comparisons of a machine reuse its programs.

    Attributes:
        agent: The agent, for one seed.
        view_name: The name of the view that turns the agent's state into a vector.
        task: The task that the agent acts in.
        coordinates: An optional change of coordinates, applied after the view and `projection`.
        projection: An optional reduction of a large view to its principal components.
    """

    agent: Agent
    view_name: str = struct.field(pytree_node=False)
    task: Task = struct.field(pytree_node=False)
    coordinates: Coordinates | None = None
    projection: PrincipalCoordinates | None = None

    @property
    def view(self) -> View:
        view = get_views(self.agent, self.task.observation_size)[self.view_name]
        check_input(
            view.write or view.policy,
            f"the view {self.view_name!r} needs write or policy, but both are None",
        )
        return view

    @jax.jit
    def compute_states(self, history: History) -> States:
        """Return the state vector at each step of `history`, with zeros after an episode's end."""
        if self.projection:  # the states of all steps would not fit in memory
            vectors = track_states(self.agent, history, self._read_vector)
        else:
            vectors = vmap_over_steps(self._read_vector)(track_states(self.agent, history))
        return jnp.where(history.mask[..., None], vectors, 0)

    @jax.jit
    def compute_policy(
        self, states: States, action_masks: ActionMask | None = None
    ) -> Float[Array, "time episodes actions"]:
        """Return the action probabilities at `states`, which need not be reachable.

        A vector does not determine the valid actions, so `action_masks` gives those of each step.
        """

        def compute_step_policy(
            vector: EncodedVector, action_mask: ActionMask | None, step: Array
        ) -> Array:
            if view_policy := self.view.policy:
                policy = view_policy(self._decode_vector(vector), step)
            else:
                policy = self.agent.policy(self._rebuild_state(vector, step))
            return self.task.actions.compute_probabilities(mask_policy(policy, action_mask))

        return map_over_timesteps(compute_step_policy, states, action_masks)

    @jax.jit
    def compute_transition_error(
        self, states: States, steps: Experience, mask: StepArray
    ) -> Float[Array, ""] | None:
        """Compute mean (update(s_t, input_t) − s_{t+1})².

        Args:
            states: The vectors s_t. Each is first projected onto a valid state.
            steps: The input at each step, with leading axes (time, episodes).
            mask: 1 at the steps to average over.

        Returns:
            The error, or None if a vector does not determine the agent's state.
        """
        if self.view.write is None or isinstance(self.coordinates, PrincipalCoordinates):
            return None

        def take_step(vector: EncodedVector, experience: Experience, step: Array) -> tuple:
            state = self._rebuild_state(vector, step)
            return self._read_vector(state), self._read_vector(self.agent.update(state, experience))

        valid_vectors, predicted = map_over_timesteps(take_step, states, steps)
        errors = (predicted[:-1] - valid_vectors[1:]) ** 2
        return masked_mean(jnp.where(mask[1:], errors.mean(-1), 0), mask[1:])

    def _read_vector(self, state: State) -> EncodedVector:
        vector = self.view.read(state)
        vector = self.projection.encode(vector) if self.projection else vector
        return self.coordinates.encode(vector) if self.coordinates else vector

    def _decode_vector(self, vector: EncodedVector) -> Vector:
        vector = self.coordinates.decode(vector) if self.coordinates else vector
        return self.projection.decode(vector) if self.projection else vector

    def _rebuild_state(self, vector: EncodedVector, step: Array) -> State:
        assert self.view.write is not None
        return self.view.write(self._decode_vector(vector), step)
