"""Initialization and training of many seeds on an executor.

The arguments are stacked: every leaf has the seed as its first axis. Each seed has its own trainer,
so seeds with different coefficients share one compiled program.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from pcmeta.backend.compile_options import Effort
from pcmeta.backend.executors import Executor
from pcmeta.envs.nonfinite import check_finite
from pcmeta.nn.cells import has_small_matmuls
from pcmeta.training.data_parallel import should_shard_updates, train_in_shards
from pcmeta.training.loop import run_updates
from pcmeta.training.microbatching import get_microbatch_size
from pcmeta.training.trainer import Trainer, TrainState, Weights


class UpdateRange(NamedTuple):
    """The update indices from `start` to `stop` − 1."""

    start: ArrayLike
    stop: ArrayLike


class SeedTraining(NamedTuple):
    """The `trainer` and the training `state` of one seed, or of stacked seeds."""

    trainer: Trainer
    state: TrainState


class _InitInputs(NamedTuple):
    trainer: Trainer
    seed: ArrayLike
    initial_weights: Weights | None


def init_seeds(
    executor: Executor,
    trainers: Trainer,
    seeds: np.ndarray,
    initial_weights: Weights | None = None,
) -> TrainState:
    """Apply `Trainer.init` to each seed.

    Args:
        executor: Where the seeds run.
        trainers: A stacked trainer, with one row for each seed.
        seeds: The seeds.
        initial_weights: Stacked pretrained weights to use in place of random ones.

    Returns:
        The stacked states. They stay on the executor's devices if there is enough memory.
    """
    executor = executor.with_options(effort=Effort.LOW)  # the program runs only once
    inputs = _InitInputs(trainers, seeds, initial_weights)
    return executor.map(_init_seed, None, inputs, keep_on_device=True)


def train_seeds(
    executor: Executor, trainers: Trainer, states: TrainState, start: int, stop: int
) -> tuple[TrainState, PyTree]:
    """Run the updates from `start` to `stop` − 1 for each seed.

    Args:
        executor: Where the seeds run.
        trainers: A stacked trainer, with one row for each seed.
        states: The stacked states after `start` updates.
        start: The index of the first update.
        stop: The index after the last update.

    Returns:
        The stacked new states, and each seed's number of environment steps.

    Raises:
        PcmetaError: If the environment has returned a non-finite reward or observation.
    """
    executor = specialize_executor(executor, trainers)
    if should_shard_updates(executor, trainers):
        states, env_steps = train_in_shards(executor, trainers, states, start, stop)
    else:
        update_range, training = UpdateRange(start, stop), SeedTraining(trainers, states)
        states, env_steps = executor.map(
            run_update_range, update_range, training, keep_on_device=True
        )
    check_finite(trainers.task.name, trainers.task.env, states.nonfinite_flags)
    return states, env_steps


def specialize_executor(executor: Executor, trainer: Trainer) -> Executor:
    """Return `executor` with the compile options for the matrix sizes of `trainer`'s updates."""
    settings = trainer.static_config.settings
    microbatch_size = get_microbatch_size(settings.episodes)
    return executor.with_options(small_matmuls=has_small_matmuls(settings, microbatch_size))


def run_update_range(update_range: UpdateRange, training: SeedTraining) -> tuple[TrainState, Array]:
    """Call `run_updates` for one seed's `training`, in the form that `Executor.map` takes."""
    return run_updates(training.trainer, training.state, update_range.start, update_range.stop)


def _init_seed(shared: None, inputs: _InitInputs) -> TrainState:
    return inputs.trainer.init(inputs.seed, inputs.initial_weights)
