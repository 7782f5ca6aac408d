"""The Bayes reference of a grid: one-step lookahead on the alpha vectors."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from pcmeta.bayes import sum_discounts
from pcmeta.bayes.gridworld.alpha_vectors import (
    AlphaVectors,
    count_entries_per_vector,
    plan_alpha_vectors,
)
from pcmeta.bayes.gridworld.belief import GridBelief, GridTracker
from pcmeta.bayes.gridworld.known_goal import KnownGoalValues
from pcmeta.bayes.gridworld.posterior_sampling import PosteriorSamplingAgent
from pcmeta.bayes.gridworld.search import search_path
from pcmeta.envs.gridworld import GoalGrid
from pcmeta.protocols import StepIndex
from pcmeta.utils.blas import limit_blas_threads

MAX_PLAN_ENTRIES = 2**24  # timesteps × cells × goals, which is 134 MB
_TIE_TOLERANCE = 1e-6  # the relative rounding error of a backup in float32


def can_plan_grid(env: GoalGrid) -> bool:
    """Return whether the smallest plan for all episodes of `env` fits in `MAX_PLAN_ENTRIES`."""
    horizon = env.default_params.max_steps_in_episode
    return count_entries_per_vector(env, horizon) <= MAX_PLAN_ENTRIES


class GridBayes(GridTracker):
    """The Bayes reference of a `GoalGrid`.

    Its values are exact once the goal is known and, if `value` equals `upper`, along its own path.
    Elsewhere they are lower bounds, which leaves the estimate of an agent's return unbiased.

    Attributes:
        known_goal: The values of the beliefs with one candidate.
        vectors: The alpha vectors, for the beliefs with several.
        discount_sums: Σ γ^(s − t) over the timesteps s ≥ t, for each timestep t.
        gamma: The discount γ.
        value: The return of the best known path, a lower bound on the optimal return.
        upper: An upper bound on the optimal return.
        random: The return of the uniform policy.
        blind: The return of the best open-loop policy.
    """

    known_goal: KnownGoalValues
    vectors: AlphaVectors
    discount_sums: Float[np.ndarray, " time"]
    gamma: float
    value: float = struct.field(pytree_node=False)
    upper: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)
    blind: float = struct.field(pytree_node=False)

    @classmethod
    def plan(cls, horizon: int, gamma: float, env: GoalGrid) -> Self:
        """Plan `env` for `horizon` steps over all of its episodes, at discount `gamma`."""

        def convert_to_return(summed_hits: float) -> float:
            mean_hits = float(summed_hits) / len(env.goal_cells)
            return env.step_reward * sum_discounts(horizon, gamma) + env.hit_bonus * mean_hits

        with limit_blas_threads():  # so that rounding does not depend on the number of cores
            search = search_path(env, horizon, gamma)
            vectors = plan_alpha_vectors(env, horizon, gamma, search.actions)
        hits = vectors[0, env.start_cell].sum(1).max()
        known_goal = KnownGoalValues.plan(env, horizon, gamma)
        # To an open-loop policy all goal cells are equally good, so it stays on the nearest.
        nearest_distance = env.distances[env.start_cell, env.goal_cells].min()
        return cls(
            env,
            known_goal,
            vectors,
            np.cumsum(gamma ** np.arange(horizon, dtype=float))[::-1].copy(),
            gamma,
            value=convert_to_return(hits),
            upper=convert_to_return(max(hits, search.upper)),
            random=convert_to_return(_sum_uniform_hits(env, horizon, gamma)),
            blind=convert_to_return(known_goal.get_value(0, nearest_distance, nearest_distance)),
        )

    def make_posterior_sampling_agent(self) -> PosteriorSamplingAgent:
        """Return the agent that acts on one sample of the posterior in each episode."""
        return PosteriorSamplingAgent(GridTracker(self.env))

    def belief_value(self, belief: GridBelief, step: StepIndex) -> Array:
        hits = self._sum_hits(belief.cell, belief.candidates, step) / belief.candidates.sum()
        baseline = self.env.step_reward * jnp.asarray(self.discount_sums)[step]
        return baseline + self.env.hit_bonus * hits

    def gaps(self, belief: GridBelief, step: StepIndex) -> Array:
        """Return V − Q at `belief` and `step`. It is negative where an action beats the vectors."""
        is_reached = self._find_reached_goals(belief)
        known_goal = jax.tree.map(jnp.asarray, self.known_goal)
        discovery_values = known_goal.get_discovery_value(step, self._start_distances)
        hits_if_found = jnp.sum((is_reached & belief.candidates) * discovery_values, 1)
        hits_if_missed = jax.vmap(self._sum_hits, (0, 0, None))(
            self._get_next_cells(belief), belief.candidates & ~is_reached, step + 1
        )
        hits = self._sum_hits(belief.cell, belief.candidates, step)
        gaps = hits - hits_if_found - self.gamma * hits_if_missed
        # Rounding error must not break ties between optimal actions.
        gaps = jnp.where(gaps <= gaps.min() + _TIE_TOLERANCE * hits, gaps.min(), gaps)
        return self.env.hit_bonus * gaps / belief.candidates.sum()

    @property
    def _start_distances(self) -> np.ndarray:
        return self.env.distances[self.env.start_cell, self.env.goal_cells]

    def _sum_hits(self, cell: Array, candidates: Bool[Array, " goals"], step: StepIndex) -> Array:
        """Return the hits from `cell` at `step`, summed over the goals in `candidates`."""
        search_hits = jnp.sum(jnp.asarray(self.vectors)[step, cell] * candidates, 1).max()
        goal = candidates.argmax()
        known_hits = jax.tree.map(jnp.asarray, self.known_goal).get_value(
            step,
            jnp.int32(self.env.distances[:, self.env.goal_cells])[cell, goal],
            jnp.int32(self._start_distances)[goal],
        )
        return jnp.where(candidates.sum() == 1, known_hits, search_hits)


def _sum_uniform_hits(env: GoalGrid, horizon: int, gamma: float) -> float:
    """Return the uniform policy's hits, summed over the goals, from the walk's distribution."""
    transitions = np.eye(env.cell_count)[env.next_cells].mean(1)
    start = np.eye(env.cell_count)[env.start_cell]
    distribution, hits = start, 0.0
    for step in range(horizon):
        distribution = (start if env.is_episode_start(step) else distribution) @ transitions
        hits += gamma**step * distribution[env.goal_cells].sum()
    return hits
