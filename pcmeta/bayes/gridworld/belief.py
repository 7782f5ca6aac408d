"""The exact belief of a grid. The posterior is uniform over the cells that can be the goal."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from pcmeta.bayes.uniform_sets import find_nearest_uniform_set
from pcmeta.envs.gridworld import GOAL_REWARD, GoalGrid
from pcmeta.protocols import Experience, StepIndex, Vector, View


class GridBelief(NamedTuple):
    """The agent's cell, the timestep over all episodes, and which goal cells are still possible."""

    cell: Int[Array, ""]
    timestep: Int[Array, ""]
    candidates: Bool[Array, " goals"]

    @property
    def posterior(self) -> Float[Array, " goals"]:
        """The probability of each goal cell."""
        candidates = self.candidates.astype(float)
        return candidates / candidates.sum()


class GridTracker(struct.PyTreeNode):
    """The `FiniteBeliefTracker` of the grid `env`."""

    env: GoalGrid = struct.field(pytree_node=False)

    def initial_state(self, observation: Array) -> GridBelief:
        candidates = jnp.ones(len(self.env.goal_cells), bool)
        return GridBelief(jnp.int32(self.env.start_cell), jnp.int32(0), candidates)

    def update(self, state: GridBelief, experience: Experience) -> GridBelief:
        """Apply Bayes' rule. An impossible reward leaves the candidates unchanged."""
        is_hit = experience.reward > (self.env.step_reward + GOAL_REWARD) / 2
        is_reached = self._find_reached_goals(state)[experience.action]
        candidates = state.candidates & (is_reached == is_hit)
        candidates = jnp.where(candidates.any(), candidates, state.candidates)
        next_cell = self._get_next_cells(state)[experience.action]
        return GridBelief(next_cell, state.timestep + 1, candidates)

    def expected_rewards(self, belief: GridBelief) -> Array:
        return self.env.step_reward + self.env.hit_bonus * self._compute_hit_probabilities(belief)

    def outcomes(self, belief: GridBelief, action: Array) -> tuple[Array, Experience]:
        """Return the two outcomes of `action` at `belief`: it misses the goal, or it hits it."""
        probability = self._compute_hit_probabilities(belief)[action]
        observation = self.env.make_observation(
            self._get_next_cells(belief)[action], self.env.is_episode_start(belief.timestep + 1)
        )
        experience = Experience(
            jnp.full(2, action), jnp.array(self.env.reward_levels), jnp.tile(observation, (2, 1))
        )
        return jnp.stack([1 - probability, probability]), experience

    def views(self) -> dict[str, View]:
        """Return a view of the row and the column, scaled to [0, 1], and the posterior."""
        return {"belief": View(self._encode_belief, self._decode_belief)}

    def _encode_belief(self, belief: GridBelief) -> Vector:
        coordinates = jnp.stack(jnp.divmod(belief.cell, self.env.size))
        return jnp.append(coordinates / (self.env.size - 1), belief.posterior)

    def _decode_belief(self, vector: Vector, step: StepIndex) -> GridBelief:
        row, column = jnp.int32(jnp.round(jnp.clip(vector[:2], 0, 1) * (self.env.size - 1)))
        candidates = find_nearest_uniform_set(vector[2:])
        return GridBelief(row * self.env.size + column, jnp.int32(step), candidates)

    def _find_reached_goals(self, belief: GridBelief) -> Bool[Array, "actions goals"]:
        """Return whether each action ends on each goal cell."""
        reached_cells = jnp.int32(self.env.next_cells)[belief.cell]
        return reached_cells[:, None] == self.env.goal_cells

    def _get_next_cells(self, belief: GridBelief) -> Int[Array, " actions"]:
        """Return the cell of the next timestep, which is the start after an episode's last step."""
        is_restart = self.env.is_episode_start(belief.timestep + 1)
        reached_cells = jnp.int32(self.env.next_cells)[belief.cell]
        return jnp.where(is_restart, self.env.start_cell, reached_cells)

    def _compute_hit_probabilities(self, belief: GridBelief) -> Float[Array, " actions"]:
        return jnp.sum(self._find_reached_goals(belief) * belief.posterior, 1)
