"""The stages that algorithms share in `Trainer.update`, in the order in which they run."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray

from pcmeta.backend.prng import split_key
from pcmeta.envs.nonfinite import detect_nonfinite
from pcmeta.protocols import TrajectoryBatch
from pcmeta.training.diagnostics import Diagnostics
from pcmeta.training.gradients import LossGradients, compute_replay_gradients
from pcmeta.training.lanes import LaneState
from pcmeta.training.replay_buffer import add_to_buffer, sample_episodes
from pcmeta.training.trainer import Trainer, TrainState, UpdateInfo


class StepKeys(NamedTuple):
    """The PRNG keys of one gradient step.

    Attributes:
        rollout: A key for each microbatch's rollout.
        loss: A key for each microbatch's model loss and user losses.
        replay_sampling: The key that selects episodes from the replay buffer.
        replay_loss: The key of the model loss on those episodes.
    """

    rollout: Array
    loss: Array
    replay_sampling: PRNGKeyArray
    replay_loss: PRNGKeyArray

    @classmethod
    def from_key(cls, key: PRNGKeyArray, microbatch_count: int) -> Self:
        """Split `key` into the keys of a step with `microbatch_count` microbatches."""
        batch_key, replay_sampling, replay_loss = split_key(key, 3)
        if microbatch_count > 1:
            microbatch_keys = jax.random.split(batch_key, microbatch_count)
        else:
            microbatch_keys = batch_key[None]
        rollout, loss = jax.vmap(split_key)(microbatch_keys)
        return cls(rollout, loss, replay_sampling, replay_loss)


def store_episodes(state: TrainState, history: TrajectoryBatch, update_index: Array) -> TrainState:
    """Add `history`, the batch of that update, to the replay buffer of `state`, if it has one."""
    if state.replay_buffer is None:
        return state
    return state._replace(replay_buffer=add_to_buffer(state.replay_buffer, history, update_index))


def apply_gradients(
    trainer: Trainer,
    state: TrainState,
    loss_gradients: LossGradients,
    keys: StepKeys,
    update_index: Array,
    step_index: Array,
) -> tuple[TrainState, Diagnostics]:
    """Take one gradient step, after adding the gradients of any replayed episodes.

    Args:
        trainer: The trainer.
        state: The training state, whose replay buffer already holds this update's batch.
        loss_gradients: The gradients and diagnostics on the fresh batch.
        keys: The step's PRNG keys.
        update_index: The number of earlier updates.
        step_index: The number of earlier gradient steps. An update may take several.

    Returns:
        The state with new `params` and `opt_state`, and all of the step's diagnostics.
    """
    settings, (gradients, diagnostics) = trainer.settings, loss_gradients
    if state.replay_buffer is not None:
        added_count = (update_index + 1.0) * settings.episodes
        replayed = sample_episodes(
            state.replay_buffer, keys.replay_sampling, settings.replay_batch, added_count
        )
        agent = trainer.get_agent(state)
        replay = compute_replay_gradients(settings, agent, replayed, keys.replay_loss)
        gradients = optax.tree.add(gradients, replay.gradients)
        diagnostics = diagnostics | replay.diagnostics
    progress = trainer.get_progress(update_index)
    updates, opt_state = trainer.optimizer.update(
        gradients, state.opt_state, state.params, step=step_index, progress=progress
    )
    state = state._replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)
    gradient_norm = jnp.linalg.norm(ravel_pytree(gradients)[0])
    return state, diagnostics | {"gradient_norm": gradient_norm}


def finalize_update(
    trainer: Trainer,
    state: TrainState,
    history: TrajectoryBatch,
    lanes: LaneState | None,
    diagnostics: Diagnostics,
) -> tuple[TrainState, UpdateInfo]:
    """Update the lanes, the input scales and the non-finite flags.

    Args:
        trainer: The trainer.
        state: The training state after the update's gradient steps.
        history: The update's whole batch.
        lanes: The lanes after the batch, with all microbatches concatenated.
        diagnostics: The update's diagnostics.

    Returns:
        The result of `Trainer.update`.
    """
    lanes = jax.tree.map(lambda new, old: new.reshape(old.shape), lanes, state.lanes)
    scales = state.scales and state.scales.fill_missing_scales(history)
    info = UpdateInfo(jnp.uint32(history.mask).sum(), diagnostics)
    batch_flags = detect_nonfinite(trainer.task.env, history)
    flags = jax.tree.map(jnp.logical_or, state.nonfinite_flags, batch_flags)
    return state._replace(scales=scales, lanes=lanes, nonfinite_flags=flags), info
