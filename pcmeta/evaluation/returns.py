"""Monte Carlo estimates of an agent's return, with low variance where there is a value function.

    return = V(b_0) − E Σ_t γ^t Σ_a π(a | state_t) (V(b_t) − Q(b_t, a))

Here b_t is the exact belief along the agent's own trajectory, and Q is one Bellman backup of V. The
sum telescopes, so the identity holds for any V. For the optimal V, the sum is the regret. Without a
value function, the estimate is the discounted sum of sampled rewards.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.stats
from jaxtyping import Array, Float, Int

from pcmeta.agents.bayes import BayesAgent
from pcmeta.agents.learned import LearnedAgent, detect_divergence
from pcmeta.backend.executors import Executor, detect_executor
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.config.presets import DEFAULT_EVAL_STEPS
from pcmeta.config.validation import validate_number
from pcmeta.envs.action_masks import MaskedAgent
from pcmeta.envs.nonfinite import NonfiniteFlags, check_finite, detect_nonfinite
from pcmeta.envs.rollout import track_states
from pcmeta.protocols import Agent, BayesReference, History, State
from pcmeta.storage.curves import EvaluationMetrics
from pcmeta.tasks import Task
from pcmeta.utils.pytrees import stack_trees
from pcmeta.utils.static import as_pytree

MAX_EVAL_STEPS = 10**9
_STEPS_PER_BATCH = 10_240
_MIN_BATCH_SIZE = 64


def get_eval_batch_size(horizon: int) -> int:
    """Return the number of episodes of length `horizon` in one evaluation batch.

    It does not depend on the evaluation's size, so all evaluations share one compiled program.
    """
    return max(_STEPS_PER_BATCH // horizon, _MIN_BATCH_SIZE)


def evaluate_agents(
    task: Task,
    agents: Agent,
    seeds: Int[np.ndarray, " seeds"],
    step_count: int,
    executor: Executor,
    evaluation_index: int = 0,
) -> EvaluationMetrics:
    """Evaluate one agent for each seed.

    Args:
        task: The task to evaluate on.
        agents: The agents, stacked so that each leaf has a leading seed axis.
        seeds: The seed of each agent's episodes.
        step_count: The environment steps for each agent, rounded up to whole batches of episodes.
        executor: Maps the evaluation over the seeds.
        evaluation_index: Different indices give independent episodes.

    Returns:
        The metrics, each of shape [seeds]. They are NaN for an agent whose training diverged.
    """
    batch_count = math.ceil(step_count / (get_eval_batch_size(task.horizon) * task.horizon))
    batches = [
        _evaluate_batch(_EpisodeBatchSpec(task, evaluation_index, index), agents, seeds, executor)
        for index in range(batch_count)
    ]
    totals = np.concatenate(batches, -1, dtype=float)
    if isinstance(agents, LearnedAgent):
        # An agent with NaN parameters still samples actions, and so would get a finite return.
        totals[:, detect_divergence(agents)] = np.nan
    returns, total_returns, lengths = totals
    return EvaluationMetrics(
        returns=returns.mean(1),
        sem=scipy.stats.sem(returns, 1),
        total_return=total_returns.mean(1),
        episode_length=lengths.mean(1),
    )


def evaluate(
    task: Task, agent: Agent, steps: int = DEFAULT_EVAL_STEPS, seed: int = 0
) -> dict[str, Any]:
    """Evaluate one agent on new episodes of a task.

    If the task has a value function, return = V(b_0) − E Σ_t γ^t Σ_a π(a) (V(b_t) − Q(b_t, a))
    along the agent's own episodes, which has far less variance than the sum of rewards. Otherwise
    the rewards are summed.

    Args:
        task: A task from `make_task`, `custom_task` or `pomdp_task`.
        agent: Any object with `initial_state`, `update` and `policy`, such as one from `Run.agent`.
        steps: The total number of environment steps, rounded up to whole batches of episodes.
        seed: The seed of the episodes.

    Returns:
        The metrics of summary.csv by name: `return`, `regret`, `score`, `total_return` and so on.
    """
    steps = validate_number("steps", steps, int, 1, MAX_EVAL_STEPS)
    agents, seeds = stack_trees([as_pytree(agent)]), np.array([seed])
    metrics = evaluate_agents(task, agents, seeds, steps, detect_executor())
    scalar_metrics = EvaluationMetrics(*(values.item() for values in metrics))
    return scalar_metrics.to_columns(task.reference_returns, task.horizon, task.gamma)


class _EpisodeBatchSpec(NamedTuple):
    """What determines a batch of episodes, apart from the agent and its seed."""

    task: Task
    evaluation_index: int | Array
    batch_index: int | Array


class _EpisodeBatch(NamedTuple):
    history: History
    action_probabilities: Float[Array, "time episodes actions"]


class _EpisodeTotals(NamedTuple):
    discounted_sum: Float[Array, " episodes"]  # of the rewards, or of the expected gaps
    total_return: Float[Array, " episodes"]
    length: Float[Array, " episodes"]


def _evaluate_batch(
    spec: _EpisodeBatchSpec, agents: Agent, seeds: np.ndarray, executor: Executor
) -> Float[np.ndarray, "3 seeds episodes"]:
    """Return each episode's estimate of the return, its undiscounted return and its length."""
    task = spec.task
    has_value_function = task.reference_returns.kind in ("optimal", "bounded")
    if not has_value_function or task.reference_info.has_costly_gaps:
        totals, flags = executor.map(_sample_returns, spec, (agents, seeds))
        check_finite(task.name, task.env, flags)
        return np.stack(totals)
    batch, flags = executor.map(_sample_episodes, spec, (agents, seeds))
    check_finite(task.name, task.env, flags)
    # A separate program, so that the reference runs in float64 and the agent in float32.
    totals = executor.map(_compute_regrets, (task.bayes_in_float64, task.gamma), batch, x64=True)
    return np.stack([task.bayes.value - totals.discounted_sum, totals.total_return, totals.length])


def _sample_episodes(
    spec: _EpisodeBatchSpec, agent_and_seed: tuple[Agent, Array]
) -> tuple[_EpisodeBatch, NonfiniteFlags | None]:
    task, (agent, seed) = spec.task, agent_and_seed
    key = derive_key(seed, Stream.EVALUATION, spec.evaluation_index, spec.batch_index)
    agent = MaskedAgent(agent, task.actions)

    def compute_probabilities(state: State) -> Array:
        return task.actions.compute_probabilities(agent.policy(state))

    history, probabilities = task.play(
        agent, key, get_eval_batch_size(task.horizon), record_fn=compute_probabilities
    )
    return _EpisodeBatch(history, probabilities), detect_nonfinite(task.env, history)


def _sample_returns(
    spec: _EpisodeBatchSpec, agent_and_seed: tuple[Agent, Array]
) -> tuple[_EpisodeTotals, NonfiniteFlags | None]:
    batch, flags = _sample_episodes(spec, agent_and_seed)
    return _sum_episodes(batch.history, batch.history.steps.reward, spec.task.gamma), flags


def _compute_regrets(
    reference_and_gamma: tuple[BayesReference, Array], batch: _EpisodeBatch
) -> _EpisodeTotals:
    """Sum Σ_a π(a) (V(b_t) − Q(b_t, a)) over each episode of `batch`."""
    (reference, gamma), history = reference_and_gamma, batch.history
    bayes_agent = BayesAgent(reference, history.first_observation.shape[-1])
    gaps = track_states(bayes_agent, history, record_fn=lambda state: reference.gaps(*state))
    expected_gaps = jnp.where(history.mask, jnp.sum(batch.action_probabilities * gaps, -1), 0)
    return _sum_episodes(history, expected_gaps, gamma)


def _sum_episodes(
    history: History, step_values: Float[Array, "time episodes"], gamma: float | Array
) -> _EpisodeTotals:
    discounts = gamma ** jnp.arange(len(step_values))[:, None]
    return _EpisodeTotals(
        discounted_sum=jnp.sum(discounts * step_values, 0),
        total_return=history.steps.reward.sum(0),
        length=history.mask.sum(0),
    )
