"""Agents that act on a task's Bayes reference, in that task or in a different one."""

from typing import NamedTuple

import distrax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from pcmeta.agents.views import get_views
from pcmeta.envs.actions import make_uniform_policy
from pcmeta.envs.outcomes import match_outcomes
from pcmeta.protocols import (
    BayesReference,
    Experience,
    FiniteBeliefTracker,
    State,
    StepIndex,
    View,
    implements_protocol,
)
from pcmeta.utils.pytrees import select_tree

# Expected rewards that differ by less than this fraction of the largest are tied, in float32.
_TIE_TOLERANCE = 1e-6


class BayesState(NamedTuple):
    """The reference's `belief`, and the index of the current `step` in its episode."""

    belief: State
    step: StepIndex


class BayesAgent(struct.PyTreeNode):
    """An ε-greedy `Agent` over the reference's action values. It breaks ties uniformly.

    Attributes:
        reference: The belief tracker and its plan.
        observation_size: The length of an observation.
        epsilon: The probability of a uniformly random action.
    """

    reference: BayesReference
    observation_size: int = struct.field(pytree_node=False)
    epsilon: float = 0.0

    def initial_state(self, observation: Array) -> BayesState:
        """Return the state at step 0, given the first `observation`."""
        return BayesState(self.reference.initial_state(observation), jnp.int32(0))

    def update(self, state: BayesState, experience: Experience) -> BayesState:
        """Return `state` after one step's `experience`."""
        return BayesState(self.reference.update(state.belief, experience), state.step + 1)

    def policy(self, state: BayesState) -> distrax.Categorical:
        """Return the action distribution in `state`."""
        greedy = _make_argmin_policy(self.reference.gaps(state.belief, state.step)).probs
        return distrax.Categorical(probs=(1 - self.epsilon) * greedy + self.epsilon / len(greedy))

    def views(self) -> dict[str, View]:
        """Return `paper`, a sufficient statistic on optimal histories, and `full`, the belief."""
        views = list(get_views(self.reference, self.observation_size).values())
        return {"paper": _lift_belief_view(views[0]), "full": _lift_belief_view(views[-1])}


class MisspecifiedBayesState(NamedTuple):
    """The state of a `MisspecifiedBayesAgent`.

    Attributes:
        current: The belief and the step.
        last_planned: The latest state that is within the plan's horizon. The plan is read at this
            one, because JAX does not raise on an index past the end of a table.
    """

    current: BayesState
    last_planned: BayesState


class MisspecifiedBayesAgent(struct.PyTreeNode):
    """An `Agent` that keeps the belief updates and the plan of one task while it acts in another.

    Past its horizon it treats each step as the last, and maximizes the next reward. An outcome of
    probability zero leaves its belief unchanged.

    Attributes:
        reference: The belief tracker and the plan of the original task.
        horizon: The horizon of that plan.
    """

    reference: BayesReference
    horizon: int

    def initial_state(self, observation: Array) -> MisspecifiedBayesState:
        """Return the state at step 0, given the first `observation`."""
        state = BayesState(self.reference.initial_state(observation), jnp.int32(0))
        return MisspecifiedBayesState(state, state)

    def update(
        self, state: MisspecifiedBayesState, experience: Experience
    ) -> MisspecifiedBayesState:
        """Return `state` after one step's `experience`."""
        prior, step = state.current
        posterior = self.reference.update(prior, experience)
        belief = select_tree(self._is_possible(prior, experience), posterior, prior)
        current = BayesState(belief, step + 1)
        last_planned = select_tree(current.step < self.horizon, current, state.last_planned)
        return MisspecifiedBayesState(current, last_planned)

    def policy(self, state: MisspecifiedBayesState) -> distrax.Categorical:
        """Return the action distribution in `state`."""
        rewards = self.reference.expected_rewards(state.current.belief)
        myopic_costs = rewards < rewards.max() - _TIE_TOLERANCE * jnp.abs(rewards).max()
        is_planned = state.current.step < self.horizon
        planned_costs = self.reference.gaps(*state.last_planned)
        return _make_argmin_policy(jnp.where(is_planned, planned_costs, myopic_costs))

    def _is_possible(self, belief: State, experience: Experience) -> Array:
        # A reference that cannot list its outcomes handles impossible ones in its own `update`.
        if not implements_protocol(self.reference, FiniteBeliefTracker):
            return jnp.bool(True)
        return match_outcomes(self.reference, belief, experience).is_match.any()


def _make_argmin_policy(costs: Array) -> distrax.Categorical:
    return make_uniform_policy(costs <= costs.min())


def _lift_belief_view(view: View) -> View:
    """Convert a view of beliefs to a view of `BayesState`s. The vector omits the step."""
    write_belief = view.write
    assert write_belief is not None, "a view of a Bayes reference must have `write`"
    return view._replace(
        read=lambda state: view.read(state.belief),
        write=lambda vector, step: BayesState(write_belief(vector, step), step),
    )
