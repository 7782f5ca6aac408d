"""Transfer of reward-predictive and reward-maximizing partitions between tasks (Fig. 2).

Each task in turn is the source. The partitions with the best score on it are applied to all other
tasks. Only the partition transfers: each target MDP is compressed and solved again.
"""

import math
import reprlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy import stats

from pcmeta.abstraction.config import (
    DEFAULT_SCORING_CONFIG,
    DEFAULT_TOP_FRACTION,
    PartitionScoringConfig,
    validate_top_fraction,
)
from pcmeta.abstraction.mdp import MDP
from pcmeta.abstraction.partitions import check_task_family, count_blocks, enumerate_partitions
from pcmeta.abstraction.scores import PartitionScores, Scorer
from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input

PerPartition = Float[np.ndarray, " partitions"]

# With fewer source tasks, the jackknife variance is too unreliable for a test.
MIN_SOURCE_COUNT = 6
_SELECTION_RULES = ("reward", "error", "size_matched", "size_matched_to_reward", "all")
# The alternative hypothesis that each row of the table tests: the first mean exceeds the second.
_HYPOTHESES = {
    "reward": ("error", "reward"),
    "error": ("error", "reward"),
    "size_matched": ("error", "size_matched"),
}


class PartitionGroup(NamedTuple):
    """The partitions that one rule selects.

    Attributes:
        weights: Each partition's probability of being selected. They sum to the group's size.
        transfer_rewards: Each partition's mean total reward on the other tasks, when selected.
        jackknife_means: For each task, `mean()` with that task excluded as source and as target.
            It is NaN where no pair of tasks remains.
    """

    weights: PerPartition
    transfer_rewards: PerPartition
    jackknife_means: Float[np.ndarray, " tasks"]

    def mean(self) -> float:
        """Return the weighted mean of `transfer_rewards`."""
        return float(np.average(self.transfer_rewards, weights=self.weights))

    def std(self) -> float:
        """Return the weighted sample standard deviation of `transfer_rewards`."""
        sum_of_squares = self.weights @ (self.transfer_rewards - self.mean()) ** 2
        return math.sqrt(sum_of_squares / (self.weights.sum() - 1))


class TransferResult(NamedTuple):
    """The result of `transfer_study`.

    Attributes:
        groups: The selected partitions, by rule. "reward" and "error" are the best by those scores.
            "size_matched" and "size_matched_to_reward" are random partitions with the block counts
            of "error" and of "reward". "all" is every partition.
        block_counts: The number of blocks in each partition.
        tolerance: Differences in total reward below this are rounding errors.
        source_count: The number of source tasks.
    """

    groups: dict[str, PartitionGroup]
    block_counts: Int[np.ndarray, " partitions"]
    tolerance: float
    source_count: int

    def compute_p_value(self, higher: str, lower: str) -> float:
        """Test, one-sided, whether group `higher` has a greater mean than group `lower`.

        The sampling unit is the task. Each task is both a source and a target, so pairs of tasks
        are dependent, and the standard error is a jackknife estimate over tasks.

        Returns:
            The p-value of a t-test, or NaN for fewer than `MIN_SOURCE_COUNT` source tasks.
        """
        if self.source_count < MIN_SOURCE_COUNT:
            return math.nan
        higher_group, lower_group = self.groups[higher], self.groups[lower]
        difference = higher_group.mean() - lower_group.mean()
        if abs(difference) <= self.tolerance:
            difference = 0.0
        replicates = higher_group.jackknife_means - lower_group.jackknife_means
        standard_error = max(math.sqrt(len(replicates) - 1) * replicates.std(), self.tolerance)
        return float(stats.t.sf(difference / standard_error, self.source_count - 1))

    def compute_size_explained_fraction(self) -> float:
        """Return the fraction of the gap between "error" and "reward" that block counts explain.

        That is the gap between their size-matched controls, over their own. It is NaN if their own
        gap is zero.
        """
        means = {rule: group.mean() for rule, group in self.groups.items()}
        gap = means["error"] - means["reward"]
        control_gap = means["size_matched"] - means["size_matched_to_reward"]
        return control_gap / gap if abs(gap) > self.tolerance else math.nan

    def table(self) -> pd.DataFrame:
        """Compare the groups, as in transfer.csv.

        Returns:
            One row for each of "reward", "error" and "size_matched", with its mean reward on the
            other tasks and a one-sided p-value, which is NaN for fewer than 6 source tasks.
        """
        return pd.DataFrame(
            {
                "selected_by": rule,
                "transfer_reward": self.groups[rule].mean(),
                "p_value": self.compute_p_value(*hypothesis),
                "hypothesis": " > ".join(hypothesis),
                "std": self.groups[rule].std(),
                "blocks": np.average(self.block_counts, weights=self.groups[rule].weights),
                "all_partitions": self.groups["all"].mean(),
                "explained_by_size": self.compute_size_explained_fraction(),
            }
            for rule, hypothesis in _HYPOTHESES.items()
        )


def transfer_study(
    tasks: Sequence[MDP],
    scoring: PartitionScoringConfig = DEFAULT_SCORING_CONFIG,
    *,
    top: float = DEFAULT_TOP_FRACTION,
    sources: Collection[int] | None = None,
    partitions: ArrayLike | None = None,
    seed: int = 0,
    on_task: Callable[[], object] = lambda: None,
) -> TransferResult:
    """Select the best partitions on each source task, and average their rewards on the other tasks.

    This is Fig. 2 of Lehnert, Littman and Frank. Memory does not grow with the number of tasks:
    scores are written to a temporary file, at 16 bytes for each partition and task.

    Args:
        tasks: Two or more MDPs with the same number of states, at most 12.
        scoring: The horizon, and whether scores are exact or sampled.
        top: The fraction of the partitions to select.
        sources: The indices of the tasks to select on. By default all.
        partitions: The candidates, as block indices [partitions, states]. By default all.
        seed: The seed of the episodes, if scoring is sampled.
        on_task: Called after each task is scored.

    Returns:
        The groups selected by reward, by prediction error and at random. Its `table()` compares
        them.
    """
    check_task_family(tasks)
    top = validate_top_fraction(top)
    seed = validate_number("seed", seed, int, 0)
    sources = range(len(tasks)) if sources is None else set(sources)
    check_input(
        sources and all(source in range(len(tasks)) for source in sources),
        f"sources must be one or more task indices from 0 to {len(tasks) - 1}, "
        f"not {reprlib.repr(list(sources))}",
    )
    if partitions is None:
        partitions = enumerate_partitions(tasks[0].state_count)
    scorer = Scorer(partitions, scoring)
    partition_count = scorer.partition_count
    check_input(
        partition_count >= 2, f"transfer needs at least 2 partitions, not {partition_count}"
    )
    block_counts = count_blocks(np.asarray(partitions))
    # Rounding first, because 0.07 × 100 exceeds 7 in floating point.
    selected_count = max(2, math.ceil(round(top * partition_count, 6)))

    def select_partitions(
        index: int, scores: PartitionScores
    ) -> Float[np.ndarray, "rules partitions"]:
        """Return each rule's weights on task `index`, which are 0 unless it is a source."""
        if index not in sources:
            return np.zeros((len(_SELECTION_RULES), partition_count))
        tolerances = scorer.compute_tie_tolerances(tasks[index])
        by_reward = select_lowest(-scores.total_reward, selected_count, tolerances.total_reward)
        by_error = select_lowest(scores.error, selected_count, tolerances.error)
        controls = [match_block_counts(weights, block_counts) for weights in (by_error, by_reward)]
        return np.stack([by_reward, by_error, *controls, np.ones(partition_count)])

    with tempfile.TemporaryFile() as score_file:
        for index, task in enumerate(tasks):
            np.save(score_file, scorer(task, seed * len(tasks) + index))
            on_task()

        def read_selections() -> Iterator[_Selection]:
            score_file.seek(0)
            for index in range(len(tasks)):
                scores = PartitionScores(*np.load(score_file))
                yield _Selection(select_partitions(index, scores), scores.total_reward)

        groups = _summarize_groups(read_selections, len(tasks), len(sources))
    tolerance = max(scorer.compute_tie_tolerances(task).total_reward for task in tasks)
    return TransferResult(groups, block_counts, tolerance, len(sources))


def select_lowest(scores: PerPartition, count: int, tolerance: float) -> PerPartition:
    """Return each partition's probability of being among the `count` lowest `scores`.

    Scores within `tolerance` of the cutoff are tied, and ties are broken uniformly at random.
    """
    cutoff = np.partition(scores, count - 1)[count - 1]
    is_below = scores < cutoff - tolerance
    is_tied = ~is_below & (scores <= cutoff + tolerance)
    return is_below + is_tied * (count - is_below.sum()) / is_tied.sum()


def match_block_counts(
    weights: PerPartition, block_counts: Int[np.ndarray, " partitions"]
) -> PerPartition:
    """Redistribute `weights` uniformly among the partitions with equal `block_counts`."""
    total_weights = np.bincount(block_counts, weights)
    return total_weights[block_counts] / np.bincount(block_counts)[block_counts]


class _Selection(NamedTuple):
    """Each rule's weights on one task, and each partition's total reward on that task."""

    weights: Float[np.ndarray, "rules partitions"]
    rewards: PerPartition


def _summarize_groups(
    read_selections: Callable[[], Iterator[_Selection]], task_count: int, source_count: int
) -> dict[str, PartitionGroup]:
    """Average over all pairs of a source and another task, in two passes over the tasks."""
    # A sum over the other tasks is the sum over all tasks minus the source's own term.
    weight_sum: Any = 0.0
    reward_sum: Any = 0.0
    source_reward_sum: Any = 0.0
    for weights, rewards in read_selections():
        weight_sum += weights
        reward_sum += rewards
        source_reward_sum += weights * rewards
    mean_on_source = source_reward_sum / np.where(weight_sum > 0, weight_sum, 1)
    transfer_rewards = (reward_sum - mean_on_source) / (task_count - 1)

    total_reward = weight_sum @ reward_sum - source_reward_sum.sum(1)
    jackknife_means = np.full((len(_SELECTION_RULES), task_count), np.nan)
    for index, (weights, rewards) in enumerate(read_selections()):
        as_source = weights @ (reward_sum - rewards)
        as_target = (weight_sum - weights) @ rewards
        remaining_weight = (weight_sum - weights).sum(1) * (task_count - 2)
        if remaining_weight.all():
            jackknife_means[:, index] = (total_reward - as_source - as_target) / remaining_weight
    mean_weights = weight_sum / source_count
    return {
        rule: PartitionGroup(mean_weights[index], transfer_rewards[index], jackknife_means[index])
        for index, rule in enumerate(_SELECTION_RULES)
    }
