"""Matching an experienced step against the outcomes that a belief allows."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pcmeta.protocols import Experience, FiniteBeliefTracker, State

REWARD_TOLERANCE = 1e-5  # relative. It admits rewards that were rounded to six digits


class OutcomeMatch(NamedTuple):
    """The result of `match_outcomes`.

    Attributes:
        is_match: Whether each outcome equals the experience. All false if that is impossible.
        reward: The exact reward of the matching outcomes.
    """

    is_match: Bool[Array, " outcomes"]
    reward: Float[Array, ""]


def match_outcomes(
    tracker: FiniteBeliefTracker, belief: State, experience: Experience
) -> OutcomeMatch:
    """Find the outcomes of positive probability that have the observed reward and observation.

    Args:
        tracker: It lists the outcomes of an action.
        belief: The tracker's state before the step.
        experience: The step. Its reward may be off by `REWARD_TOLERANCE`.
    """
    probabilities, outcomes = tracker.outcomes(belief, experience.action)
    is_candidate = (probabilities > 0) & jnp.all(outcomes.observation == experience.observation, -1)
    reward_errors = jnp.where(is_candidate, jnp.abs(outcomes.reward - experience.reward), jnp.inf)
    nearest_reward = outcomes.reward[reward_errors.argmin()]
    is_close = jnp.isclose(experience.reward, nearest_reward, rtol=REWARD_TOLERANCE)
    is_match = is_candidate & is_close & (outcomes.reward == nearest_reward)
    return OutcomeMatch(is_match, jnp.float32(nearest_reward))
