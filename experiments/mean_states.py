"""D_o from the Bayes agent to a trained agent on `oracle`, computed without a mapper.

An ideal mapper outputs the mean of the agent's states that share a Bayes state. This script
computes that mean exactly, and evaluates the agent's policy at it.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import tyro

import pcmeta
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.parsing import parse_options
from pcmeta.protocols import Experience

EPISODE_COUNT = 300  # enough to contain every target arm


@dataclass(frozen=True)
class MeanStatesOptions:
    """Print, for each seed, how an agent acts at its mean state once the target arm is known."""

    run: tyro.conf.Positional[Path]
    """An output directory of pcmeta sweep that has the task oracle."""


def evaluate_mean_states(run: pcmeta.Run, task: str = "oracle") -> pd.DataFrame:
    """Evaluate each agent's policy at its mean state for each target arm.

    The Bayes agent pulls the oracle arm at step 0, and the target arm at every later step. So its
    state is the same at all later steps, whereas a trained agent's state varies.

    Args:
        run: A finished run.
        task: The name of the run's oracle bandit.

    Returns:
        One row for each agent and seed. `d_o` is the return that the mean states lose.
        `min_probability_at_mean` and `min_probability_at_visited` are the lowest probability of the
        target arm at the mean states and at the visited ones. `variance_fraction_at_step_1` is the
        part of the states' variance around their means that is due to step 1.
    """
    episodes = pcmeta.collect_states(run, task, player="bayes", episodes=EPISODE_COUNT)
    target_arms, episode_indices = np.unique(episodes.action[1], return_index=True)
    target_indices = np.arange(len(target_arms))
    prior_rewards, rewards_by_target = _compute_expected_rewards(
        run.task(task).bayes, episodes, episode_indices
    )
    oracle_reward = prior_rewards[episodes.action[0, 0]]
    later_discount_sum = (run.task(task).gamma ** np.arange(1, len(episodes.action))).sum()
    rows = []
    for agent_name, views in episodes.states.items():
        for seed, states in zip(episodes.seeds, views["paper"], strict=True):
            agent = run.agent(task, agent_name, seed)
            visited_states = states[1:, episode_indices]  # (time, targets, features)
            mean_states = visited_states.mean(0)
            first_policy = _compute_action_probabilities(agent, states[0, 0])
            mean_policy = _compute_action_probabilities(agent, mean_states)
            visited_policy = _compute_action_probabilities(agent, visited_states)
            target_probability_at_mean = mean_policy[target_indices, target_arms]
            target_probability_at_visited = visited_policy[:, target_indices, target_arms]
            first_loss = oracle_reward - first_policy @ prior_rewards
            later_loss = rewards_by_target.max() - np.vecdot(mean_policy, rewards_by_target)
            squared_deviations = ((visited_states - mean_states) ** 2).sum((1, 2))
            rows.append(
                {
                    "agent": agent_name,
                    "seed": seed,
                    "d_o": np.abs(first_loss + later_discount_sum * later_loss).mean(),
                    "min_probability_at_mean": target_probability_at_mean.min(),
                    "min_probability_at_visited": target_probability_at_visited.min(),
                    "variance_fraction_at_step_1": squared_deviations[0] / squared_deviations.sum(),
                }
            )
    return pd.DataFrame(rows).sort_values(["agent", "d_o"])


def _compute_expected_rewards(
    reference: Any, episodes: Any, episode_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each arm's expected reward under the prior, and after step 0 of each given episode."""
    prior = reference.initial_state(episodes.first_observation[0])
    first_steps = Experience(
        action=episodes.action[0, episode_indices],
        reward=episodes.reward[0, episode_indices],
        observation=episodes.observation[0, episode_indices],
    )
    posteriors = jax.vmap(lambda step: reference.update(prior, step))(first_steps)
    posterior_rewards = jax.vmap(lambda belief: reference.expected_rewards(belief))(posteriors)
    prior_rewards = reference.expected_rewards(prior)
    return np.asarray(prior_rewards, float), np.asarray(posterior_rewards, float)


def _compute_action_probabilities(agent: Any, vectors: np.ndarray) -> np.ndarray:
    """Apply the agent's policy to `vectors` of its view `paper`, with any leading axes."""
    view = agent.views()["paper"]
    policy = view.policy or (lambda vector, step: agent.policy(view.write(vector, step)))
    batched_policy = jnp.vectorize(lambda vector: policy(vector, 1).probs, signature="(n)->(m)")
    return np.asarray(batched_policy(vectors))


def run_command(args: Sequence[str]) -> None:
    """Print the table for the run that the command-line arguments `args` name."""
    options = parse_options(MeanStatesOptions, args, "python -m experiments.mean_states")
    table = evaluate_mean_states(pcmeta.Run(options.run))
    print(table.to_string(index=False, float_format="%.3f"))


if __name__ == "__main__":
    run_with_error_handling(run_command, sys.argv[1:])
