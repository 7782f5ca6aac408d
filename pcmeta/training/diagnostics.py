"""The scalars that each update reports, and their running sums."""

import jax.numpy as jnp

from pcmeta.config.agents import AgentConfig
from pcmeta.nn.losses import Scalar

Diagnostics = dict[str, Scalar]

_UPDATE_COUNT_KEY = "updates"
_ACTOR_CRITIC_NAMES = (
    "policy_loss",
    "value_loss",
    "entropy",
    "residual_variance",
    "target_variance",
)
_MODEL_NAMES = ("model_loss", "kl")


def init_diagnostic_sums(config: AgentConfig) -> Diagnostics:
    """Return a zero for the update count, and for each diagnostic that `config` produces."""
    names = [_UPDATE_COUNT_KEY, *_ACTOR_CRITIC_NAMES, "gradient_norm"]
    if config.has_model:
        names += _MODEL_NAMES
    names += [loss.name for loss in config.losses]
    return dict.fromkeys(names, jnp.float32(0))


def make_sum_increments(diagnostics: Diagnostics) -> Diagnostics:
    """Return what one update adds to the sums: its `diagnostics`, and 1 to the update count."""
    return diagnostics | {_UPDATE_COUNT_KEY: jnp.float32(1)}
