"""A ring buffer of past episodes for the model loss, stored in the narrowest lossless dtypes.

The buffer is itself a `TrajectoryBatch`, whose steps have the axes (episode, time).
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pcmeta.protocols import Experience, TrajectoryBatch
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import index_tree


def init_buffer(task: Task, example: TrajectoryBatch, capacity: int) -> TrajectoryBatch:
    """Return a buffer of zeros.

    Args:
        task: It determines the dtypes of actions and rewards.
        example: A batch or its shapes, whose steps have the axes (episode, time).
        capacity: The number of episodes that the buffer holds.
    """

    def allocate_rows(leaf: Array) -> Array:
        # An empty array gets one row: it becomes a constant, whose text grows with its row count.
        return jnp.zeros((capacity if leaf.size else 1, *leaf.shape[1:]), leaf.dtype)

    buffer = jax.tree.map(allocate_rows, example)
    action, reward, observation = buffer.steps
    reward = jnp.uint8(reward) if task.env.binary_rewards else reward
    action = action.astype(task.actions.example_action.dtype)
    return buffer._replace(steps=Experience(action, reward, observation))


def add_to_buffer(
    buffer: TrajectoryBatch, history: TrajectoryBatch, update_index: Array
) -> TrajectoryBatch:
    """Return `buffer` with its oldest episodes replaced by `history`, the batch of that update."""
    capacity, episode_count = len(buffer.steps.reward), history.mask.shape[1]
    # The index wraps in whole batches, because update_index × episode_count can overflow int32.
    batch_capacity = -(-capacity // episode_count)
    row_indices = update_index % batch_capacity * episode_count + jnp.arange(episode_count)

    def write_rows(stored: Array, new: Array) -> Array:
        return stored.at[row_indices].set(new.astype(stored.dtype), mode="drop")

    return jax.tree.map(write_rows, buffer, swap_time_and_episode_axes(history))


def sample_episodes(
    buffer: TrajectoryBatch, key: PRNGKeyArray, count: int, added_count: Array
) -> TrajectoryBatch:
    """Sample stored episodes uniformly, with replacement.

    Args:
        buffer: The buffer.
        key: The PRNG key.
        count: The number of episodes to sample.
        added_count: The number of episodes added so far, which may exceed the capacity.

    Returns:
        A batch whose steps have the axes (time, episode).
    """
    stored_count = jnp.minimum(added_count, len(buffer.steps.reward)).astype(jnp.int32)
    sampled = index_tree(buffer, jax.random.randint(key, (count,), 0, stored_count))
    steps = sampled.steps._replace(reward=jnp.float32(sampled.steps.reward))
    return swap_time_and_episode_axes(sampled._replace(steps=steps))


def swap_time_and_episode_axes(history: TrajectoryBatch) -> TrajectoryBatch:
    """Convert `history` from the axes (time, episode) to (episode, time), or back."""
    # The first field, `first_observation` or `carry`, has no time axis.
    initial, *per_step = history
    return type(history)(initial, *jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), per_step))
