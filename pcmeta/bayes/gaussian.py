"""The exact belief of the two-armed Gaussian bandit, and its plan on a one-dimensional grid.

Let d be an arm's posterior mean minus the other's, n and n′ their pull counts, and D the sum of the
remaining discounts. The arm's action value is Q = D × (the mean of both posterior means) + A, with

    A(d, n, n′) = d / 2 + γ E W(d + σ_n z, n + 1, n′),
    W(d, n, n′) = max(A(d, n, n′), A(−d, n′, n)).

Here z is standard normal, and σ_n² is the reduction of the arm's posterior variance by the pull.
A is the advantage over the uniform policy.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from flax import struct
from jaxtyping import Array, Float, Int

from pcmeta.envs.gaussian import GaussianBandit
from pcmeta.protocols import Experience, StepIndex, Vector, View

_GRID_SIZE = 2049
_GRID_RADIUS = 5  # in standard deviations of d at the end of the episode


class GaussianBelief(NamedTuple):
    """Each arm's posterior mean, and its number of pulls, which determines the variance."""

    means: Float[Array, " arms"]
    pulls: Int[Array, " arms"]


class GaussianBayes(struct.PyTreeNode):
    """The Bayes reference of `GaussianBandit`.

    Attributes:
        bandit: The environment.
        advantages: A on the grid of d, with one row for each pair (timestep, n).
        remaining_discounts: D at each timestep.
        grid_spacing: The distance between adjacent values of d.
        value: The optimal return.
        random: The return of the uniform policy.
    """

    bandit: GaussianBandit = struct.field(pytree_node=False)
    advantages: Float[np.ndarray, "rows points"]
    remaining_discounts: Float[np.ndarray, " time"]
    grid_spacing: float = struct.field(pytree_node=False)
    value: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)

    @classmethod
    def plan(cls, horizon: int, gamma: float, bandit: GaussianBandit) -> Self:
        """Run backward induction on `bandit`, for `horizon` steps at discount `gamma`."""
        variances = _compute_posterior_variance(bandit, np.arange(horizon + 1))
        update_stds = np.sqrt(-np.diff(variances))  # σ_n
        radius = _GRID_RADIUS * np.sqrt(2 * (variances[0] - variances[-1]))
        differences, spacing = np.linspace(-radius, radius, _GRID_SIZE, retstep=True)

        advantages = np.empty((_get_row_index(horizon, 0), _GRID_SIZE))
        best_advantages = np.zeros((horizon + 1, _GRID_SIZE))  # W at the next timestep, by n
        for step in reversed(range(horizon)):
            expected = _convolve_gaussian(best_advantages[1:], update_stds[: step + 1] / spacing)
            step_advantages = differences / 2 + gamma * expected
            advantages[_get_row_index(step, 0) : _get_row_index(step + 1, 0)] = step_advantages
            best_advantages = np.maximum(step_advantages, step_advantages[::-1, ::-1])
        remaining_discounts = np.cumsum(gamma ** np.arange(horizon, dtype=float))[::-1].copy()
        uniform_return = float(bandit.mean * remaining_discounts[0])
        return cls(
            bandit,
            advantages,
            remaining_discounts,
            grid_spacing=float(spacing),
            value=uniform_return + float(best_advantages[0, _GRID_SIZE // 2]),
            random=uniform_return,
        )

    def initial_state(self, observation: Array) -> GaussianBelief:
        return GaussianBelief(jnp.full(2, self.bandit.mean, float), jnp.zeros(2, jnp.int32))

    def update(self, state: GaussianBelief, experience: Experience) -> GaussianBelief:
        is_pulled = jax.nn.one_hot(experience.action, 2, dtype=jnp.int32)
        pulls = state.pulls + is_pulled
        variances = _compute_posterior_variance(self.bandit, pulls)
        kalman_gain = is_pulled * variances / self.bandit.noise**2
        return GaussianBelief(state.means + kalman_gain * (experience.reward - state.means), pulls)

    def expected_rewards(self, belief: GaussianBelief) -> Array:
        return belief.means

    def gaps(self, belief: GaussianBelief, step: StepIndex) -> Array:
        advantages = self._interpolate_advantages(belief)
        return advantages.max() - advantages

    def belief_value(self, belief: GaussianBelief, step: StepIndex) -> Array:
        discount_sum = jnp.asarray(self.remaining_discounts)[belief.pulls.sum()]
        return discount_sum * belief.means.mean() + self._interpolate_advantages(belief).max()

    def _interpolate_advantages(self, belief: GaussianBelief) -> Array:
        """Return each arm's A, extrapolated linearly off the grid. The pulls imply the timestep."""
        table = jnp.asarray(self.advantages)
        rows = _get_row_index(belief.pulls.sum(), belief.pulls)
        exact_column = (belief.means - belief.means[::-1]) / self.grid_spacing + _GRID_SIZE // 2
        column = jnp.clip(exact_column, 0, _GRID_SIZE - 2).astype(int)
        left, right = table[rows, column], table[rows, column + 1]
        return left + (exact_column - column) * (right - left)

    def views(self) -> dict[str, View]:
        labels = tuple(f"{moment} of arm {arm}" for moment in ("Mean", "Variance") for arm in "01")
        return {"belief": View(self._encode_belief, self._decode_belief, labels=labels)}

    def _encode_belief(self, belief: GaussianBelief) -> Vector:
        variances = _compute_posterior_variance(self.bandit, belief.pulls)
        return jnp.concatenate([belief.means, variances])

    def _decode_belief(self, vector: Vector, step: StepIndex) -> GaussianBelief:
        """Infer pulls that sum to `step` from the larger variance, which is more sensitive."""
        prior_variance, noise_variance = self.bandit.prior**2, self.bandit.noise**2
        variance = jnp.clip(
            vector[2:].max(), _compute_posterior_variance(self.bandit, step // 2), prior_variance
        )
        precision_gain = 1 / variance - 1 / prior_variance
        min_pulls = jnp.round(noise_variance * precision_gain).astype(jnp.int32)
        pulls = jnp.where(jnp.arange(2) == vector[2:].argmax(), min_pulls, step - min_pulls)
        return GaussianBelief(vector[:2], pulls)


def _compute_posterior_variance(bandit: GaussianBandit, pulls: Any) -> Any:
    return 1 / (1 / bandit.prior**2 + pulls / bandit.noise**2)


def _get_row_index(step: Any, pulls: Any) -> Any:
    """Return the row of `GaussianBayes.advantages`, which packs the triangle pulls ≤ step."""
    return step * (step + 1) // 2 + pulls


def _convolve_gaussian(
    values: Float[np.ndarray, "rows points"], stds: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, "rows points"]:
    """Return E values(x + std × z) by row. The FFT also handles stds below one grid point."""
    padding = _GRID_SIZE // 2
    # An odd reflection continues the linear trend at each end.
    padded = np.pad(values, [(0, 0), (padding, padding - 1)], "reflect", reflect_type="odd")
    frequencies = 2 * np.pi * scipy.fft.rfftfreq(padded.shape[1])
    transfer_function = np.exp(-(np.outer(stds, frequencies) ** 2) / 2)
    smoothed = scipy.fft.irfft(scipy.fft.rfft(padded) * transfer_function)
    return smoothed[:, padding : padding + _GRID_SIZE]
