"""Test trained agents on episodes that are longer than their training horizon.

Each seed plays its training task for the sessions' length. Windows of steps past the horizon are
compared with those within it, on the policy's score and on the state's distance from its mean.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from jaxtyping import Array, Float, Int

from pcmeta.agents.learned import LearnedAgent
from pcmeta.backend.executors import detect_executor
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.choices.agent_outputs import get_state_vector
from pcmeta.choices.trials.belief_filter import make_filter_task
from pcmeta.choices.trials.task_options import format_task_spec, get_max_horizon
from pcmeta.envs.rollout import track_states
from pcmeta.protocols import State
from pcmeta.tasks import Task
from pcmeta.tasks.task import OBJECT_FAMILY
from pcmeta.utils.pytrees import index_tree

_WINDOWS_PER_HORIZON = 4
_MAX_SCORE_DROP = 0.05  # from the last window within the horizon
_MIN_DROP_STANDARD_ERRORS = 4  # for a drop to be significant
_MAX_DISTANCE_RATIO = 1.5  # to the largest distance of a window within the horizon
_MIN_EPISODES_PER_WINDOW = 8  # that must reach a window for it to be tested
# The episode count gives this many steps within the horizon, but stays within its bounds.
_TARGET_STEP_COUNT = 6400
_EPISODE_COUNT_BOUNDS = (64, 256)


class ValidityLimit(NamedTuple):
    """How far into an episode one seed passes a test.

    Attributes:
        step_count: The number of valid steps, or infinity if the test never fails.
        cause: The reason for the failure, or "" if there is none.
    """

    step_count: float = math.inf
    cause: str = ""


class ExtrapolationResult(NamedTuple):
    """The limits of one seed's `policy` and `state`. The state's never exceeds the policy's."""

    policy: ValidityLimit = ValidityLimit()
    state: ValidityLimit = ValidityLimit()


class _ExtrapolationSetup(NamedTuple):
    training_task: Task
    extended_task: Task  # the same with a longer horizon
    reference: Any  # None if the task has no Bayes reference


class _AgentAndSeed(NamedTuple):
    agent: LearnedAgent
    seed: Any


class _StepMetrics(NamedTuple):
    """Metrics of each step of each episode. They are zero after the end of an episode."""

    mask: Float[Any, "time episodes"]
    advantage: Float[Any, "time episodes"]  # the policy's expected reward minus a uniform one's
    max_advantage: Float[Any, "time episodes"]  # that of the best action; NaN with no reference
    squared_distance: Float[Any, "time episodes"]  # from the mean state within the horizon


def measure_extrapolation(
    task: Task, agents: LearnedAgent, seeds: Int[np.ndarray, " seeds"], session_length: int
) -> list[ExtrapolationResult]:
    """Find the step at which each agent's policy and state fail past the training horizon.

    The windows depend only on the task, so a longer session changes no result for earlier steps.

    Args:
        task: The training task.
        agents: The trained agents, stacked along a first axis of seeds.
        seeds: The seed of each agent, which determines its test episodes.
        session_length: The number of steps to test.

    Returns:
        A result for each seed.
    """
    if session_length <= task.horizon:
        return [ExtrapolationResult()] * len(seeds)
    window_size = max(task.horizon // _WINDOWS_PER_HORIZON, 1)
    extra_window_count = math.ceil((session_length - task.horizon) / window_size)
    step_count = task.horizon + window_size * extra_window_count
    reference = make_filter_task(task, step_count).bayes if task.has_reference else None
    setup = _ExtrapolationSetup(task, dataclasses.replace(task, horizon=step_count), reference)
    metrics = detect_executor().map(_measure_steps, setup, _AgentAndSeed(agents, seeds))
    if reference is None:
        baseline = task.random_reward_statistics.mean * metrics.mask
        metrics = metrics._replace(advantage=metrics.advantage - baseline)

    def sum_windows(values: np.ndarray) -> np.ndarray:
        # The first steps are dropped, so that a window ends at the horizon.
        aligned = np.asarray(values[task.horizon % window_size :], float)
        return aligned.reshape(-1, window_size, values.shape[1]).sum(1)

    window_sums = (
        jax.tree.map(sum_windows, index_tree(metrics, index)) for index in range(len(seeds))
    )
    return [_compare_windows(sums, task.horizon, window_size) for sums in window_sums]


def format_training_advice(task: Task, session_length: int) -> str:
    """Return how to train an agent for sessions of `session_length` trials of `task`."""
    max_horizon = get_max_horizon(task)
    if session_length > max_horizon:
        return f"no agent can be trained on {task.name} for over {max_horizon:,} trials"
    spec = format_task_spec(task, {"horizon": max(session_length, task.horizon)})
    command = "pcmeta.sweep on" if task.family == OBJECT_FAMILY else "pcmeta sweep --tasks"
    return f"train an agent for these sessions with {command} {spec}"


def _measure_steps(setup: _ExtrapolationSetup, agent_and_seed: _AgentAndSeed) -> _StepMetrics:
    """Roll out one agent on the extended task. With no reference, `advantage` is the raw reward."""
    task, reference, agent = setup.training_task, setup.reference, agent_and_seed.agent

    def record_agent(state: State) -> tuple[Array | None, Array]:
        probabilities = (
            None if reference is None else task.actions.compute_probabilities(agent.policy(state))
        )
        return probabilities, get_state_vector(task, agent, state)

    episode_count = int(np.clip(_TARGET_STEP_COUNT // task.horizon, *_EPISODE_COUNT_BOUNDS))
    key = derive_key(agent_and_seed.seed, Stream.EVALUATION)
    history, (probabilities, states) = setup.extended_task.play(
        agent, key, episode_count, record_fn=record_agent
    )
    is_active = history.mask > 0
    advantage, max_advantage = history.steps.reward, jnp.nan
    if reference is not None:
        rewards = track_states(reference, history, record_fn=reference.expected_rewards)
        by_action = rewards - rewards.mean(-1, keepdims=True)
        advantage, max_advantage = jnp.sum(probabilities * by_action, -1), by_action.max(-1)
    mean_state = states[: task.horizon].mean((0, 1), where=is_active[: task.horizon, :, None])
    squared_distance = jnp.sum((states - mean_state) ** 2, -1)
    metrics = 1, advantage, max_advantage, squared_distance
    return _StepMetrics(*(jnp.where(is_active, metric, 0) for metric in metrics))


@np.errstate(divide="ignore", invalid="ignore")  # a window may have no steps, or no advantage
def _compare_windows(sums: _StepMetrics, horizon: int, window_size: int) -> ExtrapolationResult:
    """Find the first window that fails each test. The axes of `sums` are (window, episode)."""
    first_extra_window = horizon // window_size
    baseline_window = first_extra_window - 1
    rms_distances = np.sqrt(sums.squared_distance.sum(1) / sums.mask.sum(1))
    distance_ratios = rms_distances / np.nanmax(rms_distances[:first_extra_window])
    scores, standard_errors = _compute_scores(sums, baseline_window)
    baseline_score = scores[baseline_window]
    drop_errors = np.hypot(standard_errors, standard_errors[baseline_window])

    def describe_policy_failure(window: int, when: str) -> str | None:
        if np.count_nonzero(sums.mask[window]) < _MIN_EPISODES_PER_WINDOW:
            return f"it cannot be tested {when}, because its own episodes end earlier"
        if not np.isfinite(rms_distances[window]):
            return f"its state is not finite {when}"
        max_drop = max(_MAX_SCORE_DROP, _MIN_DROP_STANDARD_ERRORS * drop_errors[window])
        if baseline_score - scores[window] > max_drop:
            return f"its score falls from {baseline_score:z.2f} to {scores[window]:z.2f} {when}"
        return None

    state_limit = ValidityLimit()
    for window in range(first_extra_window, len(scores)):
        step = horizon + (window - first_extra_window) * window_size
        when = f"after {step:,} trials"
        if cause := describe_policy_failure(window, when):
            policy_limit = ValidityLimit(step, cause)
            return ExtrapolationResult(
                policy_limit, state_limit if state_limit.cause else policy_limit
            )
        if distance_ratios[window] > _MAX_DISTANCE_RATIO and not state_limit.cause:
            state_limit = ValidityLimit(step, f"its state drifts out of its training range {when}")
    return ExtrapolationResult(state=state_limit)


def _compute_scores(sums: _StepMetrics, baseline_window: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's score and its standard error over episodes.

    A score is 0 for uniform choices, and 1 for those of the highest expected reward or, with no
    reference, for the mean reward of `baseline_window`.
    """
    normalizers = sums.max_advantage
    if np.isnan(normalizers).any():
        baseline = sums.advantage[baseline_window].sum() / sums.mask[baseline_window].sum()
        normalizers = sums.mask * max(baseline, 0)
    scores = sums.advantage.sum(1) / normalizers.sum(1)
    residuals = sums.advantage - scores[:, None] * normalizers
    return scores, scipy.stats.sem(residuals, 1) / normalizers.mean(1)
