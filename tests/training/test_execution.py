"""The update loop, and training of stacked seeds on each executor."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import build_trainer

from pcmeta.backend.executors import DeviceExecutor, ThreadExecutor
from pcmeta.training import soap_refresh
from pcmeta.training.execution import (
    SeedTraining,
    UpdateRange,
    init_seeds,
    run_update_range,
    specialize_executor,
    train_seeds,
)
from pcmeta.training.microbatching import get_microbatch_size
from pcmeta.training.trainer import Trainer, TrainState, UpdateInfo
from pcmeta.utils.pytrees import stack_trees


def test_device_executor_matches_thread_executor():
    options = {"hidden": 8, "episodes": 128, "optimizer": "adam", "replay_capacity": 200}
    options["segment"] = 6  # the device executor unrolls a segment, so a long one compiles slowly
    # Five seeds run in four groups, of which three are padded.
    device_executor = DeviceExecutor((jax.devices()[0],) * 2, max_group_size=2)
    assert device_executor.get_group_size(5) == 2

    def train_on(executor):
        options_by_seed = [options | {"learning_rate": rate} for rate in np.linspace(0.01, 0.02, 5)]
        trainers = stack_trees(
            [
                build_trainer("tiger:horizon=4", "predictive", batched=executor.batched, **each)
                for each in options_by_seed
            ]
        )
        training = SeedTraining(trainers, init_seeds(executor, trainers, np.arange(5)))
        return executor.map(run_update_range, UpdateRange(0, 3), training)

    actual, expected = train_on(device_executor), train_on(ThreadExecutor(2))
    chex.assert_trees_all_close(actual, expected, atol=2e-4, rtol=1e-3)


def test_sharded_updates_match_unsharded_updates():
    options = {"hidden": 4, "episodes": 2048, "segment": 3, "replay_capacity": 0, "refresh": 2}
    trainers = stack_trees([build_trainer("tiger:horizon=4", "rl2", **options)] * 3)
    executor = ThreadExecutor(2)
    initial = init_seeds(executor, trainers, np.arange(3))
    sharded, env_steps = train_seeds(executor, trainers, initial, 0, 2)
    expected, _ = executor.map(run_update_range, UpdateRange(0, 2), SeedTraining(trainers, initial))
    assert env_steps.tolist() == [2 * 2048 * 3] * 3
    assert not np.allclose(sharded.params["head"]["output"]["bias"], 0)
    # An eigenvector's sign is arbitrary, so the bases are only checked to have changed.
    before, after = (state.opt_state[1].statistics[0].left_basis for state in (initial, sharded))
    assert not np.allclose(before, after)
    chex.assert_trees_all_close(
        sharded._replace(opt_state=None), expected._replace(opt_state=None), atol=1e-4, rtol=1e-3
    )


class CountingTrainer(Trainer):
    """Records the number of completed updates in `opt_state`, and counts one step per update."""

    def update(self, state, update_index):
        opt_state = state.opt_state | {"completed": update_index + 1}
        return state._replace(opt_state=opt_state), UpdateInfo(jnp.uint32(1), {})


@pytest.mark.parametrize(
    "executor", [ThreadExecutor(1), DeviceExecutor((jax.devices()[0],))], ids=["thread", "device"]
)
@pytest.mark.parametrize(
    ("options", "period"),
    [({"refresh": 4}, 4), ({"refresh": 50}, 50), ({"refresh": 9, "algorithm": "ppo"}, 2)],
)
def test_refreshes_are_periodic_for_any_split_into_calls(monkeypatch, executor, options, period):
    def record_refresh(opt_state):
        return opt_state | {"refresh_sum": opt_state["refresh_sum"] + opt_state["completed"]}

    monkeypatch.setattr(soap_refresh, "refresh_bases", record_refresh)
    trainers = stack_trees(
        [build_trainer("oracle", "rl2", trainer_class=CountingTrainer, **options)]
    )
    zero = np.zeros(1, np.int32)
    opt_state = {"completed": zero, "refresh_sum": zero}
    states = TrainState(zero, None, None, opt_state, None, None, {"updates": np.float32(zero)})
    total_steps = 0
    for start, stop in itertools.pairwise([0, 0, 3, 4, 49, 111]):
        training = SeedTraining(trainers, states)
        states, env_steps = executor.map(run_update_range, UpdateRange(start, stop), training)
        total_steps += env_steps
    assert states.opt_state == {"completed": 111, "refresh_sum": sum(range(0, 112, period))}
    assert total_steps == states.diagnostic_sums["updates"] == 111


@pytest.mark.parametrize(("update_count", "period"), [(4, None), (5, 4)])
def test_refresh_is_dropped_only_if_no_update_would_use_it(update_count, period):
    trainer = build_trainer("oracle", "rl2", refresh=4, steps=update_count * 64 * 6)
    assert soap_refresh.get_refresh_period(soap_refresh.drop_unused_refresh(trainer)) == period


def test_microbatch_size_divides_the_batch_size():
    expected = {1: 1, 16: 16, 64: 64, 100: 50, 1009: 1009, 2048: 64}
    assert {batch_size: get_microbatch_size(batch_size) for batch_size in expected} == expected


@pytest.mark.parametrize(
    ("task", "options", "expected"),
    [
        ("bernoulli", {}, True),
        ("bernoulli", {"hidden": 256}, False),
        ("bernoulli", {"cell": "linear"}, False),
        ("oracle", {"cell": "gru", "hidden": 16}, True),
    ],
)
def test_small_matmuls_option_is_set_only_for_small_gated_cells(task, options, expected):
    trainer = build_trainer(task, "predictive", "fast", **options)
    assert specialize_executor(ThreadExecutor(1), trainer).options.small_matmuls is expected
