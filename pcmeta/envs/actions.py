"""The action spaces that policies sample from: all that differs between discrete and continuous.

Actions are computed from noise that was sampled in advance, which is faster on a CPU than sampling
at each step.
"""

import functools
from dataclasses import dataclass
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pcmeta.backend.matmul import fusible_matmul

ACTION_GRID_SIZE = 41
_MIN_RELATIVE_STD = 0.01  # of a Gaussian policy, as a fraction of the box's half-width


def make_uniform_policy(allowed: Bool[Array, " choices"]) -> distrax.Categorical:
    """Return the uniform distribution over the choices for which `allowed` is true."""
    return distrax.Categorical(probs=allowed.astype(float))


@dataclass(frozen=True)
class DiscreteActions:
    """The actions 0 to `count` − 1, with a categorical policy."""

    count: int

    @property
    def head_size(self) -> int:
        """The number of network outputs that define a policy: one logit for each action."""
        return self.count

    @property
    def example_action(self) -> np.ndarray:
        """Action 0, in the narrowest dtype that holds every action."""
        return np.zeros((), np.min_scalar_type(self.count - 1))

    @property
    def zero_action(self) -> np.ndarray:
        """Action 0, in the dtype that `sample_action` returns."""
        return np.zeros((), np.int32)

    def make_distribution(self, head_output: Array) -> distrax.Categorical:
        """Return the policy whose logits are `head_output`, of shape (..., head_size)."""
        return distrax.Categorical(logits=head_output)

    def encode_action(self, action: Array) -> Array:
        """Return `action` as a one-hot network input. All zeros is reserved for "no action yet"."""
        return jax.nn.one_hot(action, self.count, dtype=jnp.float32)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        """Sample from `key` the uniform noise of `sample_action`, for `shape` actions."""
        return jax.random.uniform(key, shape, jnp.float32)

    def sample_action(self, policy: distrax.Categorical, noise: Float[Array, ""]) -> Array:
        """Return the action at quantile `noise` of `policy`, never one of probability zero."""
        # A small matmul is faster than `cumsum`.
        upper_triangle = np.triu(np.ones((self.count, self.count), np.float32))
        cumulative = fusible_matmul(jnp.exp(policy.logits), upper_triangle, precision="highest")
        return jnp.sum(cumulative[:-1] <= noise * cumulative[-1], dtype=jnp.int32)

    def compute_log_prob_and_entropy(
        self, policy: distrax.Categorical, action: Array
    ) -> tuple[Array, Array]:
        """Return the log-probability of `action` and the entropy of `policy`.

        The logits must be finite. Distrax's methods would normalize them again, and guard against
        infinite ones.
        """
        log_probs, ones = policy.logits, np.ones(self.count, np.float32)
        # A small matmul is faster on a CPU than a sum over a short last axis.
        matmul = functools.partial(jnp.matmul, precision="highest")
        action_log_prob = matmul(log_probs * self.encode_action(action), ones)
        return action_log_prob, matmul(jnp.exp(log_probs) * log_probs, -ones)

    def clip_action(self, action: Array) -> Array:
        """Return `action`, which is always in the space."""
        return action

    def compute_probabilities(self, policy: distrax.Categorical) -> Float[Array, " choices"]:
        """Return the probability of each action under `policy`."""
        return policy.probs


@dataclass(frozen=True)
class ContinuousActions:
    """A box of actions, with a Gaussian policy. The environment receives clipped actions.

    A Bayes reference requires a one-dimensional box, and has a categorical policy over `grid`.

    Attributes:
        low: The lower bound of each dimension.
        high: The upper bound of each dimension.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def head_size(self) -> int:
        """The number of network outputs that define a policy: a mean and a scale per dimension."""
        return 2 * len(self.low)

    @property
    def example_action(self) -> np.ndarray:
        """A zero action, in the dtype that `sample_action` returns."""
        return np.zeros(len(self.low), np.float32)

    zero_action = example_action

    @property
    def grid(self) -> Float[np.ndarray, " choices"]:
        """Evenly spaced actions along the first dimension, including both bounds."""
        return np.linspace(self.low[0], self.high[0], ACTION_GRID_SIZE)

    def make_distribution(self, head_output: Array) -> distrax.Independent:
        """Return the diagonal Gaussian that `head_output`, of shape (..., head_size), defines.

        The mean and the standard deviation are bounded. Far outside the box every sample would be
        clipped to the same action, and the policy gradient would vanish.
        """
        center, half_width = self._center_and_half_width
        raw_mean, raw_std = jnp.split(head_output, 2, -1)
        mean = center + 2 * half_width * jnp.tanh(raw_mean / 2)
        std = half_width * (jax.nn.sigmoid(raw_std) + _MIN_RELATIVE_STD)
        return distrax.Independent(distrax.Normal(mean, std), 1)

    def encode_action(self, action: Array) -> Array:
        """Return `action` as a network input: clipped, scaled to [−1, 1], and followed by a 1."""
        center, half_width = self._center_and_half_width
        scaled = (self.clip_action(action) - center) / half_width
        return jnp.concatenate([scaled, jnp.ones_like(scaled[..., :1])], -1)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        """Sample from `key` the standard normal noise of `sample_action`, for `shape` actions."""
        return jax.random.normal(key, (*shape, len(self.low)), jnp.float32)

    def sample_action(self, policy: Any, noise: Array) -> Array:
        """Return the unclipped action for `noise`. `policy` is Gaussian, or is over `grid`."""
        if isinstance(policy, distrax.Categorical):
            quantile = jnp.minimum(jax.scipy.special.ndtr(noise[0]), 1 - 2**-24)
            index = DiscreteActions(ACTION_GRID_SIZE).sample_action(policy, quantile)
            return jnp.float32(self.grid)[index, None]
        return policy.mean() + policy.stddev() * noise

    def compute_log_prob_and_entropy(
        self, policy: distrax.Independent, action: Array
    ) -> tuple[Array, Array]:
        """Return the log-density of the unclipped `action`, and the entropy of `policy`."""
        return policy.log_prob(action), policy.entropy()

    def clip_action(self, action: Array) -> Array:
        """Clip `action` to the box."""
        return jnp.clip(action, *np.array([self.low, self.high], np.float32))

    def compute_probabilities(self, policy: Any) -> Float[Array, " choices"]:
        """Return the probability that each point of `grid` is the nearest to `policy`'s action."""
        if isinstance(policy, distrax.Categorical):
            return policy.probs
        midpoints = np.float32(self.grid[1:] + self.grid[:-1]) / 2
        cumulative = jax.scipy.special.ndtr((midpoints - policy.mean()[0]) / policy.stddev()[0])
        return jnp.diff(cumulative, prepend=0.0, append=1.0)

    @property
    def _center_and_half_width(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.array([self.low, self.high], np.float32)
        return (low + high) / 2, (high - low) / 2


ActionSpace = DiscreteActions | ContinuousActions
