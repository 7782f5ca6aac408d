"""Scoring of many partitions of a small MDP, by total reward and by reward prediction error."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from pcmeta.abstraction import chunks
from pcmeta.abstraction.config import DEFAULT_SCORING_CONFIG, PartitionScoringConfig
from pcmeta.abstraction.mdp import MDP
from pcmeta.abstraction.partitions import Partitions, check_scorable, count_blocks
from pcmeta.backend.executors import detect_executor
from pcmeta.errors import check_input
from pcmeta.utils.batching import make_batch_indices

_CHUNK_SIZE = 32  # partitions in one vectorized call of the kernels
_MAX_JOB_SIZE = 64 * _CHUNK_SIZE  # partitions in one unit of the executor's work


class PartitionScores(NamedTuple):
    """The two scores of each partition.

    Attributes:
        total_reward: The undiscounted return, in the true MDP, of the compressed MDP's optimal
            policy.
        error: The compressed MDP's mean squared error in predicting reward sequences, or its mean
            absolute error if scoring is sampled.
    """

    total_reward: Float[np.ndarray, " partitions"]
    error: Float[np.ndarray, " partitions"]


class TieTolerances(NamedTuple):
    """The differences in each of `PartitionScores` below which two partitions tie."""

    total_reward: float
    error: float


class _PartitionBucket(NamedTuple):
    """The partitions, at `indices` among all, that are padded to the same `block_count`."""

    indices: Int[np.ndarray, " partitions"]
    block_count: int
    jobs: Int[np.ndarray, "jobs chunks states chunk"]


class Scorer:
    """Scores a fixed set of partitions on any number of MDPs.

    Args:
        partitions: Block indices from 0, [partitions, states].
        scoring: The horizon, and whether scores are exact or sampled.

    Attributes:
        partition_count: The number of partitions.
        state_count: The number of states.
    """

    def __init__(
        self, partitions: ArrayLike, scoring: PartitionScoringConfig = DEFAULT_SCORING_CONFIG
    ) -> None:
        partitions = np.asarray(partitions)
        check_input(
            partitions.ndim == 2 and partitions.size and partitions.dtype.kind in "iu",
            f"partitions has shape {partitions.shape} and dtype {partitions.dtype}; "
            "expected a non-empty integer array of shape [partitions, states]",
        )
        self.partition_count, self.state_count = partitions.shape
        check_input(
            partitions.min() >= 0 and partitions.max() < self.state_count,
            f"partitions has block indices from {partitions.min()} to {partitions.max()}; "
            f"expected indices from 0 to at most {self.state_count - 1}",
        )
        self.scoring = scoring
        self._buckets = _bucket_partitions(partitions)

    def __call__(self, mdp: MDP, seed: int = 0) -> PartitionScores:
        """Score every partition on one MDP.

        Args:
            mdp: An MDP with as many states as the partitions (at most 12), and at most 16 actions.
            seed: The seed of the episodes, if scoring is sampled.

        Returns:
            Each partition's `total_reward` and `error`.
        """
        check_input(
            mdp.state_count == self.state_count,
            f"mdp has {mdp.state_count} states; expected {self.state_count}, as the partitions",
        )
        check_scorable(mdp)
        scaled_rewards = mdp.rewards / mdp.reward_scale
        arrays = mdp.transitions, scaled_rewards, mdp.start, mdp.discount, mdp.resolution
        dense_mdp = chunks.DenseMDP(*arrays)  # type: ignore[arg-type]
        samples = _sample_episodes(mdp, self.scoring, seed) if self.scoring.sampled else None
        scores = np.empty((2, self.partition_count))
        for bucket in self._buckets:
            score_job = _make_job_function(bucket.block_count, self.scoring.horizon)
            # float64 separates ties from small differences.
            padded = detect_executor().map(score_job, (dense_mdp, samples), bucket.jobs, x64=True)
            scores[:, bucket.indices] = np.reshape(padded, (2, -1))[:, : bucket.indices.size]
        total_reward, error = scores
        return PartitionScores(total_reward * mdp.reward_scale, error * self._get_error_scale(mdp))

    def compute_tie_tolerances(self, mdp: MDP) -> TieTolerances:
        """Return the differences between scores on `mdp` that rounding errors can explain."""
        # A squared error is less sensitive to the input's rounding, and float64's is near 1e-15.
        relative_error = mdp.resolution * (1 if self.scoring.sampled else 1e-3)
        return TieTolerances(
            total_reward=mdp.resolution * mdp.reward_scale * self.scoring.horizon,
            error=relative_error * self._get_error_scale(mdp),
        )

    def _get_error_scale(self, mdp: MDP) -> float:
        return mdp.reward_scale ** (1 if self.scoring.sampled else 2)


def _bucket_partitions(partitions: Partitions) -> list[_PartitionBucket]:
    """Group `partitions` by block count, and lay each group out in jobs of equal size."""
    # The cost is cubic in the padded block count, and most partitions have few blocks. Three
    # buckets save most of it, but cost three compilations, which is too much for a single job.
    quantiles = [0.5, 0.95, 1] if len(partitions) > _MAX_JOB_SIZE else [1]
    block_counts = count_blocks(partitions)
    padded_counts = np.unique(np.quantile(block_counts, quantiles, method="higher"))
    bucket_indices = np.searchsorted(padded_counts, block_counts)
    buckets = []
    for bucket_index, padded_count in enumerate(padded_counts):
        indices = np.flatnonzero(bucket_indices == bucket_index)
        job_count = math.ceil(indices.size / _MAX_JOB_SIZE)
        padded_indices = indices[make_batch_indices(indices.size, job_count * _CHUNK_SIZE)]
        jobs = partitions[padded_indices.reshape(job_count, -1, _CHUNK_SIZE)].swapaxes(2, 3)
        buckets.append(_PartitionBucket(indices, int(padded_count), jobs))
    return buckets


@functools.cache  # The same function object reuses its compiled program.
def _make_job_function(block_count: int, horizon: int) -> Callable:
    def score_job(
        shared: tuple[chunks.DenseMDP, chunks.SampledEpisodes | None],
        partitions: Int[Array, "chunks states chunk"],
    ) -> tuple[Array, Array]:
        mdp, samples = shared

        def score_chunk(chunk: Array) -> tuple[Array, Array]:
            compressed = chunks.compress_mdp(mdp, chunk, block_count)
            policies = chunks.compute_optimal_policies(mdp, compressed)
            if samples is None:
                error = chunks.compute_squared_error(mdp, compressed, horizon)
                return chunks.compute_expected_return(mdp, policies, horizon), error
            error = chunks.estimate_absolute_error(mdp, compressed, samples)
            return chunks.estimate_return(mdp, policies, samples), error

        return jax.lax.map(score_chunk, partitions)

    return score_job


def _sample_episodes(
    mdp: MDP, scoring: PartitionScoringConfig, seed: int
) -> chunks.SampledEpisodes:
    rng = np.random.default_rng(seed)
    shape = scoring.horizon, scoring.episodes
    one_hot_next_states = rng.multinomial(
        1, mdp.transitions, (*shape, mdp.action_count, mdp.state_count)
    )
    return chunks.SampledEpisodes(
        start=jnp.asarray(rng.choice(mdp.state_count, scoring.episodes, p=mdp.start)),
        action=jnp.asarray(rng.integers(mdp.action_count, size=shape)),
        priority=jnp.asarray(1 + rng.random((*shape, mdp.action_count)).argsort()),
        next_state=jnp.asarray(one_hot_next_states.argmax(-1)),
    )
