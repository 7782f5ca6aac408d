"""Normalization of the rewards and observations that a learned agent receives."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from pcmeta.protocols import Experience, History, RolloutSegments, TrajectoryBatch

# The largest magnitude that a scale gives to the data it is estimated from. A scale based only on
# the standard deviation would turn rare events into very large inputs.
_MAX_NORMALIZED_VALUE = 3
_CONSTANT_TOLERANCE = 1e-5  # a feature that varies by less, relative to its mean, is constant


class InputScales(NamedTuple):
    """The affine map (x − shift) / scale. Entry 0 is for the reward, the rest for the observation.

    A feature that has always been zero has an infinite scale, so it is normalized to zero until
    `fill_missing_scales` sees another value. As a result, training does not depend on the units of
    the task.

    Attributes:
        shift: The value that is subtracted from each feature.
        scale: The value by which each feature is then divided.
    """

    shift: Float[Array, " 1+features"]
    scale: Float[Array, " 1+features"]

    @classmethod
    def from_history(cls, history: History, binary_rewards: bool) -> Self:
        """Estimate the shift and the scale of each feature.

        Args:
            history: Episodes of a random policy.
            binary_rewards: Whether rewards are 0 or 1. They then stay unchanged, as their Bernoulli
                likelihood requires.
        """
        step_mask = history.mask[..., None] > 0
        observations = jnp.concatenate([history.first_observation[None], history.steps.observation])
        observation_mask = jnp.concatenate([jnp.ones_like(step_mask[:1]), step_mask])
        # If episodes end early, a reward's sign says whether to continue, so it is not centered.
        reward_statistics = _estimate_shift_and_scale(
            history.steps.reward[..., None], step_mask, center=step_mask.all()
        )
        if binary_rewards:
            reward_statistics = jnp.zeros(1), jnp.ones(1)
        observation_statistics = _estimate_shift_and_scale(
            observations, observation_mask, center=True
        )
        return cls(*map(jnp.append, reward_statistics, observation_statistics, strict=True))

    def fill_missing_scales(self, history: TrajectoryBatch) -> InputScales:
        """Give a finite scale to each feature that is nonzero for the first time in `history`."""
        steps = history.steps
        magnitudes = jnp.maximum(jnp.abs(history.observations), jnp.abs(steps.observation))
        observation_maxima = magnitudes.max((0, 1))
        maxima = jnp.append(jnp.abs(steps.reward).max(), observation_maxima)
        is_new = jnp.isinf(self.scale) & (maxima > 0)
        return self._replace(scale=jnp.where(is_new, maxima / _MAX_NORMALIZED_VALUE, self.scale))

    def normalize_observation(self, observation: Array) -> Array:
        """Normalize an `observation` of shape (..., features)."""
        return (observation - self.shift[1:]) / self.scale[1:]

    def normalize_experience(self, experience: Experience) -> Experience:
        """Normalize the reward and the observation of `experience`."""
        reward = (experience.reward - self.shift[0]) / self.scale[0]
        observation = self.normalize_observation(experience.observation)
        return Experience(experience.action, reward, observation)

    def normalize_batch(self, history: TrajectoryBatch) -> TrajectoryBatch:
        """Normalize every reward and observation of `history`."""
        if isinstance(history, RolloutSegments):
            return history._replace(
                last_transition=self.normalize_experience(history.last_transition),
                steps=self.normalize_experience(history.steps),
            )
        return history._replace(
            first_observation=self.normalize_observation(history.first_observation),
            steps=self.normalize_experience(history.steps),
        )


def _estimate_shift_and_scale(
    values: Array, mask: Array, center: Array | bool
) -> tuple[Array, Array]:
    """Return each feature's mean (0 unless `center`) and its scale, where `mask` is true."""
    shift = values.mean((0, 1), where=mask) * center
    deviation = jnp.abs(values - shift) * mask
    max_deviation, shift_magnitude = deviation.max((0, 1)), jnp.abs(shift)
    # Dividing by the maximum first keeps the squares of extreme units within float32's range.
    relative_rms = jnp.sqrt(jnp.mean((deviation / max_deviation) ** 2, (0, 1), where=mask))
    varying_scale = max_deviation * jnp.maximum(relative_rms, 1 / _MAX_NORMALIZED_VALUE)
    # A feature that is constant under a random policy may vary later, so it gets its own magnitude.
    constant_scale = jnp.where(shift_magnitude > 0, shift_magnitude, jnp.inf)
    is_varying = max_deviation > _CONSTANT_TOLERANCE * shift_magnitude
    return shift, jnp.where(is_varying, varying_scale, constant_scale)
