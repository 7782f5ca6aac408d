"""Estimates a sweep's memory from array shapes alone, in order to reject one that cannot fit."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.uniform import collect_random_episodes
from pcmeta.backend import hosts, resources
from pcmeta.backend.executors import Executor
from pcmeta.config.agents import AgentConfig
from pcmeta.errors import PcmetaError
from pcmeta.evaluation.returns import get_eval_batch_size
from pcmeta.storage.runs import Run
from pcmeta.tasks import Task
from pcmeta.training.algorithms import make_trainer
from pcmeta.training.microbatching import get_microbatch_size
from pcmeta.training.trainer import Trainer

_FLOAT_BYTES = 4
# During an update the state exists three times: the old one, each seed's new one, and their stack.
_STATE_COPIES = 3
# The arrays that the backward pass holds for each unit and step.
_ARRAYS_PER_UNIT = 6
# Of the random episodes, while the input scales are computed from them.
_RANDOM_EPISODE_COPIES = 4
# For the results of each episode of the final evaluation.
_BYTES_PER_EVAL_EPISODE = 48
# The settings with which memory grows.
_SIZE_SETTINGS = (
    *("hidden", "latent", "policy_units", "decoder_units", "prediction_steps"),
    *("episodes", "segment", "replay_capacity", "replay_batch"),
)
# An error suggests the change that saves most, and any other that saves at least this fraction.
_MIN_SUGGESTED_SAVING = 0.25


class MemoryFootprint(NamedTuple):
    """The estimated memory of one seed.

    Attributes:
        host_bytes: On the host, throughout the sweep.
        peak_device_bytes: On its device, while it is trained or evaluated.
        weight_bytes: Of one copy of the parameters.
        state_bytes: Of one copy of the training state.
    """

    host_bytes: int
    peak_device_bytes: int
    weight_bytes: int
    state_bytes: int


@dataclasses.dataclass(frozen=True)
class _BlockSpec:
    """Everything that determines the memory of this process's part of one seed block."""

    task: Task
    config: AgentConfig
    seed_count: int
    eval_steps: int
    keep: int
    batched: bool

    @property
    def footprint(self) -> MemoryFootprint:
        """Of one seed, with its weight snapshots and the results of its final evaluation."""
        footprint = _compute_footprint(self.task, self.config.to_static_config(), self.batched)
        result_bytes = _BYTES_PER_EVAL_EPISODE * self.eval_steps // self.task.horizon
        snapshot_bytes = _STATE_COPIES * (self.keep - 1) * footprint.weight_bytes
        return footprint._replace(host_bytes=footprint.host_bytes + result_bytes + snapshot_bytes)


_Estimator = Callable[[Sequence[_BlockSpec]], int]


def estimate_memory_footprint(trainer: Trainer) -> MemoryFootprint:
    """Estimate the memory of training and evaluating one seed with `trainer`."""
    return _compute_footprint(trainer.task, trainer.static_config, trainer.batched)


def check_memory_available(
    runs: Sequence[Run], executor: Executor, seed_count: int | None = None
) -> None:
    """Raise `PcmetaError`, with the changes that would help, unless `runs` fit on `executor`.

    `seed_count`, if given, replaces the number of seeds of each condition.
    """
    blocks = _list_block_specs(runs, executor.batched, seed_count)
    if executor.device_memory is not None:
        _check_fit(blocks, _estimate_device_bytes, executor.device_memory, "memory on a device")
    estimate_host_bytes = functools.partial(_estimate_host_bytes, executor=executor)
    _check_fit(blocks, estimate_host_bytes, resources.get_free_memory(), "memory")


def reserve_state_memory(
    runs: Sequence[Run], executor: Executor, seed_count: int | None = None
) -> Executor:
    """Return `executor` with device memory reserved for the state of `runs`, if that fits.

    `seed_count`, if given, replaces the number of seeds of each condition.
    """
    blocks = _list_block_specs(runs, executor.batched, seed_count)
    state_bytes = sum(block.seed_count * block.footprint.state_bytes for block in blocks)
    return executor.reserve_memory(state_bytes, _estimate_device_bytes(blocks))


@functools.lru_cache(maxsize=256)
@jax.enable_x64(False)
def _compute_footprint(task: Task, config: AgentConfig, batched: bool) -> MemoryFootprint:
    trainer = make_trainer(task, config, batched)
    state = jax.eval_shape(trainer.init, 0)
    state_bytes = _count_bytes(state)
    step_size = task.actions.head_size + task.observation_size

    training_bytes = _estimate_update_bytes(trainer, state.params, step_size)
    # An evaluation keeps its observations only if a Bayes reference has to track them.
    floats_per_step = 2 + (step_size if task.has_reference else 0)
    evaluation_steps = get_eval_batch_size(task.horizon) * task.horizon
    evaluation_bytes = 2 * _FLOAT_BYTES * evaluation_steps * floats_per_step
    random_episodes = jax.eval_shape(lambda: collect_random_episodes(task.env, task.horizon, 0))
    initialization_bytes = _RANDOM_EPISODE_COPIES * _count_bytes(random_episodes)

    working_bytes = max(training_bytes, 2 * evaluation_bytes, initialization_bytes)
    return MemoryFootprint(
        host_bytes=_STATE_COPIES * state_bytes + evaluation_bytes,
        peak_device_bytes=_STATE_COPIES * state_bytes + working_bytes,
        weight_bytes=_count_bytes(state.params),
        state_bytes=state_bytes,
    )


def _estimate_update_bytes(trainer: Trainer, params: PyTree, step_size: int) -> int:
    """Estimate the working memory of one update. `step_size` counts policy outputs and inputs."""
    config = trainer.static_config
    settings = config.settings
    rollout_length = settings.get_rollout_length(trainer.task.horizon)
    episode_count = settings.episodes if trainer.batched else get_microbatch_size(settings.episodes)
    if config.has_buffer:
        episode_count += settings.replay_batch
    unit_count = _count_cell_units(trainer, params) + step_size
    if config.has_model or config.has_bottleneck:
        units_per_prediction = 4 * settings.latent + settings.decoder_units
        unit_count += settings.policy_units + settings.prediction_steps * units_per_prediction
    float_count = _ARRAYS_PER_UNIT * unit_count * rollout_length * episode_count
    if settings.algorithm == "ppo":  # it keeps the whole batch across its epochs
        float_count += 2 * settings.episodes * rollout_length * (6 + step_size)
    return _FLOAT_BYTES * float_count


def _count_cell_units(trainer: Trainer, params: PyTree) -> int:
    """Count the values that the cell stores for each step, including its gates.

    Of a built-in cell's key-value cache, only the attention scores are stored for each step.
    """
    agent = LearnedAgent(trainer.network, params)
    observation = np.zeros(trainer.task.observation_size)
    leaves = jax.tree.leaves(jax.eval_shape(LearnedAgent.initial_state, agent, observation))
    if trainer.network.has_built_in_cell:
        return sum(max(leaf.shape, default=1) for leaf in leaves)
    return sum(leaf.size for leaf in leaves)


def _count_bytes(shapes: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _list_block_specs(
    runs: Sequence[Run], batched: bool, seed_count: int | None = None
) -> list[_BlockSpec]:
    return [
        _BlockSpec(
            task=run.task(condition.task),
            config=condition.agent_config,
            seed_count=seed_slice.stop - seed_slice.start,
            eval_steps=run.config.eval_steps,
            keep=run.config.keep,
            batched=batched,
        )
        for run in runs
        for condition in run.config.conditions
        for seed_slice in map(
            hosts.get_local_seed_slice, [seed_count] if seed_count else condition.blocks
        )
    ]


def _estimate_device_bytes(blocks: Sequence[_BlockSpec]) -> int:
    """Return the largest peak of one seed, since an executor can run the seeds one at a time."""
    return max(block.footprint.peak_device_bytes for block in blocks)


def _estimate_host_bytes(blocks: Sequence[_BlockSpec], executor: Executor) -> int:
    persistent_bytes = sum(block.seed_count * block.footprint.host_bytes for block in blocks)
    if executor.device_memory is not None:
        return persistent_bytes
    concurrent_seeds = min(len(executor.workers), sum(block.seed_count for block in blocks))
    return persistent_bytes + concurrent_seeds * _estimate_device_bytes(blocks)


def _check_fit(
    blocks: Sequence[_BlockSpec], estimate_bytes: _Estimator, free_bytes: int, resource_name: str
) -> None:
    required_bytes = estimate_bytes(blocks)
    if required_bytes > free_bytes:
        suggestions = ", then ".join(_suggest_reductions(blocks, estimate_bytes))
        raise PcmetaError(
            f"this sweep needs about {required_bytes / 1e9:,.2f} GB of {resource_name}, and "
            f"{free_bytes / 1e9:,.2f} GB is free; what saves most is {suggestions}"
        )


def _suggest_reductions(blocks: Sequence[_BlockSpec], estimate_bytes: _Estimator) -> list[str]:
    """Return the changes that save most. Each needs a trace, so only the largest block is tried."""
    largest = max(blocks, key=lambda block: estimate_bytes([block]))
    savings = {
        description: 1 - estimate_bytes([reduced]) / estimate_bytes([largest])
        for description, reduced in _list_reductions(largest)
    }
    best, *others = sorted(savings, key=savings.__getitem__, reverse=True)
    return [best, *(other for other in others if savings[other] >= _MIN_SUGGESTED_SAVING)]


def _list_reductions(block: _BlockSpec) -> Iterator[tuple[str, _BlockSpec]]:
    """Yield a description and the result of each single change: Adam, or one size halved."""

    def replace_setting(name: str, value: Any) -> _BlockSpec:
        return dataclasses.replace(block, config=block.config.replace_settings(**{name: value}))

    yield "--optimizer adam", replace_setting("optimizer", "adam")
    for name in _SIZE_SETTINGS:
        size = getattr(block.config.settings, name)
        yield f"a lower --{name.replace('_', '-')}", replace_setting(name, _halve_size(size))
    yield "a lower --seeds", dataclasses.replace(block, seed_count=_halve_size(block.seed_count))
    yield "a lower --keep", dataclasses.replace(block, keep=_halve_size(block.keep))
    yield (
        "a lower --eval-steps",
        dataclasses.replace(block, eval_steps=_halve_size(block.eval_steps)),
    )
    shorter_task = dataclasses.replace(block.task, horizon=_halve_size(block.task.horizon))
    yield f"a shorter horizon of {block.task.name}", dataclasses.replace(block, task=shorter_task)


def _halve_size(size: int) -> int:
    return math.ceil(size / 2)
