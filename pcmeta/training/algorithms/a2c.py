"""Advantage actor-critic (A2C): one gradient step on each batch."""

from typing import NamedTuple

from jaxtyping import Array

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.states import Hidden
from pcmeta.backend.prng import Stream
from pcmeta.envs.action_masks import mask_batch_policy
from pcmeta.nn.losses import Scalar, policy_gradient_loss
from pcmeta.training.diagnostics import Diagnostics
from pcmeta.training.gradients import PolicyLossFn, compute_gradients
from pcmeta.training.lanes import LaneState
from pcmeta.training.losses import (
    compute_actor_critic_loss,
    compute_policy_and_values,
    compute_targets,
)
from pcmeta.training.microbatching import MicrobatchOutputs, get_microbatch_count, map_microbatches
from pcmeta.training.replay_buffer import swap_time_and_episode_axes
from pcmeta.training.rollouts import Rollout, collect_rollout
from pcmeta.training.schedules import get_entropy_weight
from pcmeta.training.trainer import Trainer, TrainState, UpdateInfo
from pcmeta.training.update_stages import (
    StepKeys,
    apply_gradients,
    finalize_update,
    store_episodes,
)


class MicrobatchInputs(NamedTuple):
    """The PRNG keys and the lanes of one microbatch, or of several along a first axis."""

    rollout_key: Array
    loss_key: Array
    lanes: LaneState | None


class A2C(Trainer):
    """A2C. It is on-policy, so the rollout also serves as the forward pass.

    An update has three stages, which `pcmeta.training.data_parallel` calls separately.
    """

    def update(self, state: TrainState, update_index: Array) -> tuple[TrainState, UpdateInfo]:
        """See `Trainer.update`."""
        inputs = self.get_microbatch_inputs(state, update_index)
        outputs = self.process_microbatches(state, update_index, inputs)
        return self.complete_update(state, update_index, outputs)

    def get_microbatch_inputs(self, state: TrainState, update_index: Array) -> MicrobatchInputs:
        """Return the inputs of every microbatch, for `state` at `update_index`."""
        keys = self._derive_step_keys(state, update_index)
        return MicrobatchInputs(keys.rollout, keys.loss, state.lanes)

    def process_microbatches(
        self, state: TrainState, update_index: Array, inputs: MicrobatchInputs
    ) -> MicrobatchOutputs:
        """Collect a rollout for each microbatch, and differentiate its loss.

        Args:
            state: The training state.
            update_index: The number of earlier updates.
            inputs: Some or all rows of `get_microbatch_inputs`.

        Returns:
            The averaged `LossGradients`, and the concatenated pair of the episodes, with axes
            (episode, time), and the next lanes.
        """
        config, agent = self.config, self.get_agent(state)

        def process_microbatch(microbatch: MicrobatchInputs) -> MicrobatchOutputs:
            rollout = collect_rollout(
                self.task, config.settings, agent, microbatch.rollout_key, microbatch.lanes
            )
            policy_loss_fn = self.make_policy_loss(rollout, self.get_progress(update_index))
            loss_gradients = compute_gradients(
                config, agent, policy_loss_fn, rollout.history, rollout.states, microbatch.loss_key
            )
            episodes = swap_time_and_episode_axes(rollout.history)
            return MicrobatchOutputs(loss_gradients, (episodes, rollout.lanes))

        return map_microbatches(process_microbatch, inputs, self.batched)

    def complete_update(
        self, state: TrainState, update_index: Array, outputs: MicrobatchOutputs
    ) -> tuple[TrainState, UpdateInfo]:
        """Take the gradient step, given the `outputs` of all microbatches. See `update`."""
        episodes, lanes = outputs.concatenated
        history = swap_time_and_episode_axes(episodes)
        keys = self._derive_step_keys(state, update_index)
        state = store_episodes(state, history, update_index)
        state, diagnostics = apply_gradients(
            self, state, outputs.averaged, keys, update_index, step_index=update_index
        )
        return finalize_update(self, state, history, lanes, diagnostics)

    def make_policy_loss(self, rollout: Rollout, progress: Array) -> PolicyLossFn:
        """Return the actor-critic loss on `rollout`, with the schedules at `progress`."""
        task, settings, history = self.task, self.settings, rollout.history

        def compute_loss(agent: LearnedAgent, hidden: Hidden) -> tuple[Scalar, Diagnostics]:
            policy, values = compute_policy_and_values(task, settings, agent, hidden, history.clock)
            policy = mask_batch_policy(task.actions, policy, history)
            targets = compute_targets(task, settings, agent, rollout, values, progress)
            log_probs, entropy = task.actions.compute_log_prob_and_entropy(
                policy, history.steps.action
            )
            policy_loss = policy_gradient_loss(log_probs, targets.advantage)
            mask, entropy_weight = history.mask, get_entropy_weight(settings, progress)
            return compute_actor_critic_loss(
                settings, policy_loss, entropy, values, targets, mask, entropy_weight
            )

        return compute_loss

    def _derive_step_keys(self, state: TrainState, update_index: Array) -> StepKeys:
        key = self.derive_update_key(state, update_index, Stream.TRAINING)
        return StepKeys.from_key(key, get_microbatch_count(self.settings.episodes))
