"""RockSample's exact belief, and a policy that uses one-step lookahead on the tour's value.

The tour checks a rock only in its own cell. The lookahead adds checks from a distance, where they
may avoid a detour.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from pcmeta.bayes import TIE_TOLERANCE, compute_gaps
from pcmeta.bayes.rocksample.baselines import compute_uniform_return, compute_upper_bound
from pcmeta.bayes.rocksample.tour import RockTour
from pcmeta.envs.rocksample import EXIT_REWARD, FIRST_CHECK, ROCK_REWARD, SAMPLE, RockSample
from pcmeta.protocols import Experience, StepIndex, Vector, View
from pcmeta.utils.pytrees import index_tree

_READINGS = np.array([False, True])  # whether a check or a sample reports a good rock
_BEAM_WIDTH = 1024  # the number of beliefs per timestep over which the policy's return is summed


class RockBelief(NamedTuple):
    """The rover's cell, and the probability that each rock is good. Rocks stay independent."""

    cell: Int[Array, "*batch"]
    good_probabilities: Float[Array, "*batch rocks"]


class _BeliefTransition(NamedTuple):
    """The probability of a reading, and the belief after it."""

    probability: Float[Array, "*batch"]
    next_belief: RockBelief


class RockSampleBayes(struct.PyTreeNode):
    """The Bayes reference of `RockSample`.

    Attributes:
        tour: The lower bound on the value of any belief.
        sensor_accuracies: The probability that a check is correct.
        env: The environment.
        horizon: The maximum number of steps in an episode.
        value: A lower bound on the return of the lookahead policy.
        upper: An upper bound on the optimal return, or NaN if there are too many rocks.
        random: The return of the uniform policy.
        blind: The return of the best open-loop policy.
    """

    tour: RockTour
    sensor_accuracies: Float[np.ndarray, "cells rocks"]
    env: RockSample = struct.field(pytree_node=False)
    horizon: int = struct.field(pytree_node=False)
    value: float = struct.field(pytree_node=False)
    upper: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)
    blind: float = struct.field(pytree_node=False)

    @classmethod
    def plan(cls, horizon: int, gamma: float, env: RockSample) -> Self:
        """Plan a tour of `env`, and bound the returns of `horizon` steps at discount `gamma`."""
        tour = RockTour.plan(env, gamma)
        reference = cls(
            tour,
            env.sensor_accuracies,
            env,
            horizon,
            value=math.nan,
            upper=compute_upper_bound(env, gamma),
            random=compute_uniform_return(env, horizon, gamma),
            # An unchecked rock has the expected reward 0, so an open-loop policy exits at once.
            blind=float(tour.exit_values[env.start_cell]) if env.size <= horizon else 0.0,
        )
        return reference.replace(value=_bound_policy_return(reference))

    @property
    def optimal(self) -> bool:
        """False if there is no upper bound, so that the policy counts as a heuristic."""
        return not math.isnan(self.upper)

    def initial_state(self, observation: Array) -> RockBelief:
        return RockBelief(jnp.int32(self.env.start_cell), jnp.full(self.env.rocks, 0.5, float))

    def update(self, state: RockBelief, experience: Experience) -> RockBelief:
        reading = experience.observation[-self.env.rocks :].sum() > 0
        return self._filter_belief(state, experience.action, reading).next_belief

    def _filter_belief(
        self, belief: RockBelief, action: Array, reading: Bool[Array, ""]
    ) -> _BeliefTransition:
        """Condition `belief` on the `reading` of `action`. An impossible reading is ignored."""
        cell, prior = belief
        is_checked = action == FIRST_CHECK + np.arange(self.env.rocks)
        is_sampled = (action == SAMPLE) & (cell == self.env.rock_cells)
        # A sample is as informative as a check at distance 0. Other rocks get uninformative checks.
        accuracy = jnp.where(
            is_checked | is_sampled, jnp.asarray(self.sensor_accuracies)[cell], 0.5
        )
        likelihood = jnp.where(reading, accuracy, 1 - accuracy)  # if the rock is good
        marginal = prior * likelihood + (1 - prior) * (1 - likelihood)
        posterior = jnp.where(is_checked & (marginal > 0), prior * likelihood / marginal, prior)
        probability = 0.5 + jnp.sum((is_checked | is_sampled) * (marginal - 0.5))
        next_cell = jnp.int32(self.env.next_cells)[cell, action]
        return _BeliefTransition(probability, RockBelief(next_cell, posterior * ~is_sampled))

    def _expand_belief(self, belief: RockBelief) -> _BeliefTransition:
        """Return the transitions with axes [actions, readings]. An exit has probability 0."""
        actions = jnp.arange(self.env.actions.count)
        filter_readings = jax.vmap(self._filter_belief, in_axes=(None, None, 0))
        filter_actions = jax.vmap(filter_readings, in_axes=(None, 0, None))
        probabilities, next_beliefs = filter_actions(belief, actions, jnp.asarray(_READINGS))
        is_nonterminal = ~self.env.is_exit(belief.cell, actions)[:, None]
        return _BeliefTransition(probabilities * is_nonterminal, next_beliefs)

    def expected_rewards(self, belief: RockBelief) -> Array:
        actions = jnp.arange(self.env.actions.count)
        is_at_rock = belief.cell == self.env.rock_cells
        sample_reward = ROCK_REWARD * jnp.sum(is_at_rock * (2 * belief.good_probabilities - 1))
        exit_rewards = EXIT_REWARD * self.env.is_exit(belief.cell, actions)
        return jnp.where(actions == SAMPLE, sample_reward, exit_rewards)

    def _compute_tour_value(self, belief: RockBelief, step: StepIndex) -> Array:
        return self.tour.compute_value(belief.cell, belief.good_probabilities, self.horizon - step)

    def _compute_action_values(self, belief: RockBelief, step: StepIndex) -> Array:
        def compute_next_value(next_belief: RockBelief) -> Array:
            return self._compute_tour_value(next_belief, step + 1)

        probabilities, next_beliefs = self._expand_belief(belief)
        next_values = jax.vmap(jax.vmap(compute_next_value))(next_beliefs)
        rewards = self.expected_rewards(belief)
        return rewards + self.tour.gamma * jnp.sum(probabilities * next_values, 1)

    def belief_value(self, belief: RockBelief, step: StepIndex) -> Array:
        # Regret is measured from V_0. Timestep 0 has one belief, for which `value` is tighter.
        return jnp.where(step == 0, self.value, self._compute_tour_value(belief, step))

    def gaps(self, belief: RockBelief, step: StepIndex) -> Array:
        """Return V − Q at `belief` and `step`. It is negative where an action beats the tour."""
        return self.belief_value(belief, step) - self._compute_action_values(belief, step)

    def outcomes(self, belief: RockBelief, action: Array) -> tuple[Array, Experience]:
        """Return one outcome per reading at `belief`. They are equal if `action` reads no rock."""

        def compute_outcome(reading: Array) -> tuple[Array, Experience]:
            probability, next_belief = self._filter_belief(belief, action, reading)
            certain = RockBelief(belief.cell, jnp.full_like(belief.good_probabilities, reading))
            observation = self.env.make_observation(next_belief.cell, action, reading)
            reward = self.expected_rewards(certain)[action]
            return probability, Experience(action, reward, observation)

        return jax.vmap(compute_outcome)(jnp.asarray(_READINGS))

    def ends(self, belief: RockBelief, action: Array) -> Array:
        return jnp.full(len(_READINGS), self.env.is_exit(belief.cell, action))

    def views(self) -> dict[str, View]:
        """Return a view of the row and the column, scaled to [0, 1], and the rock probabilities."""
        return {"belief": View(self._encode_belief, self._decode_belief)}

    def _encode_belief(self, belief: RockBelief) -> Vector:
        coordinates = jnp.stack(jnp.divmod(belief.cell, self.env.size))
        return jnp.append(coordinates / (self.env.size - 1), belief.good_probabilities)

    def _decode_belief(self, vector: Vector, step: StepIndex) -> RockBelief:
        clipped = jnp.clip(vector, 0, 1)
        row, column = jnp.int32(jnp.round(clipped[:2] * (self.env.size - 1)))
        return RockBelief(row * self.env.size + column, clipped[2:])


@jax.enable_x64()
def _bound_policy_return(reference: RockSampleBayes) -> float:
    """Bound the lookahead policy's return from below, by beam search.

    The return is the tour's value at the start, plus the policy's expected discounted advantages
    over the tour. No advantage is negative, so a sum over only the likeliest beliefs is a bound.
    """
    # Copies, because JAX may reuse its cached float32 conversion of an array.
    reference = jax.device_put(jax.tree.map(np.array, reference))
    start = reference.initial_state(jnp.zeros(0))
    beliefs, weights = jax.tree.map(lambda leaf: np.asarray(leaf)[None], start), np.ones(1)
    total = float(jax.jit(RockSampleBayes._compute_tour_value)(reference, start, jnp.int32(0)))
    # The depth needs a limit: with γ = 1, the policy may idle until the horizon.
    depth = min(reference.horizon, 2 * int(reference.tour.steps_to_finish.max()) + 2)
    for step in range(depth):
        belief_count = len(weights)
        padded_beliefs = index_tree(beliefs, np.arange(_BEAM_WIDTH) % belief_count)
        results = jax.device_get(_compute_lookahead(reference, padded_beliefs, jnp.int32(step)))
        advantages, (probabilities, next_beliefs) = index_tree(results, np.s_[:belief_count])
        total += float(weights @ advantages.max(1))
        is_greedy = compute_gaps(advantages) == 0
        action_weights = weights[:, None] * (is_greedy / is_greedy.sum(1, keepdims=True))
        weights = float(reference.tour.gamma) * action_weights[..., None] * probabilities
        is_reached = weights > TIE_TOLERANCE
        if not is_reached.any():
            break
        beliefs, weights = _prune_beam(index_tree(next_beliefs, is_reached), weights[is_reached])
    return total


@jax.jit
def _compute_lookahead(
    reference: RockSampleBayes, beliefs: RockBelief, step: StepIndex
) -> tuple[Array, _BeliefTransition]:
    """Return each action's advantage over the tour, and its transitions, at each of `beliefs`."""

    def look_ahead(belief: RockBelief) -> tuple[Array, _BeliefTransition]:
        action_values = reference._compute_action_values(belief, step)
        advantages = action_values - reference._compute_tour_value(belief, step)
        return advantages, reference._expand_belief(belief)

    return jax.vmap(look_ahead)(beliefs)


def _prune_beam(beliefs: RockBelief, weights: np.ndarray) -> tuple[RockBelief, np.ndarray]:
    """Merge the beliefs that are equal up to rounding, and keep those with the largest weights."""
    rows = np.column_stack(beliefs).round(12)
    _, first_indices, groups = np.unique(rows, return_index=True, return_inverse=True, axis=0)
    merged_weights = np.bincount(groups.ravel(), weights)
    kept = np.argsort(-merged_weights, kind="stable")[:_BEAM_WIDTH]
    return index_tree(beliefs, first_indices[kept]), merged_weights[kept]
