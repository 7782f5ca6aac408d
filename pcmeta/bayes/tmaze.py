"""The Bayes reference of the T-maze, whose state is known from the first observation on."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from pcmeta.envs.tmaze import DOWN, GOAL_REWARD, WRONG_TURN_REWARD, TMaze
from pcmeta.protocols import Experience, StepIndex, Vector, View

_ACTIONS = np.arange(TMaze.actions.count, dtype=np.int32)
_RANDOM_TURN_REWARD = (GOAL_REWARD + WRONG_TURN_REWARD) / 2


class TMazeBelief(NamedTuple):
    """The state of the maze: the agent's cell, and the action that reaches the goal."""

    cell: Int[Array, ""]
    goal: Int[Array, ""]


class TMazeBayes(struct.PyTreeNode):
    """The Bayes reference of `TMaze`.

    V_t = 4 γ^(distance to the junction) if enough steps remain to turn there, and otherwise 0.

    Attributes:
        cell_values: V in each cell, if enough steps remain.
        gamma: The discount γ.
        maze: The environment.
        horizon: The maximum number of steps in an episode.
        value: The optimal return.
        random: The return of the uniform policy.
        blind: The return of the best open-loop policy, which ignores the cue.
    """

    cell_values: Float[np.ndarray, " cells"]
    gamma: float
    maze: TMaze = struct.field(pytree_node=False)
    horizon: int = struct.field(pytree_node=False)
    value: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)
    blind: float = struct.field(pytree_node=False)

    @classmethod
    def plan(cls, horizon: int, gamma: float, maze: TMaze) -> Self:
        """Compute the values of `maze`, for `horizon` steps at discount `gamma`."""
        cell_values = GOAL_REWARD * gamma ** np.arange(maze.junction_cell, -1, -1.0)
        value = float(cell_values[0]) if maze.junction_cell < horizon else 0.0
        return cls(
            cell_values,
            gamma,
            maze,
            horizon,
            value=value,
            random=_compute_uniform_return(maze, horizon, gamma),
            blind=value * _RANDOM_TURN_REWARD / GOAL_REWARD,
        )

    def initial_state(self, observation: Array) -> TMazeBelief:
        return TMazeBelief(jnp.int32(0), jnp.int32(observation[DOWN] > 0.5))

    def update(self, state: TMazeBelief, experience: Experience) -> TMazeBelief:
        return TMazeBelief(self.maze.get_next_cell(state.cell, experience.action), state.goal)

    def expected_rewards(self, belief: TMazeBelief) -> Array:
        return self.maze.compute_reward(belief.cell, belief.goal, jnp.asarray(_ACTIONS))

    def gaps(self, belief: TMazeBelief, step: StepIndex) -> Array:
        actions = jnp.asarray(_ACTIONS)
        next_values = self._get_cell_value(self.maze.get_next_cell(belief.cell, actions), step + 1)
        is_nonterminal = ~self.maze.is_final_turn(belief.cell, actions)
        action_values = self.expected_rewards(belief) + self.gamma * is_nonterminal * next_values
        return action_values.max() - action_values

    def belief_value(self, belief: TMazeBelief, step: StepIndex) -> Array:
        return self._get_cell_value(belief.cell, step)

    def _get_cell_value(self, cell: Array, step: StepIndex) -> Array:
        is_goal_reachable = step + self.maze.junction_cell - cell < self.horizon
        return is_goal_reachable * jnp.asarray(self.cell_values)[cell]

    def outcomes(self, belief: TMazeBelief, action: Array) -> tuple[Array, Experience]:
        """Return the single outcome of `action` at `belief`: the maze is deterministic."""
        next_cell = self.maze.get_next_cell(belief.cell, action)
        observation = self.maze.make_observation(next_cell, belief.goal)
        reward = self.maze.compute_reward(belief.cell, belief.goal, action)
        experience = Experience(action, reward, observation)
        return jnp.ones(1), jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], experience)

    def ends(self, belief: TMazeBelief, action: Array) -> Array:
        return self.maze.is_final_turn(belief.cell, action)[None]

    def first_observations(self) -> tuple[Array, Array]:
        return jnp.full(2, 0.5), self.maze.make_observation(jnp.int32(0), jnp.arange(2))

    def views(self) -> dict[str, View]:
        labels = ("Share of the way", "Goal is down")
        return {"belief": View(self._encode_belief, self._decode_belief, labels=labels)}

    def _encode_belief(self, belief: TMazeBelief) -> Vector:
        # The position is scaled to [0, 1], so that it has the goal's range in a maze of any length.
        return jnp.stack([belief.cell / self.maze.junction_cell, belief.goal])

    def _decode_belief(self, vector: Vector, step: StepIndex) -> TMazeBelief:
        junction = self.maze.junction_cell
        cell = jnp.clip(jnp.round(vector[0] * junction), 0, jnp.minimum(step, junction))
        return TMazeBelief(jnp.int32(cell), jnp.int32(vector[1] > 0.5))


def _compute_uniform_return(maze: TMaze, horizon: int, gamma: float) -> float:
    """Evaluate the uniform policy, a random walk, by backward induction over the cells."""
    values = np.zeros(maze.junction_cell + 1)
    for _ in range(horizon):
        padded = gamma * np.pad(values, 1, "edge")  # a move into a wall stays in the cell
        left, right = padded[:-2], padded[2:]
        up_or_down = np.append(gamma * values[:-1], _RANDOM_TURN_REWARD)
        values = (left + right + 2 * up_or_down) / 4
    return float(values[0])
