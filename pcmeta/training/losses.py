"""The parts that actor-critic algorithms share: values, advantages and the combined loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import distrax
import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.network import AgentNetwork
from pcmeta.agents.states import Hidden, RecurrentState
from pcmeta.config.settings import ActorCriticSettings, Settings
from pcmeta.envs.rollout import vmap_over_steps
from pcmeta.nn import losses
from pcmeta.nn.losses import Scalar, StepArray
from pcmeta.tasks import Task
from pcmeta.training.diagnostics import Diagnostics
from pcmeta.training.rollouts import Rollout, get_sibling_count
from pcmeta.training.schedules import get_penalty_weight
from pcmeta.utils.pytrees import index_tree

ValueFn = Callable[[RecurrentState, Any], Array]  # of an agent state and its timestep

# In units of the normalized reward. Smaller advantages are rounding errors, and are not amplified.
_NORMALIZATION_EPSILON = 1e-3


class GaeTargets(NamedTuple):
    """The targets of the actor and the critic, each of shape (time, episode).

    Attributes:
        advantage: The advantage estimate, after any centering and normalization.
        value: The λ-return.
    """

    advantage: StepArray
    value: StepArray


def compute_policy_and_values(
    task: Task, settings: ActorCriticSettings, agent: LearnedAgent, hidden: Hidden, timestep: Any
) -> tuple[distrax.Distribution, Array]:
    """Apply the agent's head to hidden states.

    Args:
        task: It gives the horizon and the discount.
        settings: With `scale_critic`, the critic's output is a mean reward per remaining step.
        agent: The agent.
        hidden: The cell's outputs, of shape (..., features).
        timestep: Each state's step in its episode, broadcastable to the leading axes of `hidden`.

    Returns:
        The policy, and the values in units of the normalized reward.
    """
    reward_offset: Any = 0.0
    if agent.scales:
        # Shifting rewards would change the optimal policy where episodes can end early, so the
        # shift is added to the critic's output instead.
        shift, scale = index_tree(agent.scales, 0)
        reward_offset = shift / scale
    step_counts = losses.compute_discounted_step_counts(task.horizon, task.gamma)
    steps_to_go = step_counts[0] if task.bootstrap else jnp.asarray(step_counts)[timestep]
    policy, critic_outputs = agent.apply(AgentNetwork.compute_policy_and_critic, hidden)
    if settings.scale_critic:
        return policy, steps_to_go * (critic_outputs + reward_offset)
    return policy, critic_outputs + steps_to_go * reward_offset


def compute_targets(
    task: Task,
    settings: Settings,
    agent: LearnedAgent,
    rollout: Rollout,
    values: StepArray,
    progress: Any,
) -> GaeTargets:
    """Compute targets by generalized advantage estimation. No gradient flows through them.

    Args:
        task: It gives the discount, and whether returns bootstrap at the horizon.
        settings: They give λ, and whether advantages are centered and normalized.
        agent: The agent that collected `rollout`.
        rollout: One microbatch of experience.
        values: The value of each state of `rollout`, of shape (time, episode).
        progress: The completed fraction of training.
    """
    mask, rewards = rollout.history.mask, rollout.history.steps.reward
    if agent.scales:
        rewards /= agent.scales.scale[0]
    rewards *= jnp.where(rewards < 0, get_penalty_weight(settings, progress), 1)

    def compute_value(state: RecurrentState, timestep: Any) -> Array:
        _, value = compute_policy_and_values(task, settings, agent, state.hidden, timestep)
        return jax.lax.stop_gradient(value)

    values, discount, lanes = jax.lax.stop_gradient(values), task.gamma, rollout.lanes
    if lanes is None:
        last_value = _bootstrap_episodes(task, agent, rollout, compute_value)
    else:
        next_states = jax.vmap(agent.step_lane)(lanes.carry, lanes.last_transition, lanes.timestep)
        last_value = compute_value(next_states, lanes.timestep)
        rewards += discount * _bootstrap_segments(task, agent, rollout, compute_value)
        discount *= ~rollout.history.is_last
    advantage = losses.compute_gae(rewards, values, last_value, mask, discount, settings.gae_lambda)
    value_target = values + advantage
    return GaeTargets(_standardize_advantages(settings, advantage, mask), value_target)


def compute_actor_critic_loss(
    settings: ActorCriticSettings,
    policy_loss: StepArray,
    entropy: StepArray,
    values: StepArray,
    targets: GaeTargets,
    mask: StepArray,
    entropy_weight: Array,
) -> tuple[Scalar, Diagnostics]:
    """Compute the paper's Eq. 3 as a mean over steps: policy_loss + β_V ½ (V − R)² − β_e H(π).

    Args:
        settings: They give β_V, whether the ½ applies, and whether the value error is normalized.
        policy_loss: The algorithm's actor term, of shape (time, episode) like the other arrays.
        entropy: H(π).
        values: V.
        targets: Their `value` is R.
        mask: 1 for the steps of an episode, and 0 for padding.
        entropy_weight: β_e, a scalar.

    Returns:
        The loss and its diagnostics.
    """
    error = values - targets.value
    value_weight: Any = settings.value_weight * (0.5 if settings.halve_value_error else 1)
    if settings.normalize_advantages:
        error_rms = jax.lax.stop_gradient(losses.masked_rms(error, mask))
        value_weight /= error_rms + _NORMALIZATION_EPSILON
    step_losses = policy_loss - entropy_weight * entropy + value_weight * error**2
    diagnostics = _compute_diagnostics(policy_loss, entropy, error, targets.value, mask)
    return losses.masked_mean(step_losses, mask), diagnostics


def _compute_diagnostics(
    policy_loss: StepArray, entropy: StepArray, error: StepArray, target: StepArray, mask: StepArray
) -> Diagnostics:
    target = target - target[0, 0]  # a large offset would cancel the variance's digits in float32
    terms = policy_loss, entropy, error, error**2, target, target**2
    means = losses.compute_diagnostic_means(terms, mask)
    mean_policy_loss, mean_entropy, mean_error, mean_squared_error, *target_moments = means
    mean_target, mean_squared_target = target_moments
    return {
        "policy_loss": mean_policy_loss,
        "value_loss": mean_squared_error,
        "entropy": mean_entropy,
        "residual_variance": mean_squared_error - mean_error**2,
        "target_variance": mean_squared_target - mean_target**2,
    }


def _standardize_advantages(settings: Settings, advantage: StepArray, mask: StepArray) -> StepArray:
    """Subtract the siblings' or the batch's baseline and divide by the RMS, as `settings` ask."""
    episode_count = mask.shape[1]
    sibling_count = get_sibling_count(episode_count, settings)
    if sibling_count > 1:
        advantage = losses.subtract_leave_one_out_baseline(advantage, mask, sibling_count)
    elif settings.center_advantages:
        advantage = losses.subtract_leave_one_out_baseline(advantage, mask, episode_count)
    if settings.normalize_advantages:
        advantage /= losses.masked_rms(advantage, mask) + _NORMALIZATION_EPSILON
    return advantage


def _bootstrap_episodes(
    task: Task, agent: LearnedAgent, rollout: Rollout, value_fn: ValueFn
) -> Any:
    """Return the value after each episode's last step: 0 unless the horizon truncated it."""
    if not task.bootstrap:
        return 0.0
    history = rollout.history
    last_states, last_steps = index_tree((rollout.states, history.steps), -1)
    value = value_fn(jax.vmap(agent.update)(last_states, last_steps), 0)
    return value if history.ended is None else value * ~history.ended[-1]


def _bootstrap_segments(
    task: Task, agent: LearnedAgent, rollout: Rollout, value_fn: ValueFn
) -> Any:
    """Return the value after each step at which the horizon truncates an episode, and else 0."""
    if not task.bootstrap:
        return 0.0
    segments = rollout.history
    values = value_fn(vmap_over_steps(agent.update)(rollout.states, segments.steps), 0)
    return jnp.where(segments.is_last & ~segments.ended, values, 0)
