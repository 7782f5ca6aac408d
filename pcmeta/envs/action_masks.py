"""Action masks, which restrict a discrete policy to the actions that are valid in a state.

The mask is a slice of the observation, so histories, lanes and wrappers carry it without a field of
their own. For an action space without a mask, nothing here adds an operation to a program.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import distrax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool

from pcmeta.envs.actions import ActionSpace, DiscreteActions
from pcmeta.protocols import Agent, Experience, State, TrajectoryBatch

ActionMask = Bool[Array, "*batch actions"]

# Its exponential is exactly 0. It is finite, so that the entropy and its gradient are too.
_MIN_LOGIT = -1e4


@dataclass(frozen=True)
class MaskedActions(DiscreteActions):
    """Discrete actions, of which each observation marks the valid ones.

    Attributes:
        mask_start: The index of the first of an observation's `count` mask entries, which are 1
            for a valid action and otherwise 0.
    """

    mask_start: int


def read_action_mask(actions: ActionSpace, observation: Any) -> ActionMask | None:
    """Return the mask in an unnormalized `observation`, or None if `actions` has no mask."""
    if not isinstance(actions, MaskedActions):
        return None
    mask_end = actions.mask_start + actions.count
    return jnp.asarray(observation)[..., actions.mask_start : mask_end] > 0


def mask_policy(policy: Any, mask: ActionMask | None) -> Any:
    """Return `policy` conditioned on the valid actions of `mask`, or unchanged if that is None.

    If `policy` gives every valid action the probability 0, the result is uniform over them. If no
    action is valid, as in the padding after an episode's end, it is uniform over all actions.
    """
    if mask is None:
        return policy
    valid_logits = jnp.maximum(policy.logits, _MIN_LOGIT)
    return distrax.Categorical(logits=jnp.where(mask, valid_logits, 2 * _MIN_LOGIT))


def mask_batch_policy(actions: ActionSpace, policy: Any, history: TrajectoryBatch) -> Any:
    """Apply `mask_policy` at each step of `history`. `policy` has the axes (time, episode)."""
    if not isinstance(actions, MaskedActions):
        return policy
    return mask_policy(policy, read_action_mask(actions, history.observations))


class MaskedAgentState(NamedTuple):
    """The wrapped agent's `inner_state`, and the latest `action_mask`, if the task has masks."""

    inner_state: State
    action_mask: ActionMask | None


class MaskedAgent(struct.PyTreeNode):
    """An `Agent` with the policy of `agent`, restricted by any masks of `actions`."""

    agent: Agent
    actions: ActionSpace = struct.field(pytree_node=False)

    def initial_state(self, observation: Array) -> MaskedAgentState:
        """Return the state at step 0, given the first `observation`."""
        mask = read_action_mask(self.actions, observation)
        return MaskedAgentState(self.agent.initial_state(observation), mask)

    def update(self, state: MaskedAgentState, experience: Experience) -> MaskedAgentState:
        """Return `state` after one step's `experience`."""
        mask = read_action_mask(self.actions, experience.observation)
        return MaskedAgentState(self.agent.update(state.inner_state, experience), mask)

    def policy(self, state: MaskedAgentState) -> Any:
        """Return the distribution over the valid actions in `state`."""
        return mask_policy(self.agent.policy(state.inner_state), state.action_mask)
