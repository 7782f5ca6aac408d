"""Schedules. Each is a function of `progress`, which runs from 0 to 1 over training."""

import jax.numpy as jnp
from jaxtyping import Array

from pcmeta.config.settings import ActorCriticSettings, OptimizerSettings


def get_learning_rate_factor(settings: OptimizerSettings, progress: Array) -> Array:
    """Return a cosine decay from 1 to `settings.final_rate`, times a linear warm-up from 0."""
    warm_up = jnp.where(progress < settings.warm_up, progress / settings.warm_up, 1)
    return warm_up * (1 + (settings.final_rate - 1) * jnp.sin(jnp.pi / 2 * progress) ** 2)


def get_entropy_weight(settings: ActorCriticSettings, progress: Array | float) -> Array:
    """Return an exponential decay from `settings.entropy_weight` to `final_entropy` times that."""
    return settings.entropy_weight * settings.final_entropy**progress


def get_penalty_weight(settings: ActorCriticSettings, progress: Array) -> Array:
    """Return the factor on negative rewards: `settings.first_penalty`, rising linearly to 1.

    It reaches 1 at a `progress` of `settings.penalty_ramp`. Negative rewards are scaled down early
    in training, so that the policy explores past them.
    """
    remaining_fraction = jnp.maximum(1 - progress / settings.penalty_ramp, 0)
    return 1 - (1 - settings.first_penalty) * remaining_fraction
