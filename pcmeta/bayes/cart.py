"""The exact belief of the cart task, and its plan by value iteration on a grid.

The information in a reward depends only on the position that the cart arrives at. So the plan is
one table W_t(x′, p), the value of arriving at x′ with the belief p = P(goal at +1), and
Q_t(x, p, a) = W_t(x + 0.1 a, p) − 0.01 a².
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.special
from flax import struct
from jaxtyping import Array, Float

from pcmeta.bayes import make_trapezoid_weights
from pcmeta.envs.cart import (
    ACTION_COST,
    MAX_POSITION,
    MAX_START_POSITION,
    REWARD_NOISE_STD,
    SPEED,
    Cart,
)
from pcmeta.protocols import Experience, StepIndex, Vector, View

_ACTION_GRID = Cart.actions.grid
# With this spacing, every action of the grid moves the cart from one grid position to another.
_POSITION_SPACING = SPEED * (_ACTION_GRID[1] - _ACTION_GRID[0])
_POSITION_GRID = np.linspace(
    -MAX_POSITION, MAX_POSITION, round(2 * MAX_POSITION / _POSITION_SPACING) + 1
)
_BELIEF_GRID = np.linspace(0, 1, 101)
# The quadrature nodes of the reward noise, in standard deviations.
_NOISE_NODES = np.linspace(-4.5, 4.5, 55)
_MIN_DECODED_PROBABILITY = 1e-6  # keeps the log-odds finite


class CartBelief(NamedTuple):
    """The cart's position, and the posterior log-odds that the goal is at +1."""

    position: Float[Array, ""]
    log_odds: Float[Array, ""]


class CartBayes(struct.PyTreeNode):
    """The Bayes reference of `Cart`. Its values are accurate to about 0.001.

    Attributes:
        arrival_values: W_t(x′, p) on the grid.
        value: The optimal return.
        random: The return of the uniform policy.
    """

    arrival_values: Float[np.ndarray, "time positions beliefs"]
    value: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)

    is_time_invariant = True  # see `ReferenceInfo`

    @classmethod
    def plan(cls, horizon: int, gamma: float) -> Self:
        """Run value iteration for `horizon` steps at discount `gamma`."""
        position_count, belief_transitions = len(_POSITION_GRID), _get_belief_transitions()
        rewards = _compute_position_reward(_POSITION_GRID[:, None], _BELIEF_GRID)
        prior_rewards = _compute_position_reward(_POSITION_GRID, 0.5)
        shifts = np.rint(SPEED * _ACTION_GRID / _POSITION_SPACING).astype(int)
        next_indices = np.clip(np.arange(position_count)[:, None] + shifts, 0, position_count - 1)
        action_costs = ACTION_COST * _ACTION_GRID**2
        action_weights = make_trapezoid_weights(len(action_costs))

        arrival_values = np.empty((horizon, *rewards.shape))
        values, uniform_values = np.zeros_like(rewards), np.zeros(position_count)
        for step in reversed(range(horizon)):
            next_values = (belief_transitions @ values.ravel()).reshape(rewards.shape)
            arrival_values[step] = rewards + gamma * next_values
            values = (arrival_values[step][next_indices] - action_costs[:, None]).max(1)
            uniform_arrival_values = prior_rewards + gamma * uniform_values
            uniform_values = (uniform_arrival_values[next_indices] - action_costs) @ action_weights

        is_start = np.abs(_POSITION_GRID) < MAX_START_POSITION + _POSITION_SPACING / 2
        start_weights = make_trapezoid_weights(is_start.sum())
        return cls(
            arrival_values,
            value=float(start_weights @ values[is_start, len(_BELIEF_GRID) // 2]),
            random=float(start_weights @ uniform_values[is_start]),
        )

    def initial_state(self, observation: Array) -> CartBelief:
        return CartBelief(observation[0].astype(float), jnp.zeros(()))

    def update(self, state: CartBelief, experience: Experience) -> CartBelief:
        position = experience.observation[0].astype(float)
        action = jnp.clip(experience.action[0], -1, 1)
        # Without its known terms, the reward is 2 × position × goal + noise.
        residual = experience.reward + position**2 + 1 + ACTION_COST * action**2
        log_likelihood_ratio = 4 * position * residual / REWARD_NOISE_STD**2
        return CartBelief(position, state.log_odds + log_likelihood_ratio)

    def expected_rewards(self, belief: CartBelief) -> Array:
        positions = _compute_next_positions(belief)
        rewards = _compute_position_reward(positions, jax.nn.sigmoid(belief.log_odds))
        return rewards - ACTION_COST * _ACTION_GRID**2

    def gaps(self, belief: CartBelief, step: StepIndex) -> Array:
        action_values = self._interpolate_action_values(belief, step)
        return action_values.max() - action_values

    def belief_value(self, belief: CartBelief, step: StepIndex) -> Array:
        return self._interpolate_action_values(belief, step).max()

    def _interpolate_action_values(self, belief: CartBelief, step: StepIndex) -> Array:
        """Return Q for each action of the grid, by bilinear interpolation of W."""
        exact_row = (_compute_next_positions(belief) + MAX_POSITION) / _POSITION_SPACING
        exact_column = jax.nn.sigmoid(belief.log_odds) * (len(_BELIEF_GRID) - 1)
        row = jnp.minimum(exact_row.astype(int), len(_POSITION_GRID) - 2)
        column = jnp.minimum(exact_column.astype(int), len(_BELIEF_GRID) - 2)
        action_values = -ACTION_COST * _ACTION_GRID**2
        for i, j in np.ndindex(2, 2):
            weight = (1 - jnp.abs(row + i - exact_row)) * (1 - jnp.abs(column + j - exact_column))
            action_values += weight * jnp.asarray(self.arrival_values)[step, row + i, column + j]
        return jnp.asarray(action_values)

    def views(self) -> dict[str, View]:
        labels = ("Position", "P(goal at +1)")
        return {"belief": View(_encode_belief, _decode_belief, labels=labels)}


def _encode_belief(belief: CartBelief) -> Vector:
    return jnp.stack([belief.position, jax.nn.sigmoid(belief.log_odds)])


def _decode_belief(vector: Vector, step: StepIndex) -> CartBelief:
    probability = jnp.clip(vector[1], _MIN_DECODED_PROBABILITY, 1 - _MIN_DECODED_PROBABILITY)
    position = jnp.clip(vector[0], -MAX_POSITION, MAX_POSITION)
    return CartBelief(position, jax.scipy.special.logit(probability))


def _compute_position_reward(position: Any, goal_probability: Any) -> Any:
    """Return E −(position − goal)², where the goal is +1 with `goal_probability`, or else −1."""
    return 2 * position * (2 * goal_probability - 1) - position**2 - 1


def _compute_next_positions(belief: CartBelief) -> Array:
    return jnp.clip(belief.position + SPEED * _ACTION_GRID, -MAX_POSITION, MAX_POSITION)


@functools.cache
def _get_belief_transitions() -> scipy.sparse.csr_array:
    """Return P(p′ | x′, p), with one diagonal block per position so that it needs little memory."""
    blocks = [_compute_belief_transitions(position) for position in _POSITION_GRID]
    return scipy.sparse.block_diag(blocks, "csr")


def _compute_belief_transitions(position: float) -> scipy.sparse.csr_array:
    """Return P(p′ | p) at `position`. Each posterior is split between two adjacent grid points."""
    size = len(_BELIEF_GRID)
    noise_weights = np.exp(-(_NOISE_NODES**2) / 2)
    row, goal, noise = np.ix_(np.arange(size), np.array([-1.0, 1.0]), _NOISE_NODES)
    prior = _BELIEF_GRID[:, None, None]
    probability = np.where(goal > 0, prior, 1 - prior) * noise_weights / noise_weights.sum()
    residual = 2 * position * goal + REWARD_NOISE_STD * noise
    log_likelihood_ratio = 4 * position * residual / REWARD_NOISE_STD**2
    posterior = scipy.special.expit(scipy.special.logit(prior) + log_likelihood_ratio)
    exact_column = posterior * (size - 1)
    column = np.minimum(exact_column.astype(int), size - 2)
    flat_indices = row * size + np.stack([column, column + 1])
    weights = np.stack([1 + column - exact_column, exact_column - column])
    transitions = np.bincount(flat_indices.ravel(), (probability * weights).ravel(), size**2)
    return scipy.sparse.csr_array(transitions.reshape(size, size))
