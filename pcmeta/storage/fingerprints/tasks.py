"""Fingerprints of a user's environment and Bayes reference, from episodes of a uniform policy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcmeta.agents.uniform import get_cached_random_episodes
from pcmeta.agents.views import get_views
from pcmeta.envs.gymnax_adapter import GymnaxAdapter
from pcmeta.envs.rollout import map_over_timesteps, track_states, vmap_over_steps
from pcmeta.envs.suites.base import SuiteAdapter
from pcmeta.protocols import Experience, History
from pcmeta.storage.fingerprints.fingerprint import Fingerprint
from pcmeta.tasks.signatures import (
    JaxprSignature,
    make_projection_weights,
    trace_environment_signature,
)
from pcmeta.tasks.task import Task

# The keys in a run's fingerprints.json.
ENVIRONMENT = "environment"
REFERENCE = "Bayes reference"
_GROUP_COUNT = 32  # of episodes. Each group is one sample of the statistics


def fingerprint_task(task: Task) -> dict[str, Fingerprint]:
    """Return the fingerprint of each component of `task` that is the user's code, by its key."""
    env = task.env.unwrapped
    if not isinstance(env, GymnaxAdapter):
        return {}
    fingerprints = {ENVIRONMENT: _fingerprint_environment(env)}
    if task.original_env and isinstance(suite := task.original_env.env, SuiteAdapter):
        # Another release of the library may trace differently, and still behave the same.
        fingerprints[ENVIRONMENT] = fingerprints[ENVIRONMENT].add_library(suite.library)
    if task.has_reference:
        fingerprints[REFERENCE] = _fingerprint_reference(task)
    return fingerprints


@jax.enable_x64(False)
def compute_analysis_digest(task: Task) -> str:
    """Return a cache key that changes with anything of `task` that the similarity analysis uses."""

    def read_and_write_views(observation: Array) -> list:
        belief, step = task.bayes.initial_state(observation), jnp.int32(0)
        return [
            (view.read(belief), view.write and view.write(view.read(belief), step))
            for view in get_views(task.bayes, task.observation_size).values()
        ]

    signatures = [fingerprint.signature for fingerprint in fingerprint_task(task).values()]
    if signatures and task.has_reference:
        observation = jnp.zeros(task.observation_size)
        signatures.append(JaxprSignature.from_function(read_and_write_views, observation))
    return " ".join([task.identity, *(signature.digest for signature in signatures)])


@functools.lru_cache(maxsize=64)
@jax.enable_x64(False)
def _fingerprint_environment(env: GymnaxAdapter) -> Fingerprint:
    history = get_cached_random_episodes(env, env.horizon)
    action = _project_features(env.actions.encode_action(history.steps.action))
    reward = history.steps.reward
    observation = _project_features(history.steps.observation)
    start = np.broadcast_to(_project_features(history.first_observation), observation.shape)
    # The products show which action and which first observation an outcome depends on.
    terms = [
        *(1, start, start**2),
        *(observation, observation**2, observation * action, observation * start),
        *(reward, np.float64(reward) ** 2, reward * action, reward * action * start),
    ]
    statistics = _compute_group_statistics(terms, history)
    return Fingerprint.from_statistics(trace_environment_signature(env), statistics)


@functools.lru_cache(maxsize=64)
@jax.enable_x64(False)
def _fingerprint_reference(task: Task) -> Fingerprint:
    reference = task.bayes
    history = get_cached_random_episodes(task.env, task.horizon)

    def evaluate_history(history: History) -> tuple[Array, Array]:
        beliefs = track_states(reference, history)
        expected_rewards = vmap_over_steps(reference.expected_rewards)(beliefs)
        return expected_rewards, map_over_timesteps(reference.gaps, beliefs)

    def evaluate_step(observation: Array, experience: Experience, step: Array) -> tuple:
        belief = reference.update(reference.initial_state(observation), experience)
        return reference.expected_rewards(belief), reference.gaps(belief, step)

    experience = jax.tree.map(lambda leaf: leaf[0, 0], history.steps)
    signature = JaxprSignature.from_function(
        evaluate_step, history.first_observation[0], experience, jnp.int32(0)
    )
    terms = [_project_features(output) for output in jax.jit(evaluate_history)(history)]
    statistics = _compute_group_statistics(terms, history)
    returns = np.tile([float(reference.value), float(reference.random)], (len(statistics), 1))
    return Fingerprint.from_statistics(signature, np.hstack([statistics, returns]))


def _project_features(values: Any) -> np.ndarray:
    """Reduce the last axis of `values` to a weighted sum, in float64."""
    return np.float64(values) @ make_projection_weights(values.shape[-1])


def _compute_group_statistics(
    terms: list[Any], history: History
) -> Float[np.ndarray, "groups terms"]:
    """Return each term's weighted sum over time, averaged within groups of episodes.

    Each of `terms` broadcasts to (time, episodes). Padding and non-finite values count as zero.
    """
    is_active = np.asarray(history.mask) > 0
    time_weights = make_projection_weights(len(is_active))
    sums = [time_weights @ np.where(is_active & np.isfinite(term), term, 0) for term in terms]
    episode_sums = np.stack(sums, -1)
    groups = np.array_split(episode_sums, min(_GROUP_COUNT, len(episode_sums)))
    return np.array([group.mean(0) for group in groups])
