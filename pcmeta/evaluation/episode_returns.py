"""The undiscounted return in each episode of a task whose episodes share a hidden task."""

import math

import jax
import numpy as np
import pandas as pd
import scipy.stats
from jaxtyping import Array, Float, Int

from pcmeta.agents.learned import LearnedAgent, detect_divergence
from pcmeta.backend.executors import detect_executor
from pcmeta.backend.prng import Stream, derive_key
from pcmeta.evaluation.generalization import BAYES_AGENT_NAME
from pcmeta.evaluation.returns import get_eval_batch_size
from pcmeta.protocols import Agent, HasPosteriorSampling, History, implements_protocol
from pcmeta.storage.runs import Run
from pcmeta.tasks import Task
from pcmeta.utils.progress import track_stage
from pcmeta.utils.pytrees import stack_trees

POSTERIOR_SAMPLING_NAME = "posterior sampling"
_MIN_ROLLOUT_COUNT = 2000


@track_stage("evaluating the return in each episode")
def tabulate_episode_returns(run: Run) -> pd.DataFrame:
    """Evaluate the latest weights of `run` on its tasks of several episodes.

    Returns:
        A row for each `task`, `agent`, `seed` and `episode` (from 1), with the mean `total_return`
        and its `sem`. The Bayes agent and posterior sampling have rows with no seed, where they
        are known. The table is empty if every task has one episode.
    """
    tables = []
    for name in run.config.tasks:
        task = run.task(name)
        if task.env.episode_count == 1:
            continue
        for condition in run.config.conditions:
            if condition.task == name and run.get_saved_updates(condition) is not None:
                table = compute_episode_returns(task, run.agent(name, condition.agent), run.seeds)
                tables.append(table.assign(task=name, agent=condition.agent))
        for agent_name, agent in _make_baselines(task).items():
            table = compute_episode_returns(task, stack_trees([agent]), run.seeds[:1])
            tables.append(table.assign(task=name, agent=agent_name, seed=np.nan))
    columns = ["task", "agent", "seed", "episode", "total_return", "sem"]
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)
    return table[columns].astype({"seed": "Int64"})


def compute_episode_returns(
    task: Task, agents: Agent, seeds: Int[np.ndarray, " seeds"]
) -> pd.DataFrame:
    """Estimate the undiscounted return in each episode of `task`, from sampled rewards.

    Args:
        task: A task of several episodes.
        agents: The agents, stacked so that each leaf has a leading seed axis.
        seeds: The seed of each agent's rollouts.

    Returns:
        The columns `seed`, `episode`, `total_return` and `sem`. The last two are NaN for an agent
        whose training diverged.
    """
    executor = detect_executor()
    batch_count = math.ceil(_MIN_ROLLOUT_COUNT / get_eval_batch_size(task.horizon))
    batches = [
        executor.map(_sample_episode_returns, (task, batch_index), (agents, seeds))
        for batch_index in range(batch_count)
    ]
    returns = np.concatenate(batches, -1, dtype=float)  # [seeds, episodes, rollouts]
    if isinstance(agents, LearnedAgent):
        returns[detect_divergence(agents)] = np.nan
    episodes = range(1, task.env.episode_count + 1)
    index = pd.MultiIndex.from_product([seeds, episodes], names=["seed", "episode"])
    columns = {"total_return": returns.mean(2).ravel(), "sem": scipy.stats.sem(returns, 2).ravel()}
    return pd.DataFrame(columns, index).reset_index()


def sum_rewards_by_episode(history: History, episode_count: int) -> Float[Array, "count rollouts"]:
    """Split each rollout of `history` at its episode-start flags, and sum each part's rewards."""
    episode_indices = (history.observations[..., -1] > 0).cumsum(0) - 1

    def sum_rollout(rewards: Array, indices: Array) -> Array:
        return jax.ops.segment_sum(rewards, indices, episode_count)

    return jax.vmap(sum_rollout, in_axes=1, out_axes=1)(history.steps.reward, episode_indices)


def _sample_episode_returns(
    task_and_batch_index: tuple[Task, Array], agent_and_seed: tuple[Agent, Array]
) -> Float[Array, "count rollouts"]:
    (task, batch_index), (agent, seed) = task_and_batch_index, agent_and_seed
    key = derive_key(seed, Stream.EVALUATION, 0, batch_index)
    history, _ = task.play(agent, key, get_eval_batch_size(task.horizon), record_fn=lambda _: ())
    return sum_rewards_by_episode(history, task.env.episode_count)


def _make_baselines(task: Task) -> dict[str, Agent]:
    if not task.has_reference:
        return {}
    baselines: dict[str, Agent] = {BAYES_AGENT_NAME: task.bayes_agent()}
    if implements_protocol(reference := task.bayes, HasPosteriorSampling):
        baselines[POSTERIOR_SAMPLING_NAME] = reference.make_posterior_sampling_agent()
    return baselines
