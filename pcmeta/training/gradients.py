"""Gradients of an agent's losses, on a fresh rollout and on replayed episodes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import PRNGKeyArray, PyTree

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.network import AgentNetwork
from pcmeta.agents.states import Hidden, RecurrentState
from pcmeta.config.agents import AgentConfig
from pcmeta.config.settings import ModelSettings
from pcmeta.nn.losses import Scalar, compute_diagnostic_means, masked_mean
from pcmeta.protocols import TrajectoryBatch
from pcmeta.training.diagnostics import Diagnostics
from pcmeta.training.user_losses import compute_user_losses

# An algorithm's actor-critic loss, as a function of the agent and its hidden states.
PolicyLossFn = Callable[[LearnedAgent, Hidden], tuple[Scalar, Diagnostics]]


class LossGradients(NamedTuple):
    """The gradients of a loss with respect to an agent's params, and the loss's diagnostics."""

    gradients: PyTree
    diagnostics: Diagnostics


def compute_gradients(
    config: AgentConfig,
    agent: LearnedAgent,
    policy_loss_fn: PolicyLossFn,
    history: TrajectoryBatch,
    rollout_states: RecurrentState | None,
    key: PRNGKeyArray,
) -> LossGradients:
    """Differentiate the sum of the policy loss, the model loss and the user losses.

    The model loss is omitted if the agent has a replay buffer. See `compute_replay_gradients`.

    Args:
        config: The agent's configuration, with its coefficients.
        agent: The agent to differentiate.
        policy_loss_fn: The algorithm's loss on `history`.
        history: One microbatch of experience.
        rollout_states: The states that collected `history`, to reuse as the forward pass. None if
            the params have changed since.
        key: The PRNG key of the model loss and the user losses.
    """

    def compute_loss(params: PyTree) -> tuple[Scalar, Diagnostics]:
        learner = agent.replace(params=params)
        hidden = learner.unroll(history, rollout_states)
        loss, diagnostics = policy_loss_fn(learner, hidden)
        if config.has_model and not config.has_buffer:
            model_loss, model_diagnostics = _compute_model_loss(
                config.settings, learner, hidden, history, key
            )
            loss, diagnostics = loss + model_loss, diagnostics | model_diagnostics
        user_losses = compute_user_losses(config.losses, learner, key, hidden, history)
        return loss + sum(user_losses.values()), diagnostics | user_losses

    return LossGradients(*jax.grad(compute_loss, has_aux=True)(agent.params))


def compute_replay_gradients(
    settings: ModelSettings, agent: LearnedAgent, history: TrajectoryBatch, key: PRNGKeyArray
) -> LossGradients:
    """Differentiate the model loss on replayed episodes, which need their own forward pass.

    Args:
        settings: The model loss's settings.
        agent: The agent to differentiate.
        history: Episodes from the replay buffer.
        key: The PRNG key of the latent samples.
    """

    def compute_loss(params: PyTree) -> tuple[Scalar, Diagnostics]:
        learner = agent.replace(params=params)
        return _compute_model_loss(settings, learner, learner.unroll(history), history, key)

    return LossGradients(*jax.grad(compute_loss, has_aux=True)(agent.params))


def _compute_model_loss(
    settings: ModelSettings,
    agent: LearnedAgent,
    hidden: Hidden,
    history: TrajectoryBatch,
    key: PRNGKeyArray,
) -> tuple[Scalar, Diagnostics]:
    """Return the mean over steps of the predictive model's loss, and its diagnostics."""
    normalized = agent.normalize_batch(history)
    step_losses = agent.apply(AgentNetwork.compute_model_loss, hidden, normalized, key, settings)
    mean_total, mean_kl = compute_diagnostic_means(step_losses, history.mask)
    return masked_mean(step_losses.total, history.mask), {"model_loss": mean_total, "kl": mean_kl}
