"""Data parallelism over CPU cores, for A2C updates of thousands of episodes.

A compiled program runs on one core, so the host drives these updates: it runs one job for each
shard of the batch, and then one for the gradient step. The shards depend only on the settings, so
the result does not depend on the number of cores.
"""

from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array

from pcmeta.backend.executors import Executor
from pcmeta.training.algorithms.a2c import A2C
from pcmeta.training.diagnostics import make_sum_increments
from pcmeta.training.microbatching import (
    MicrobatchOutputs,
    get_microbatch_count,
    merge_first_axes,
    split_first_axis,
)
from pcmeta.training.soap_refresh import refresh_if_due
from pcmeta.training.trainer import Trainer, TrainState
from pcmeta.utils.pytrees import concatenate_trees, index_tree, stack_trees

# From this batch size on, an update takes far longer than dispatching its shards.
MIN_DATA_PARALLEL_EPISODES = 2000
_MAX_MICROBATCHES_PER_SHARD = 8


class _ShardInputs(NamedTuple):
    trainer: A2C
    state: TrainState
    shard_index: Array | np.ndarray


class _ShardResults(NamedTuple):
    trainer: A2C
    state: TrainState
    outputs: MicrobatchOutputs  # stacked over the seed's shards


def should_shard_updates(executor: Executor, trainer: Trainer) -> bool:
    """Return whether `trainer` runs A2C on a large batch, and `executor` runs one job per core."""
    is_large = trainer.static_config.settings.episodes >= MIN_DATA_PARALLEL_EPISODES
    return is_large and isinstance(trainer, A2C) and not executor.batched


def train_in_shards(
    executor: Executor, trainers: Trainer, states: TrainState, start: int, stop: int
) -> tuple[TrainState, np.ndarray]:
    """Run A2C updates in shards. The arguments and results are those of `train_seeds`."""
    # Seeds run in groups, because the episodes of all of a group's shards are in memory at once.
    group_size, results = len(executor.workers), []
    for first_seed in range(0, len(states.seed), group_size):
        group = slice(first_seed, first_seed + group_size)
        group_trainers, group_states = index_tree((trainers, states), group)
        results.append(_train_group(executor, group_trainers, group_states, range(start, stop)))
    return concatenate_trees(results)


def _train_group(
    executor: Executor, trainers: A2C, states: TrainState, update_indices: range
) -> tuple[TrainState, np.ndarray]:
    seed_count, shard_count = len(states.seed), _get_shard_count(trainers)
    seed_indices, shard_indices = np.divmod(np.arange(seed_count * shard_count), shard_count)
    env_steps = np.zeros(seed_count, np.uint32)
    for update_index in update_indices:
        rollout_states = states._replace(opt_state=None, replay_buffer=None)  # shards use neither
        shard_inputs = _ShardInputs(
            index_tree(trainers, seed_indices),
            index_tree(rollout_states, seed_indices),
            shard_indices,
        )
        outputs = executor.map(_process_shard, update_index, shard_inputs)
        outputs_by_seed = stack_trees(
            [index_tree(outputs, seed_indices == index) for index in range(seed_count)]
        )
        shard_results = _ShardResults(trainers, states, outputs_by_seed)
        states, update_steps = executor.map(_combine_shards, update_index, shard_results)
        env_steps += update_steps
    return states, env_steps


def _get_shard_count(trainer: Trainer) -> int:
    microbatch_count = get_microbatch_count(trainer.static_config.settings.episodes)
    shard_sizes = range(1, _MAX_MICROBATCHES_PER_SHARD + 1)
    return microbatch_count // max(size for size in shard_sizes if microbatch_count % size == 0)


def _process_shard(update_index: Array, inputs: _ShardInputs) -> MicrobatchOutputs:
    """Collect and differentiate the microbatches of one shard."""
    trainer, state = inputs.trainer, inputs.state
    microbatches = trainer.get_microbatch_inputs(state, update_index)
    shards = split_first_axis(microbatches, _get_shard_count(trainer))
    return trainer.process_microbatches(state, update_index, index_tree(shards, inputs.shard_index))


def _combine_shards(update_index: Array, results: _ShardResults) -> tuple[TrainState, Array]:
    """Complete one seed's update. Return the new state and the number of environment steps."""
    trainer, outputs = results.trainer, results.outputs
    combined = MicrobatchOutputs(
        averaged=jax.tree.map(lambda leaf: leaf.mean(0), outputs.averaged),
        concatenated=merge_first_axes(outputs.concatenated),
    )
    state, info = trainer.complete_update(results.state, update_index, combined)
    sums = optax.tree.add(state.diagnostic_sums, make_sum_increments(info.diagnostics))
    state = refresh_if_due(trainer, state._replace(diagnostic_sums=sums), update_index + 1)
    return state, info.env_steps
