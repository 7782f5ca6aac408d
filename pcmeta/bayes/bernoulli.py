"""The exact plan of the Bernoulli bandit, by backward induction over its Bayes-adaptive MDP.

A state is the list (s_1, f_1, …, s_K, f_K) of each arm's successes and failures. It is represented
by its cumulative sums c_1 ≤ … ≤ c_2K, the last of which is the timestep. Its *rank*,
Σ_i C(c_i + i − 1, i), is its index in the combinatorial number system. Ranks are contiguous, and
sorted by timestep.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from pcmeta.bayes import compute_gaps, sum_discounts
from pcmeta.bayes.counts import ArmCounts, CountTracker, compute_posterior_mean
from pcmeta.envs.bernoulli import BernoulliBandit
from pcmeta.protocols import StepIndex

MAX_PLAN_ENTRIES = 140_000_000  # states × arms, which is 1.1 GB
# Backward induction needs about this many temporary arrays with the size of one timestep's table.
_TEMPORARY_ARRAY_COUNT = 12

# Maps arrays of successes and failures to each arm's index. An index policy pulls the highest.
ArmIndexFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class InductionResult(NamedTuple):
    """The result of `run_backward_induction`.

    Attributes:
        value: The return from the initial state.
        table: For each state in rank order, V for an optimal arm and the advantage Q − V for any
            other. V is positive and the advantage negative, so one table holds both. It is empty
            for an index policy.
    """

    value: float
    table: Float[np.ndarray, "states arms"]


def can_plan_exactly(arms: int, horizon: int) -> bool:
    """Return whether the plan for `arms` and `horizon` and its temporaries fit in the limit."""
    state_count = math.comb(horizon + 2 * arms - 1, 2 * arms)
    last_step_state_count = math.comb(horizon + 2 * arms - 2, 2 * arms - 1)
    row_count = max(state_count, _TEMPORARY_ARRAY_COUNT * last_step_state_count)
    return row_count * arms <= MAX_PLAN_ENTRIES


def _compute_rank_offsets(arms: int, horizon: int) -> Int[np.ndarray, "sums values"]:
    """Return the term that c_i contributes to the rank, for each i and each c_i ≤ `horizon`."""
    return np.array(
        [[math.comb(c + i, i + 1) for c in range(horizon + 1)] for i in range(2 * arms)]
    )


def _enumerate_states(rank_offsets: np.ndarray, horizon: int) -> Int[np.ndarray, "sums states"]:
    """Return the cumulative sums of the last timestep's states in rank order, without c_2K.

    The states of each earlier timestep are a prefix of the result.
    """
    sum_values = np.arange(horizon, dtype=np.int32)
    sums = sum_values[None]
    for offsets in rank_offsets[:-2]:
        prefix_lengths = offsets[1:]  # how many shorter states can precede each value of the sum
        columns = np.concatenate([np.arange(length) for length in prefix_lengths])
        sums = np.vstack([sums[:, columns], np.repeat(sum_values, prefix_lengths)])
    return sums


def _compute_successor_indices(
    rank_offsets: np.ndarray, cumulative_sums: np.ndarray
) -> Int[np.ndarray, "counts states"]:
    """Return each state's index within the next timestep, after incrementing each count."""
    # Incrementing count i increments the cumulative sums from i on.
    increments = np.take_along_axis(np.diff(rank_offsets[:-1]), cumulative_sums, 1)
    increments = np.vstack([increments, np.zeros_like(increments[0])])
    return np.arange(cumulative_sums.shape[1]) + np.cumsum(increments[::-1], 0)[::-1]


def run_backward_induction(
    bandit: BernoulliBandit,
    horizon: int,
    gamma: float,
    index_function: ArmIndexFunction | None = None,
) -> InductionResult:
    """Compute the exact return of the optimal policy, or of an index policy.

    Q_t(b, a) = p_a (1 + γ V_{t+1}(b + success_a)) + (1 − p_a) γ V_{t+1}(b + failure_a), with
    V_horizon = 0, where p_a is the arm's posterior mean.

    Args:
        bandit: The number of arms and their Beta prior.
        horizon: The number of pulls in an episode.
        gamma: The discount γ.
        index_function: If given, V is the value of the policy that pulls the arm with the highest
            index and breaks ties uniformly. Otherwise V = max_a Q.

    Returns:
        V_0 and, for the optimal policy, the table of every state's values.
    """
    rank_offsets = _compute_rank_offsets(bandit.arms, horizon)
    cumulative_sums = _enumerate_states(rank_offsets, horizon)
    successor_indices = _compute_successor_indices(rank_offsets, cumulative_sums)

    table = np.empty((0 if index_function else rank_offsets[-1, -1], bandit.arms))
    discounted_values = np.zeros(successor_indices.max() + 1)
    for step in reversed(range(horizon)):
        start, stop = rank_offsets[-1, step : step + 2]
        counts = np.diff(cumulative_sums[:, : stop - start], axis=0, prepend=0, append=step)
        successes, failures = counts[0::2], counts[1::2]
        next_values = discounted_values[successor_indices[:, : stop - start]]
        means = compute_posterior_mean(bandit, successes, failures)
        action_values = means * (1 + next_values[0::2]) + (1 - means) * next_values[1::2]
        if index_function is None:
            values, gaps = action_values.max(0), compute_gaps(action_values.T)
            table[start:stop] = np.where(gaps > 0, -gaps, values[:, None])
        else:
            is_highest = compute_gaps(index_function(successes, failures).T).T == 0
            values = np.average(action_values, 0, weights=is_highest)
        discounted_values = gamma * values
    return InductionResult(float(values[0]), table)


def compute_uniform_return(bandit: BernoulliBandit, horizon: int, gamma: float) -> float:
    """Return the return of `horizon` uniformly random pulls of `bandit` at discount `gamma`."""
    return compute_posterior_mean(bandit, 0, 0) * sum_discounts(horizon, gamma)


class BernoulliBayes(CountTracker):
    """The Bayes reference of a `BernoulliBandit` for which `can_plan_exactly` holds.

    A belief is an integer array [arms, 2] of each arm's pulls and successes. Use `plan` to
    construct the reference.

    Attributes:
        bandit: The number of arms and their Beta prior.
        table: For each belief in rank order, V for an optimal arm and Q − V for any other.
        rank_offsets: The term that each cumulative sum contributes to a belief's rank.
        value: The Bayes-optimal return.
        random: The return of the uniform policy.
    """

    table: Float[np.ndarray, "states arms"]
    rank_offsets: Int[np.ndarray, "sums values"]
    value: float = struct.field(pytree_node=False)
    random: float = struct.field(pytree_node=False)

    @classmethod
    def plan(cls, horizon: int, gamma: float, bandit: BernoulliBandit = BernoulliBandit()) -> Self:
        """Plan exactly, by backward induction over all counts of successes and failures.

        Args:
            horizon: The number of pulls in an episode.
            gamma: The discount γ.
            bandit: The number of arms and their Beta prior.

        Returns:
            The reference, which holds the values of every reachable belief.
        """
        value, table = run_backward_induction(bandit, horizon, gamma)
        rank_offsets = _compute_rank_offsets(bandit.arms, horizon)[:, :-1].astype(np.int32)
        uniform_return = compute_uniform_return(bandit, horizon, gamma)
        return cls(bandit, table, rank_offsets, value=value, random=uniform_return)

    def gaps(self, belief: ArmCounts, step: StepIndex) -> Array:
        """Return V(b) − Q(b, a) for each arm. `step` is unused: `belief` implies it."""
        return jnp.maximum(-self._get_table_row(belief), 0)

    def belief_value(self, belief: ArmCounts, step: StepIndex) -> Array:
        """Return V(b), the optimal return from `belief` on. `step` is unused."""
        return self._get_table_row(belief).max()

    def _get_table_row(self, belief: ArmCounts) -> Array:
        pulls, successes = belief.T
        cumulative_pulls = jnp.cumsum(pulls)
        sums = jnp.column_stack([cumulative_pulls - pulls + successes, cumulative_pulls]).ravel()
        rank = jnp.asarray(self.rank_offsets)[jnp.arange(len(sums)), sums].sum()
        return jnp.asarray(self.table)[rank]
