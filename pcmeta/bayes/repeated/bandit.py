"""The Bayes reference of a repeated bandit.

A bandit's means never change, so a restart has no effect, and N episodes of H steps have the plan
of one episode of N × H steps. Only the episode-start flag has to be added.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from pcmeta.protocols import Experience, State, StepIndex, View

# The attributes of a reference that do not take a belief.
_FORWARDED_ATTRIBUTES = frozenset(
    {"value", "upper", "optimal", "value_sem", "random", "blind", "blind_upper", "has_costly_gaps"}
)


class RepeatedBanditBelief(NamedTuple):
    """The bandit's belief `inner`, and the `timestep` over all episodes."""

    inner: State
    timestep: StepIndex


class RepeatedBanditBayes(struct.PyTreeNode):
    """A bandit's reference, for observations that consist of the episode-start flag.

    Its optional methods are properties, so that it has only those that `inner` has.

    Attributes:
        inner: The bandit's reference, planned for the steps of all episodes.
        episode_length: The number of steps in each episode.
    """

    inner: Any
    episode_length: int = struct.field(pytree_node=False)

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.inner, name)

    def initial_state(self, observation: Array) -> RepeatedBanditBelief:
        return RepeatedBanditBelief(self.inner.initial_state(observation[:-1]), jnp.int32(0))

    def update(self, state: RepeatedBanditBelief, experience: Experience) -> RepeatedBanditBelief:
        experience = experience._replace(observation=experience.observation[:-1])
        return RepeatedBanditBelief(self.inner.update(state.inner, experience), state.timestep + 1)

    def expected_rewards(self, belief: RepeatedBanditBelief) -> Array:
        return self.inner.expected_rewards(belief.inner)

    def gaps(self, belief: RepeatedBanditBelief, step: StepIndex) -> Array:
        return self.inner.gaps(belief.inner, step)

    @property
    def belief_value(self) -> Callable[[RepeatedBanditBelief, StepIndex], Array]:
        """The method of `HasValues`."""
        compute_inner_value = self.inner.belief_value
        return lambda belief, step: compute_inner_value(belief.inner, step)

    @property
    def outcomes(self) -> Callable[[RepeatedBanditBelief, Array], tuple[Array, Experience]]:
        """The method of `FiniteBeliefTracker`."""
        list_inner_outcomes = self.inner.outcomes

        def list_outcomes(belief: RepeatedBanditBelief, action: Array) -> tuple[Array, Experience]:
            probabilities, experiences = list_inner_outcomes(belief.inner, action)
            is_start = (belief.timestep + 1) % self.episode_length == 0
            flags = jnp.full((len(probabilities), 1), is_start, jnp.float32)
            return probabilities, experiences._replace(observation=flags)

        return list_outcomes

    def views(self) -> dict[str, View]:
        return {name: _lift_view(view) for name, view in self.inner.views().items()}


def _lift_view(view: View) -> View:
    """Convert a view of the bandit's beliefs to a view of `RepeatedBanditBelief`s."""
    write_inner = view.write
    assert write_inner is not None, "a view of a Bayes reference must have `write`"
    return view._replace(
        read=lambda belief: view.read(belief.inner),
        write=lambda vector, step: RepeatedBanditBelief(write_inner(vector, step), jnp.int32(step)),
    )
