"""`scan_until_done` matches a full scan, and skips the blocks after every episode has ended."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcmeta.backend.executors import DeviceExecutor, ThreadExecutor
from pcmeta.envs.early_exit import BLOCK_LENGTH, EPISODE_AXIS, MaskedOutput, scan_until_done

HORIZON = 5 * BLOCK_LENGTH + 3


def count_computed_steps(shared, lengths):
    def scan_episode(length):
        def increment_count(count, _):
            return count + 1, MaskedOutput(count + 1, is_active=count < length)

        return scan_until_done(increment_count, jnp.int32(0), jnp.zeros(HORIZON))

    return jax.vmap(scan_episode, axis_name=EPISODE_AXIS)(lengths)


@pytest.mark.parametrize(
    ("executor", "block_counts"),
    [(ThreadExecutor(2), [1, 2, 3, 6]), (DeviceExecutor((jax.devices()[0],) * 2), [2, 2, 6, 6])],
    ids=["single seeds", "pairs of seeds"],
)
def test_only_blocks_with_an_active_episode_are_computed(executor, block_counts):
    lengths = np.array([[1, 5], [BLOCK_LENGTH, 2], [3, 2 * BLOCK_LENGTH + 1], [HORIZON, 1]])
    counts = executor.map(count_computed_steps, None, lengths)
    max_counts = BLOCK_LENGTH * np.array(block_counts)[:, None, None]
    expected = np.minimum(np.arange(1, HORIZON + 1), max_counts)
    assert np.array_equal(counts, np.broadcast_to(expected, counts.shape))
