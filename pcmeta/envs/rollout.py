"""Scans over batches of episodes, on-policy or along given histories.

Results have the leading axes (time, episode). Every episode starts from the agent's initial state
and from a new reset of the environment.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from pcmeta.backend import loops
from pcmeta.backend.prng import split_key
from pcmeta.envs.action_masks import MaskedAgent, MaskedAgentState
from pcmeta.envs.base import Environment
from pcmeta.envs.early_exit import EPISODE_AXIS, MaskedOutput, scan_until_done
from pcmeta.protocols import Agent, Experience, History, State, StateTracker


class ResetResult(NamedTuple):
    """An episode's first `observation`, and the environment's initial `state`."""

    observation: Array
    state: PyTree


class _EnvCarry(NamedTuple):
    state: PyTree
    is_done: Array | None  # None if the environment cannot end early


class _StepOutcome(NamedTuple):
    """The result of the step function of `_scan_episodes`."""

    carry: PyTree
    experience: Experience  # the tracker is updated with this
    record: PyTree
    was_done: Array | None  # before this step. None if episodes cannot end early


def collect_episodes(
    agent: Agent,
    env: Environment,
    key: PRNGKeyArray,
    horizon: int,
    episode_count: int,
    sibling_count: int = 1,
    record_fn: Callable[[State], PyTree] = lambda state: state,
) -> tuple[History, State]:
    """Run `agent` in `env` for a batch of whole episodes.

    Args:
        agent: The agent that acts. Any action mask of `env` restricts its policy.
        env: The environment.
        key: The PRNG key of the actions and the environment.
        horizon: The maximum length of an episode.
        episode_count: The number of episodes.
        sibling_count: The number of equal blocks of episodes that share the environment's random
            numbers. Actions are sampled independently.
        record_fn: A function of the agent state that chooses each action.

    Returns:
        The episodes, and the results of `record_fn`, which are arbitrary after an episode's end.
    """
    reset_key, action_key, env_key = split_key(key, 3)
    block_size = episode_count // sibling_count
    resets = sample_resets(env, reset_key, (block_size,))
    env_noise = env.sample_noise(env_key, (horizon, block_size))
    resets = tile_for_siblings(resets, sibling_count)
    masked_agent = MaskedAgent(agent, env.actions)

    def take_step(
        state: MaskedAgentState, carry: _EnvCarry, noise: tuple[Array, PyTree]
    ) -> _StepOutcome:
        action_noise, env_noise = noise
        action = env.actions.sample_action(masked_agent.policy(state), action_noise)
        result = env.step_with_noise(env_noise, carry.state, env.actions.clip_action(action))
        reward, observation, is_done = result.reward, result.observation, None
        if carry.is_done is not None:
            reward = jnp.where(carry.is_done, 0, reward)
            observation = jnp.where(carry.is_done, 0, observation)
            is_done = carry.is_done | result.terminated
        return _StepOutcome(
            carry=_EnvCarry(result.state, is_done),
            experience=Experience(action, reward, observation),
            record=(record_fn(state.inner_state), is_done),
            was_done=carry.is_done,
        )

    action_noise = env.actions.sample_noise(action_key, (horizon, episode_count))
    noise = action_noise, tile_for_siblings(env_noise, sibling_count, axis=1)
    carry = _EnvCarry(resets.state, jnp.zeros(episode_count, bool) if env.can_end_early else None)
    steps, (records, ended) = _scan_episodes(
        masked_agent, resets.observation, take_step, carry, noise, env.can_end_early
    )
    return History(resets.observation, steps, ended), records


def track_states(
    tracker: StateTracker,
    history: History,
    record_fn: Callable[[State], PyTree] = lambda state: state,
) -> State:
    """Update `tracker` along given episodes.

    Args:
        tracker: An agent or a Bayes reference.
        history: The episodes.
        record_fn: A function of the tracker's state.

    Returns:
        The results of `record_fn` before each step, which are arbitrary after an episode's end.
    """
    can_end_early = history.ended is not None

    def replay_step(state: State, carry: None, inputs: tuple[Experience, Any]) -> _StepOutcome:
        experience, was_done = inputs
        return _StepOutcome(None, experience, record_fn(state), was_done)

    inputs = history.steps, history.mask == 0 if can_end_early else None
    _, records = _scan_episodes(
        tracker, history.first_observation, replay_step, None, inputs, can_end_early
    )
    return records


def sample_resets(env: Environment, key: PRNGKeyArray, shape: tuple[int, ...]) -> ResetResult:
    """Sample independent resets of `env` from `key`, with `shape` as their leading axes."""
    keys = jax.random.split(key, math.prod(shape))
    resets = ResetResult(*jax.vmap(lambda key: env.reset_env(key, None))(keys))
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), resets)


def tile_for_siblings(samples: PyTree, sibling_count: int, axis: int = 0) -> PyTree:
    """Tile each leaf of `samples` `sibling_count` times along its episode `axis`."""

    def tile_leaf(leaf: Array) -> Array:
        # `tile` is a broadcast. A concatenation, and what is fused with it, is slower on a CPU.
        return jnp.tile(leaf, [sibling_count] + [1] * (leaf.ndim - axis - 1))

    return jax.tree.map(tile_leaf, samples)


def vmap_over_steps(function: Callable) -> Callable:
    """Vectorize a `function` of one step over the leading axes (time, episode)."""
    return jax.vmap(jax.vmap(function))


def map_over_timesteps(function: Callable, *arrays: PyTree) -> PyTree:
    """Compute `function(*values, timestep)`, in sequence over time and vectorized over episodes.

    The timestep is not batched, so a planner reads its table for each timestep only once.

    Args:
        function: A function of one step's entry of each of `arrays`, and of the timestep.
        *arrays: Pytrees with the leading axes (time, episode).
    """

    def map_episodes(inputs: tuple[PyTree, Array]) -> PyTree:
        values, timestep = inputs
        return jax.vmap(lambda values: function(*values, timestep))(values)

    timesteps = jnp.arange(len(jax.tree.leaves(arrays)[0]), dtype="int32")
    return jax.lax.map(map_episodes, (arrays, timesteps))


def _scan_episodes(
    tracker: StateTracker,
    first_observation: Array,
    step_fn: Callable[[State, PyTree, PyTree], _StepOutcome],
    carry: PyTree,
    inputs: PyTree,
    can_end_early: bool,
) -> tuple[Experience, PyTree]:
    """Alternate `step_fn(state, carry, inputs)` and `tracker.update` in each episode.

    Returns:
        Each step's experience and record.
    """

    def step_tracker(scan_carry: PyTree, step_inputs: PyTree) -> tuple[PyTree, MaskedOutput]:
        state, carry = scan_carry
        outcome = step_fn(state, carry, step_inputs)
        is_active = None if outcome.was_done is None else ~outcome.was_done
        next_carry = tracker.update(state, outcome.experience), outcome.carry
        return next_carry, MaskedOutput((outcome.experience, outcome.record), is_active)

    def scan_episode(observation: Array, carry: PyTree, inputs: PyTree) -> PyTree:
        scan_carry = tracker.initial_state(observation), carry
        if can_end_early:
            return scan_until_done(step_tracker, scan_carry, inputs)
        _, outputs = loops.scan(step_tracker, scan_carry, inputs)
        return outputs.value

    # With `vmap` outside the scan, values that all episodes share, such as a timestep, stay scalar.
    scan_batch = jax.vmap(scan_episode, in_axes=(0, 0, 1), out_axes=1, axis_name=EPISODE_AXIS)
    return scan_batch(first_observation, carry, inputs)
