"""Posterior sampling (Strens, 2000) on a grid with a hidden goal."""

from typing import NamedTuple

import distrax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from pcmeta.bayes.gridworld.belief import GridBelief, GridTracker
from pcmeta.protocols import Experience


class PosteriorSamplingState(NamedTuple):
    """The `belief`, and the distribution of the sampled goal given the episode's actions so far."""

    belief: GridBelief
    target_probabilities: Float[Array, " goals"]


class PosteriorSamplingAgent(struct.PyTreeNode):
    """An `Agent` that samples a goal from its posterior at the start of each episode.

    It takes a random shortest path to that target and stays there, unless it finds the goal first.
    An agent's update has no PRNG key, so the target is marginalized, which gives the same
    distribution of trajectories.
    """

    tracker: GridTracker

    def initial_state(self, observation: Array) -> PosteriorSamplingState:
        """Return the state at step 0, given the first `observation`."""
        belief = self.tracker.initial_state(observation)
        return PosteriorSamplingState(belief, belief.posterior)

    def update(
        self, state: PosteriorSamplingState, experience: Experience
    ) -> PosteriorSamplingState:
        """Return `state` after one step's `experience`."""
        belief = self.tracker.update(state.belief, experience)
        joint = self._compute_joint_probabilities(state)[experience.action]
        is_goal_known = belief.candidates.sum() == 1
        is_resampled = is_goal_known | self.tracker.env.is_episode_start(belief.timestep)
        targets = jnp.where(is_resampled, belief.posterior, joint / joint.sum())
        return PosteriorSamplingState(belief, targets)

    def policy(self, state: PosteriorSamplingState) -> distrax.Categorical:
        """Return the action distribution in `state`."""
        return distrax.Categorical(probs=self._compute_joint_probabilities(state).sum(1))

    def _compute_joint_probabilities(
        self, state: PosteriorSamplingState
    ) -> Float[Array, "actions goals"]:
        env = self.tracker.env
        distances = env.distances[:, env.goal_cells][env.next_cells]  # [cells, actions, goals]
        is_shortest = distances == distances.min(1, keepdims=True)
        policies = jnp.asarray(is_shortest / is_shortest.sum(1, keepdims=True))
        return policies[state.belief.cell] * state.target_probabilities
