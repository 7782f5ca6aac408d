"""On-policy data collection for one microbatch, as whole episodes or as segments of lanes."""

import math
from typing import Any, NamedTuple

import jax
from jaxtyping import PRNGKeyArray

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.states import RecurrentState
from pcmeta.config.settings import Settings
from pcmeta.tasks import Task
from pcmeta.training.lanes import LaneState, collect_segments, init_lanes
from pcmeta.training.microbatching import get_microbatch_count, get_microbatch_size


class Rollout(NamedTuple):
    """The experience of one microbatch.

    Attributes:
        history: `RolloutSegments` if there are lanes, and otherwise a `History`.
        states: The agent state that chose each action, with leading axes (time, episode).
        lanes: The lanes after the last step, or None for whole episodes.
    """

    history: Any
    states: RecurrentState
    lanes: LaneState | None = None


def get_sibling_count(episode_count: int, settings: Settings) -> int:
    """Return the greatest divisor of `settings.siblings` that also divides `episode_count`.

    Siblings are episodes that share the environment's random numbers.
    """
    return math.gcd(episode_count, settings.siblings)


def init_microbatch_lanes(
    task: Task, settings: Settings, agent: LearnedAgent, key: PRNGKeyArray
) -> LaneState | None:
    """Reset the lanes of every microbatch.

    Args:
        task: The task to reset.
        settings: They give the batch size, and whether it has lanes.
        agent: It gives the shape of the carry.
        key: The PRNG key of the resets.

    Returns:
        Lanes with leading axes (microbatch, lane), or None if `settings.segment` is 0.
    """
    if not settings.segment:
        return None
    lane_count = get_microbatch_size(settings.episodes)
    sibling_count = get_sibling_count(lane_count, settings)
    keys = jax.random.split(key, get_microbatch_count(settings.episodes))
    return jax.vmap(lambda key: init_lanes(task, agent, key, lane_count, sibling_count))(keys)


def collect_rollout(
    task: Task, settings: Settings, agent: LearnedAgent, key: PRNGKeyArray, lanes: LaneState | None
) -> Rollout:
    """Collect one microbatch of experience.

    Args:
        task: The task to act in.
        settings: They give the batch size, the segment length and the sibling count.
        agent: The agent that acts.
        key: The PRNG key of the actions and the environment.
        lanes: The microbatch's lanes to continue, or None to collect whole episodes.
    """
    episode_count = get_microbatch_size(settings.episodes)
    sibling_count = get_sibling_count(episode_count, settings)
    if lanes is None:
        return Rollout(*task.play(agent, key, episode_count, sibling_count=sibling_count))
    return Rollout(*collect_segments(task, agent, lanes, key, settings.segment, sibling_count))
