"""Proximal policy optimization (Schulman et al. 2017), on minibatches of episodes or lanes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.states import Hidden
from pcmeta.backend.prng import Stream
from pcmeta.envs.action_masks import mask_batch_policy
from pcmeta.nn.losses import Scalar, StepArray, clipped_surrogate_loss
from pcmeta.protocols import TrajectoryBatch
from pcmeta.training.diagnostics import Diagnostics
from pcmeta.training.gradients import PolicyLossFn, compute_gradients
from pcmeta.training.lanes import LaneState
from pcmeta.training.losses import (
    GaeTargets,
    compute_actor_critic_loss,
    compute_policy_and_values,
    compute_targets,
)
from pcmeta.training.microbatching import (
    MicrobatchOutputs,
    get_microbatch_count,
    map_microbatches,
    split_first_axis,
)
from pcmeta.training.replay_buffer import swap_time_and_episode_axes
from pcmeta.training.rollouts import collect_rollout
from pcmeta.training.schedules import get_entropy_weight
from pcmeta.training.trainer import Trainer, TrainState, UpdateInfo
from pcmeta.training.update_stages import (
    StepKeys,
    apply_gradients,
    finalize_update,
    store_episodes,
)
from pcmeta.utils.pytrees import index_tree


class PPOBatch(NamedTuple):
    """Experience, with the quantities that stay fixed during an update's epochs.

    Attributes:
        history: The episodes or segments.
        log_probs: Each action's log-probability under the policy that sampled it.
        targets: The advantages and value targets under that policy's critic.
    """

    history: TrajectoryBatch
    log_probs: StepArray
    targets: GaeTargets

    def swap_axes(self) -> PPOBatch:
        """Convert every array from the axes (time, episode) to (episode, time), or back."""
        history = swap_time_and_episode_axes(self.history)
        return PPOBatch(history, *jax.tree.map(jnp.transpose, (self.log_probs, self.targets)))


class _StepInputs(NamedTuple):
    """The inputs of one gradient step."""

    episode_indices: Array
    key: Array
    step_index: Array


class PPO(Trainer):
    """PPO. The params change between its gradient steps, so each step has its own forward pass."""

    def update(self, state: TrainState, update_index: Array) -> tuple[TrainState, UpdateInfo]:
        """See `Trainer.update`."""
        key = self.derive_update_key(state, update_index, Stream.TRAINING)
        batch, lanes = self.collect_batch(state, key, self.get_progress(update_index))
        history = batch.swap_axes().history
        state = store_episodes(state, history, update_index)

        def take_step(
            carry: tuple[PyTree, PyTree], inputs: _StepInputs
        ) -> tuple[tuple[PyTree, PyTree], Diagnostics]:
            params, opt_state = carry
            current = state._replace(params=params, opt_state=opt_state)
            current, diagnostics = self._learn_from_minibatch(current, batch, update_index, inputs)
            return (current.params, current.opt_state), diagnostics

        step_inputs = self._make_step_inputs(state, update_index, key)
        (params, opt_state), step_diagnostics = jax.lax.scan(
            take_step, (state.params, state.opt_state), step_inputs
        )
        state = state._replace(params=params, opt_state=opt_state)
        diagnostics = jax.tree.map(jnp.mean, step_diagnostics)
        return finalize_update(self, state, history, lanes, diagnostics)

    def collect_batch(
        self, state: TrainState, key: PRNGKeyArray, progress: Array
    ) -> tuple[PPOBatch, LaneState | None]:
        """Collect an update's experience, and compute its targets.

        Args:
            state: The training state.
            key: The update's PRNG key.
            progress: The completed fraction of training.

        Returns:
            The batch, with axes (episode, time), and the lanes after it.
        """
        task, settings, agent = self.task, self.settings, self.get_agent(state)

        def collect_microbatch(inputs: tuple[PRNGKeyArray, LaneState | None]) -> MicrobatchOutputs:
            rollout_key, lanes = inputs
            rollout = collect_rollout(task, settings, agent, rollout_key, lanes)
            history, hidden = rollout.history, rollout.states.hidden
            policy, values = compute_policy_and_values(task, settings, agent, hidden, history.clock)
            policy = mask_batch_policy(task.actions, policy, history)
            targets = compute_targets(task, settings, agent, rollout, values, progress)
            microbatch = PPOBatch(history, policy.log_prob(history.steps.action), targets)
            return MicrobatchOutputs(concatenated=(microbatch.swap_axes(), rollout.lanes))

        keys = StepKeys.from_key(key, get_microbatch_count(settings.episodes)).rollout
        return map_microbatches(collect_microbatch, (keys, state.lanes), self.batched).concatenated

    def sample_minibatch_indices(self, key: PRNGKeyArray) -> Int[Array, "steps episodes"]:
        """Sample each gradient step's episode indices from `key`. An epoch uses each index once."""
        settings = self.settings
        indices = jnp.tile(jnp.arange(settings.episodes), (settings.epochs, 1))
        if settings.minibatches > 1:
            indices = jax.random.permutation(key, indices, axis=1, independent=True)
        return indices.reshape(settings.gradient_steps_per_update, -1)

    def make_policy_loss(self, batch: PPOBatch, progress: Array) -> PolicyLossFn:
        """Return the clipped loss on the time-major `batch`, with the schedules at `progress`."""
        task, settings, history = self.task, self.settings, batch.history

        def compute_loss(agent: LearnedAgent, hidden: Hidden) -> tuple[Scalar, Diagnostics]:
            policy, values = compute_policy_and_values(task, settings, agent, hidden, history.clock)
            policy = mask_batch_policy(task.actions, policy, history)
            log_probs, entropy = task.actions.compute_log_prob_and_entropy(
                policy, history.steps.action
            )
            policy_loss = clipped_surrogate_loss(
                log_probs, batch.log_probs, batch.targets.advantage, settings.clip_ratio
            )
            mask, entropy_weight = history.mask, get_entropy_weight(settings, progress)
            return compute_actor_critic_loss(
                settings, policy_loss, entropy, values, batch.targets, mask, entropy_weight
            )

        return compute_loss

    def _make_step_inputs(
        self, state: TrainState, update_index: Array, update_key: PRNGKeyArray
    ) -> _StepInputs:
        """Return the inputs of all of an update's gradient steps, stacked."""
        step_count = self.settings.gradient_steps_per_update
        minibatch_key = self.derive_update_key(state, update_index, Stream.MINIBATCHES)
        permutation_key, steps_key = jax.random.split(minibatch_key)
        # The first step has A2C's key, so one epoch of one minibatch has A2C's gradient.
        keys = jnp.concatenate([update_key[None], jax.random.split(steps_key, step_count)[1:]])
        step_indices = update_index * step_count + jnp.arange(step_count)
        return _StepInputs(self.sample_minibatch_indices(permutation_key), keys, step_indices)

    def _learn_from_minibatch(
        self, state: TrainState, batch: PPOBatch, update_index: Array, inputs: _StepInputs
    ) -> tuple[TrainState, Diagnostics]:
        """Take one gradient step on the episodes of `batch` that `inputs` selects."""
        config, agent = self.config, self.get_agent(state)
        microbatch_count = get_microbatch_count(len(inputs.episode_indices))
        microbatches = split_first_axis(index_tree(batch, inputs.episode_indices), microbatch_count)
        keys = StepKeys.from_key(inputs.key, microbatch_count)

        def differentiate_microbatch(pair: tuple[PPOBatch, PRNGKeyArray]) -> MicrobatchOutputs:
            episode_major, loss_key = pair
            microbatch = episode_major.swap_axes()
            policy_loss_fn = self.make_policy_loss(microbatch, self.get_progress(update_index))
            loss_gradients = compute_gradients(
                config, agent, policy_loss_fn, microbatch.history, None, loss_key
            )
            return MicrobatchOutputs(averaged=loss_gradients)

        outputs = map_microbatches(
            differentiate_microbatch, (microbatches, keys.loss), self.batched
        )
        return apply_gradients(self, state, outputs.averaged, keys, update_index, inputs.step_index)
