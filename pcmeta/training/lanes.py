"""Lanes: parallel environments that reset automatically, so that a batch contains no padding.

A batch is one fixed-length segment of each lane, and the next batch continues from its end. This is
truncated backpropagation through time: gradients stop at a segment's start, and returns bootstrap
from the critic at its end.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from pcmeta.agents.learned import LearnedAgent
from pcmeta.agents.states import RecurrentState
from pcmeta.backend import loops
from pcmeta.backend.prng import split_key
from pcmeta.envs.rollout import ResetResult, sample_resets, tile_for_siblings
from pcmeta.protocols import Experience, RolloutSegments
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import select_tree


class LaneState(NamedTuple):
    """The state of each lane before step t of its current episode.

    Attributes:
        carry: The cell's carry after the previous step.
        last_transition: a_{t−1}, r_{t−1} and o_t. At t = 0 only the observation is meaningful.
        timestep: t.
        env_state: The environment's state.
    """

    carry: PyTree
    last_transition: Experience
    timestep: Int[Array, "*lanes"]
    env_state: PyTree


class _LaneNoise(NamedTuple):
    """The random inputs of one step. `reset` is used only if the step ends its episode."""

    action: Array
    env: PyTree
    reset: ResetResult


def init_lanes(
    task: Task, agent: LearnedAgent, key: PRNGKeyArray, lane_count: int, sibling_count: int
) -> LaneState:
    """Return lanes that are each at the start of an episode.

    Args:
        task: The task to reset.
        agent: It gives the shape of the carry.
        key: The PRNG key of the resets.
        lane_count: The number of lanes.
        sibling_count: The number of equal blocks of lanes that share their resets.
    """
    resets = sample_resets(task.env, key, (lane_count // sibling_count,))
    observation, env_state = tile_for_siblings(resets, sibling_count)
    zero_action = task.actions.zero_action
    action = jnp.broadcast_to(zero_action, (lane_count, *zero_action.shape))
    return LaneState(
        carry=jax.vmap(agent.initial_state)(observation).carry,
        last_transition=Experience(action, jnp.zeros(lane_count, jnp.float32), observation),
        timestep=jnp.zeros(lane_count, jnp.int32),
        env_state=env_state,
    )


def collect_segments(
    task: Task,
    agent: LearnedAgent,
    lanes: LaneState,
    key: PRNGKeyArray,
    segment_length: int,
    sibling_count: int,
) -> tuple[RolloutSegments, RecurrentState, LaneState]:
    """Run every lane for `segment_length` steps.

    Args:
        task: The task to act in.
        agent: The agent that acts.
        lanes: The lanes to continue, with one leading axis.
        key: The PRNG key of the actions and the environment.
        segment_length: The number of steps.
        sibling_count: The number of equal blocks of lanes that share the environment's noise.

    Returns:
        The fields of a `Rollout`: the segments, the agent state that chose each action, and the
        lanes after the last step.
    """
    env, lane_count = task.env, len(lanes.timestep)
    reset_key, action_key, env_key = split_key(key, 3)
    block_shape = segment_length, lane_count // sibling_count
    env_noise = env.sample_noise(env_key, block_shape)
    resets = sample_resets(env, reset_key, block_shape)
    action_noise = env.actions.sample_noise(action_key, (segment_length, lane_count))
    env_noise, resets = tile_for_siblings((env_noise, resets), sibling_count, axis=1)

    def step_lane(
        lane: LaneState, noise: _LaneNoise
    ) -> tuple[LaneState, tuple[RolloutSegments, RecurrentState]]:
        state = agent.step_lane(lane.carry, lane.last_transition, lane.timestep)
        action = env.actions.sample_action(agent.policy(state), noise.action)
        result = env.step_with_noise(noise.env, lane.env_state, env.actions.clip_action(action))
        experience = Experience(action, result.reward, result.observation)
        terminated = jnp.bool(result.terminated)
        is_last = terminated | (lane.timestep + 1 == task.horizon)
        observation, env_state, timestep = select_tree(
            is_last,
            (noise.reset.observation, noise.reset.state, 0),
            (result.observation, result.state, lane.timestep + 1),
        )
        last_transition = experience._replace(observation=observation)
        recorded = RolloutSegments(
            carry=None,
            last_transition=lane.last_transition,
            clock=lane.timestep,
            steps=experience,
            ended=terminated,
            is_last=is_last,
        )
        return LaneState(state.carry, last_transition, timestep, env_state), (recorded, state)

    scan_lanes = jax.vmap(
        lambda lane, noise: loops.scan(step_lane, lane, noise), in_axes=(0, 1), out_axes=(0, 1)
    )
    next_lanes, (segments, states) = scan_lanes(lanes, _LaneNoise(action_noise, env_noise, resets))
    return segments._replace(carry=lanes.carry), states, next_lanes
