"""The learned agent: a network with the weights of one seed."""

from collections.abc import Callable
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, PyTree

from pcmeta.agents.network import AgentNetwork
from pcmeta.agents.scales import InputScales
from pcmeta.agents.states import Hidden, RecurrentState
from pcmeta.agents.views import make_flat_view
from pcmeta.backend import loops
from pcmeta.envs.action_masks import mask_policy, read_action_mask
from pcmeta.envs.rollout import track_states
from pcmeta.protocols import Experience, History, TrajectoryBatch, View

# A carry gets a view only if the rest of it is at most this many times the size of the cell's
# output. An attention cache is larger.
_MAX_CARRY_SIZE_RATIO = 4


class LearnedAgent(struct.PyTreeNode):
    """An `Agent` that normalizes its inputs and passes them to a recurrent network.

    Attributes:
        network: The Flax module.
        params: Its parameters, and those of any user losses.
        scales: The normalization of rewards and observations, or None for no normalization.
    """

    network: AgentNetwork = struct.field(pytree_node=False)
    params: PyTree
    scales: InputScales | None = None

    def apply(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call `method`, an unbound method of `AgentNetwork`, on `args` with the agent's params."""
        return self.network.apply({"params": self.params}, *args, method=method)

    def initial_state(self, observation: Array) -> RecurrentState:
        """Return the state at step 0, given the first `observation`."""
        normalized = self.scales.normalize_observation(observation) if self.scales else observation
        state = self.apply(AgentNetwork.initial_state, normalized)
        return self._set_action_mask(state, observation)

    def update(self, state: RecurrentState, experience: Experience) -> RecurrentState:
        """Return `state` after one step's `experience`."""
        state = self.apply(AgentNetwork.update, state, self._normalize_experience(experience))
        return self._set_action_mask(state, experience.observation)

    def step_lane(
        self, carry: PyTree, last_transition: Experience, timestep: Array
    ) -> RecurrentState:
        """Return the next state of a lane, in which one episode follows another.

        Args:
            carry: The cell's carry after the previous step.
            last_transition: a_{t−1}, r_{t−1} and o_t.
            timestep: t. At 0 a new episode starts, and only the observation is used.
        """
        normalized = self._normalize_experience(last_transition)
        state = self.apply(AgentNetwork.step_lane, carry, normalized, timestep)
        return self._set_action_mask(state, last_transition.observation)

    def policy(self, state: RecurrentState) -> distrax.Distribution:
        """Return the action distribution in `state`, over the valid actions."""
        return mask_policy(self.apply(AgentNetwork.policy, state), state.action_mask)

    def normalize_batch(self, history: TrajectoryBatch) -> TrajectoryBatch:
        """Return `history` in the units that the network receives."""
        return self.scales.normalize_batch(history) if self.scales else history

    def unroll(
        self, history: TrajectoryBatch, rollout_states: RecurrentState | None = None
    ) -> Hidden:
        """Compute the cell's outputs along `history`, as a differentiable function of the params.

        A built-in cell uses its fast backward pass, and a user's cell `unroll_stepwise`.

        Args:
            history: Episodes or segments, not yet normalized.
            rollout_states: The states that collected `history`, to reuse as the forward pass. They
                are valid only if the params have not changed since.

        Returns:
            An array of shape (time, episode, features).
        """
        if not self.network.has_built_in_cell:
            return self.unroll_stepwise(history)
        return self.apply(AgentNetwork.unroll, self.normalize_batch(history), rollout_states)

    def unroll_stepwise(self, history: TrajectoryBatch) -> Hidden:
        """Compute the cell's outputs along `history` with a plain scan. See `unroll`."""
        if isinstance(history, History):
            return track_states(self, history).hidden

        def step_lanes(carry: PyTree, inputs: tuple[Experience, Array]) -> tuple[PyTree, Hidden]:
            state = jax.vmap(self.step_lane)(carry, *inputs)
            return state.carry, state.hidden

        _, hidden = loops.scan(step_lanes, history.carry, (history.last_transition, history.clock))
        return hidden

    def views(self) -> dict[str, View]:
        """Return the vectors through which the agent's state is analyzed.

        Returns:
            `paper`, the input of the policy; `hidden`, the cell's output, if the policy reads a
            belief instead; and `carry`, the whole carry, if it holds more than the output.
        """
        template = jax.eval_shape(self.initial_state, jnp.zeros(self.network.observation_size))
        hidden_view, carry_views = self._make_hidden_view(template), _make_carry_views(template)
        if not self.network.has_bottleneck:
            return {"paper": hidden_view, **carry_views}
        belief_view = View(
            read=lambda state: self.apply(AgentNetwork.compute_head_input, state.hidden),
            policy=lambda vector, step: self.apply(AgentNetwork.apply_head, vector)[0],
        )
        return {"paper": belief_view, "hidden": hidden_view, **carry_views}

    def _make_hidden_view(self, template: RecurrentState) -> View:
        """Return the view of the cell's output. It has `write` only if that is the whole carry."""
        view = View(read=lambda state: state.hidden)
        if _count_other_carry_entries(template):
            return view._replace(
                policy=lambda vector, step: self.policy(RecurrentState(vector, None))
            )
        return view._replace(
            write=lambda vector, step: RecurrentState(vector, template.other_carry)
        )

    def _set_action_mask(self, state: RecurrentState, observation: Array) -> RecurrentState:
        return state._replace(action_mask=read_action_mask(self.network.actions, observation))

    def _normalize_experience(self, experience: Experience) -> Experience:
        return self.scales.normalize_experience(experience) if self.scales else experience


def detect_divergence(agents: LearnedAgent) -> np.ndarray:
    """Return whether each of the stacked `agents` has diverged.

    An agent has diverged if a parameter is NaN, or so large that its square overflows float32.
    """
    limit = np.finfo(np.float32).max ** 0.5
    is_leaf_bounded = [
        (abs(leaf) < limit).reshape(len(leaf), -1).all(1) for leaf in jax.tree.leaves(agents.params)
    ]
    return ~np.all(is_leaf_bounded, axis=0)


def _count_other_carry_entries(state: RecurrentState) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(state.other_carry))


def _make_carry_views(template: RecurrentState) -> dict[str, View]:
    """Return the view `carry`, or nothing if the carry is only the output, or is too large."""
    if not 0 < _count_other_carry_entries(template) <= _MAX_CARRY_SIZE_RATIO * template.hidden.size:
        return {}

    def select_carry(state: RecurrentState) -> RecurrentState:
        return RecurrentState(state.hidden, state.other_carry)

    flat_view = make_flat_view(select_carry(template))
    return {"carry": flat_view._replace(read=lambda state: flat_view.read(select_carry(state)))}
