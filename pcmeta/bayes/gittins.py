"""The Gittins index policy: the paper's reference, which is optimal for an infinite horizon.

See Gittins (1979), "Bandit processes and dynamic allocation indices".
"""

import functools
import math
from typing import Self

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from pcmeta.backend.prng import Stream, derive_key
from pcmeta.bayes.bernoulli import (
    ArmIndexFunction,
    can_plan_exactly,
    compute_uniform_return,
    run_backward_induction,
)
from pcmeta.bayes.counts import ArmCounts, CountTracker, compute_posterior_mean
from pcmeta.envs.actions import make_uniform_policy
from pcmeta.envs.bernoulli import BernoulliBandit
from pcmeta.envs.rollout import collect_episodes, vmap_over_steps
from pcmeta.protocols import StepIndex

# The lookahead depth that an index needs grows as 1 / (1 − γ), and the index is undefined at γ = 1.
MAX_GAMMA = 0.99
_CALIBRATION_INTERVALS = 1024
# The size of the Monte Carlo estimate of the policy's return.
_SAMPLE_BUDGET = 50_000_000  # episodes × steps × arms
_EPISODES_PER_BATCH = 256
_MIN_BATCH_COUNT = 8


def compute_gittins_indices(
    bandit: BernoulliBandit, horizon: int, gamma: float
) -> Float[np.ndarray, "successes failures"]:
    """Compute Gittins indices by the calibration method, to an accuracy of about 1e-4.

    An arm's index is the constant reward λ at which continuing to pull it has the same value as
    retiring with λ on every step. The advantage of continuing is
    W(s, f) = p − λ + γ E max(W(s′, f′), 0), where p is the posterior mean. One backward pass solves
    this for a grid of λ, and each index is interpolated where W changes sign.

    Args:
        bandit: The arms' Beta prior.
        horizon: Indices are computed for every arm with fewer pulls than this.
        gamma: The discount γ. A value above `MAX_GAMMA` is replaced by that.

    Returns:
        The index by successes and failures, [horizon, horizon].
    """
    gamma = min(gamma, MAX_GAMMA)
    retirement_rewards = np.linspace(0, 1, _CALIBRATION_INTERVALS + 1)
    depth = horizon + math.ceil(4 / (1 - gamma))
    indices = np.zeros((horizon, horizon))
    # Beyond the lookahead depth, the arm's mean is treated as known.
    successes = np.arange(depth + 1)
    means = compute_posterior_mean(bandit, successes, depth - successes)[:, None]
    advantages = (means - retirement_rewards) / (1 - gamma)
    for pulls in reversed(range(depth)):
        successes = np.arange(pulls + 1)
        means = compute_posterior_mean(bandit, successes, pulls - successes)[:, None]
        next_values = gamma * np.maximum(advantages, 0)
        advantages = (
            means * (1 + np.diff(next_values, axis=0)) + next_values[:-1] - retirement_rewards
        )
        if pulls < horizon:
            last_positive = (advantages > 0).sum(1) - 1
            left = advantages[successes, last_positive]
            right = advantages[successes, last_positive + 1]
            root = last_positive + left / (left - right)
            indices[successes, pulls - successes] = root / _CALIBRATION_INTERVALS
    return indices


class GittinsAgent(CountTracker):
    """The agent that pulls the arm with the highest Gittins index, and breaks ties uniformly.

    It is the paper's reference agent for `bernoulli`. Use `plan` to construct it.

    Args:
        bandit: The number of arms and their Beta prior.
        indices: The index of an arm, by its successes and its failures.
    """

    indices: Float[np.ndarray, "successes failures"]

    @classmethod
    def plan(cls, horizon: int, gamma: float, bandit: BernoulliBandit = BernoulliBandit()) -> Self:
        """Compute the index of every count that an episode can reach.

        An arm's index is max_τ E[Σ_{t<τ} γ^t r_t] / E[Σ_{t<τ} γ^t] over stopping times τ ≥ 1. The
        policy is optimal for an infinite horizon, and slightly suboptimal for `horizon` steps.

        Args:
            horizon: The maximum number of pulls in an episode.
            gamma: The discount γ. Above 0.99, the indices are those of 0.99.
            bandit: The number of arms and their Beta prior.

        Returns:
            An agent that `evaluate` and `compare_states` accept.
        """
        return cls(bandit, compute_gittins_indices(bandit, horizon, gamma))

    def gaps(self, belief: ArmCounts, step: StepIndex | None = None) -> Array:
        """Return the highest index at `belief` minus each arm's index. `step` is unused."""
        pulls, successes = belief.T
        arm_indices = jnp.asarray(self.indices)[successes, pulls - successes]
        return arm_indices.max() - arm_indices

    def policy(self, state: ArmCounts) -> distrax.Categorical:
        """Return the uniform distribution over the arms with the highest index at `state`."""
        return make_uniform_policy(self.gaps(state) == 0)


class GittinsReference(GittinsAgent):
    """The reference of a Bernoulli bandit that is too large for an exact plan.

    Attributes:
        value: A Monte Carlo estimate of the Gittins policy's return.
        value_sem: The standard error of `value`.
        random: The return of the uniform policy.
    """

    value: float = struct.field(pytree_node=False)
    value_sem: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)

    optimal = False

    @classmethod
    @jax.enable_x64(False)  # so that the estimate does not depend on the caller's precision
    def plan(cls, horizon: int, gamma: float, bandit: BernoulliBandit = BernoulliBandit()) -> Self:
        """Compute the indices as `GittinsAgent.plan` does, and simulate their policy."""
        agent = GittinsAgent.plan(horizon, gamma, bandit)
        batch_cost = _EPISODES_PER_BATCH * horizon * bandit.arms
        batch_count = max(_SAMPLE_BUDGET // batch_cost, _MIN_BATCH_COUNT)
        keys = jax.random.split(derive_key(0, Stream.REFERENCE), batch_count)
        returns = np.float64(_sample_returns(agent, keys, horizon, gamma)).ravel()
        return cls(
            bandit,
            agent.indices,
            value=float(returns.mean()),
            value_sem=float(scipy.stats.sem(returns)),
            random=compute_uniform_return(bandit, horizon, gamma),
        )


@jax.jit(static_argnames="horizon")
def _sample_returns(
    agent: GittinsAgent, keys: Shaped[Array, "batches ..."], horizon: int, gamma: float
) -> Float[Array, "batches episodes"]:
    """Sample returns, with each reward replaced by its posterior mean to reduce the variance."""

    def sample_batch(key: PRNGKeyArray) -> Array:
        history, beliefs = collect_episodes(agent, agent.bandit, key, horizon, _EPISODES_PER_BATCH)
        get_means = vmap_over_steps(lambda belief, arm: agent.expected_rewards(belief)[arm])
        return gamma ** jnp.arange(horizon) @ get_means(beliefs, history.steps.action)

    return jax.lax.map(sample_batch, keys)


def compute_index_policy_returns(
    bandit: BernoulliBandit, horizon: int, gamma: float
) -> dict[str, float]:
    """Compute the exact returns of the Gittins and the greedy policy.

    Args:
        bandit: The number of arms and their Beta prior.
        horizon: The number of pulls in an episode.
        gamma: The discount γ.

    Returns:
        The returns by the keys `gittins` and `greedy`. Empty unless `can_plan_exactly` holds.
    """
    if not can_plan_exactly(bandit.arms, horizon):
        return {}
    indices = compute_gittins_indices(bandit, horizon, gamma)
    index_functions: dict[str, ArmIndexFunction] = {
        "gittins": lambda successes, failures: indices[successes, failures],
        "greedy": functools.partial(compute_posterior_mean, bandit),
    }
    return {
        name: run_backward_induction(bandit, horizon, gamma, index_function).value
        for name, index_function in index_functions.items()
    }
