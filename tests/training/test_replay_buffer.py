"""The ring buffer of past episodes."""

import jax
import numpy as np
from support import Memoryless

from pcmeta import make_task
from pcmeta.training.replay_buffer import (
    add_to_buffer,
    init_buffer,
    sample_episodes,
    swap_time_and_episode_axes,
)


def get_episode_set(*histories):
    """Return each distinct episode as a tuple of its actions and rewards."""
    arrays = [np.vstack([history.steps.action, history.steps.reward]) for history in histories]
    return {tuple(episode) for array in arrays for episode in array.T}


def test_buffer_holds_exactly_the_latest_episodes():
    task, agent = make_task("oracle"), Memoryless(*[1] * 11)
    batches = [task.play(agent, jax.random.key(seed), 4)[0] for seed in range(3)]
    buffer = init_buffer(task, swap_time_and_episode_axes(batches[0]), 8)
    assert buffer.steps.observation.shape[::2] == (1, 0)  # an empty array has only one row

    for index, batch in enumerate(batches):
        buffer = add_to_buffer(buffer, batch, index)
        sampled = sample_episodes(buffer, jax.random.key(0), 200, 4.0 * (index + 1))
        assert get_episode_set(sampled) == get_episode_set(*batches[max(index - 1, 0) : index + 1])
