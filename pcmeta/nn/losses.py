"""Advantages, policy losses and the ELBO, as functions of arrays with axes (time, episode).

Throughout, `mask` is 1 for the steps that took place and 0 for those after an episode's end.
"The paper" is the study by Kuo, Hou, Dabney and Walker that the README cites.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcmeta.backend import loops
from pcmeta.backend.ops import softplus

StepArray = Float[Array, "time episodes"]
LatentArray = Float[Array, "time episodes latent"]
Scalar = Float[Array, ""]

DIAGNOSTIC_EPISODE_COUNT = 16
# Beyond this a probability ratio is clipped or has already diverged, but it must not overflow.
_MAX_LOG_RATIO = 20


def masked_mean(values: StepArray, mask: StepArray) -> Scalar:
    """Return the mean of `values` over the steps where `mask` is 1."""
    return jnp.sum(values * mask) / mask.sum()


def masked_rms(values: StepArray, mask: StepArray) -> Scalar:
    """Return the root mean square of `values` over the steps where `mask` is 1."""
    return jnp.sqrt(masked_mean(values**2, mask))


def compute_diagnostic_means(terms: Sequence[StepArray], mask: StepArray) -> Float[Array, " terms"]:
    """Return the mean of each of `terms` under `mask`, over DIAGNOSTIC_EPISODE_COUNT episodes.

    Gradients need few of a loss's values, so means over the whole batch would cost 5% of training.
    """
    subset = np.s_[:, :DIAGNOSTIC_EPISODE_COUNT]
    stacked = jnp.stack([term[subset].ravel() for term in terms])
    return jnp.matmul(stacked, mask[subset].ravel(), precision="highest") / mask[subset].sum()


def compute_discounted_sums(values: StepArray, discount: Array | float) -> StepArray:
    """Compute y_t = x_t + d_t y_{t+1} backwards in time, from y_T = 0.

    Args:
        values: x.
        discount: d, as a scalar or with the shape of `values`.
    """

    def step(next_sum: Array, inputs: tuple) -> tuple[Array, Array]:
        value, step_discount = inputs
        total = value + (discount if step_discount is None else step_discount) * next_sum
        return total, total

    step_discounts = discount if jnp.ndim(discount) else None
    return loops.scan(step, jnp.zeros_like(values[0]), (values, step_discounts), reverse=True)[1]


def compute_discounted_step_counts(horizon: int, gamma: float) -> Float[np.ndarray, " time"]:
    """Compute Σ_{k < horizon − t} gamma^k: the return from step t if every reward is 1."""
    return np.cumsum(gamma ** np.arange(horizon, dtype=np.float32))[::-1]


def compute_gae(
    rewards: StepArray,
    values: StepArray,
    last_value: Array | float,
    mask: StepArray,
    gamma: Array | float,
    lambda_: float,
) -> StepArray:
    """Compute generalized advantage estimates (Schulman et al. 2016).

    A_t = Σ_k (γλ)^k δ_{t+k}, with δ_t = r_t + γ V_{t+1} − V_t.

    Args:
        rewards: r.
        values: V, which counts as 0 after an episode's end.
        last_value: V_T, the bootstrap value of truncated episodes, and otherwise 0.
        mask: The steps that took place.
        gamma: γ, as a scalar or for each step. In a segment it is 0 at each episode's last step.
        lambda_: λ.
    """
    values *= mask
    next_values = jnp.concatenate([values[1:], jnp.broadcast_to(last_value, values[:1].shape)])
    td_errors = mask * (rewards + gamma * next_values - values)
    return compute_discounted_sums(td_errors, gamma * lambda_)


def subtract_leave_one_out_baseline(
    advantage: StepArray, mask: StepArray, block_count: int
) -> StepArray:
    """Subtract from each advantage the mean advantage of the other episodes in its group.

    The other episodes' actions are sampled independently, so this baseline adds no bias.

    Args:
        advantage: The advantages, which must be 0 where `mask` is 0.
        mask: The steps that took place. Only those count in a mean.
        block_count: The number of equal, consecutive blocks into which the episode axis is split.
            A group is the episodes that have the same index within their blocks.
    """
    advantage, mask = (array.reshape(len(array), block_count, -1) for array in (advantage, mask))
    other_count = jnp.maximum(mask.sum(1, keepdims=True) - 1, 1)
    baseline = (advantage.sum(1, keepdims=True) - advantage) / other_count
    return jax.lax.collapse(advantage - baseline, 1)


def policy_gradient_loss(log_probs: StepArray, advantage: StepArray) -> StepArray:
    """Return −`advantage` × `log_probs` for each step: the actor's term of the paper's Eq. 3."""
    return -advantage * log_probs


def clipped_surrogate_loss(
    log_probs: StepArray, old_log_probs: StepArray, advantage: StepArray, epsilon: Array | float
) -> StepArray:
    """Return PPO's loss for each step (Schulman et al. 2017, minus Eq. 7).

    L = −min(ρ A, clip(ρ, 1 − ε, 1 + ε) A), with ρ = π(a) / π_old(a).

    Args:
        log_probs: log π(a).
        old_log_probs: log π_old(a), under the policy that collected the data.
        advantage: A.
        epsilon: ε.
    """
    ratio = jnp.exp(jnp.minimum(log_probs - old_log_probs, _MAX_LOG_RATIO))
    is_clipped = jnp.where(advantage > 0, ratio > 1 + epsilon, ratio < 1 - epsilon)
    return -advantage * jnp.where(is_clipped, jnp.clip(ratio, 1 - epsilon, 1 + epsilon), ratio)


def compute_kl_to_previous(
    mean: LatentArray, log_variance: LatentArray, timestep: Array | None = None
) -> StepArray:
    """Compute KL(q_t ‖ q_{t−1}) between diagonal Gaussians, with q_{−1} = N(0, I).

    Args:
        mean: The mean of q.
        log_variance: The log-variance of q.
        timestep: For segments, each step's index in its episode, of shape (time, episodes). Where a
            segment starts in mid-episode, q_{t−1} is unknown and the KL counts as 0.
    """
    time_padding = [(1, 0), (0, 0), (0, 0)]
    previous = [jnp.pad(parameter[:-1], time_padding) for parameter in (mean, log_variance)]
    if timestep is None:
        return _compute_gaussian_kl(mean, log_variance, *previous)
    previous = [parameter * (timestep[..., None] > 0) for parameter in previous]
    return _compute_gaussian_kl(mean, log_variance, *previous).at[0].multiply(timestep[0] == 0)


def compute_kl_to_standard_normal(mean: LatentArray, log_variance: LatentArray) -> StepArray:
    """Compute KL(q_t ‖ N(0, I)) for the diagonal Gaussians q of `mean` and `log_variance`."""
    return _compute_gaussian_kl(mean, log_variance, 0.0, 0.0)


def _compute_gaussian_kl(
    mean: LatentArray, log_variance: LatentArray, prior_mean: Any, prior_log_variance: Any
) -> StepArray:
    """Compute the KL from log-variances, which avoids the usual form's logarithms and divisions."""
    log_ratio = log_variance - prior_log_variance
    squared_distance = (mean - prior_mean) ** 2 * jnp.exp(-prior_log_variance)
    return jnp.sum(jnp.exp(log_ratio) - 1 - log_ratio + squared_distance, -1) / 2


def compute_log_likelihood(
    prediction: Float[Array, "time episodes n"],
    target: Float[Array, "time episodes n"],
    binary: bool,
) -> StepArray:
    """Compute the log-likelihood of each step's target, summed over the last axis.

    Args:
        prediction: Logits if `binary`, and otherwise the predicted values.
        target: The observed values.
        binary: Whether the likelihood is Bernoulli. If not, the result is minus the squared error.
    """
    if binary:
        return jnp.sum(target * prediction - softplus(prediction), -1)
    return -jnp.sum((prediction - target) ** 2, -1)


def compute_negative_elbo(log_likelihoods: StepArray, kl: StepArray, kl_weight: float) -> StepArray:
    """Compute β KL − log p(r_t, o_{t+1} | m_t, a_t) for each step: minus the paper's Eq. 2.

    Args:
        log_likelihoods: The log p term.
        kl: The KL term.
        kl_weight: β.
    """
    return kl_weight * kl - log_likelihoods
