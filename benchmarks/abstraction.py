"""Time one family's transfer study against a NumPy loop over partitions, and time bisimulation.

    python -m benchmarks.abstraction [--family random] [--sample 300]

The study is timed whole, compilation included. The loop scores one partition on one task at a time,
so it is timed on a random sample of such pairs and extrapolated to all of them.
"""

import dataclasses
import sys
import time
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from benchmarks.partition_loop import LoopScorer
from pcmeta.abstraction.bisimulation import bisimulation
from pcmeta.abstraction.config import PartitionScoringConfig
from pcmeta.abstraction.families import TASK_FAMILIES
from pcmeta.abstraction.mdp import MDP
from pcmeta.abstraction.partitions import enumerate_partitions, labels_to_partition
from pcmeta.abstraction.transfer import transfer_study
from pcmeta.backend.executors import detect_executor
from pcmeta.cli import run_with_error_handling
from pcmeta.cli.abstraction import MDPFamilyName
from pcmeta.cli.parsing import parse_options
from pcmeta.config.validation import validate_number

_ACTION_COUNT = 3
_BRANCH_COUNT = 3  # successor blocks of each block and action


@dataclasses.dataclass(frozen=True)
class AbstractionBenchmarkOptions:
    """Time the transfer study and bisimulation."""

    family: MDPFamilyName = "random"
    sample: int = 300
    """The number of (partition, task) pairs on which the loop is timed."""

    def __post_init__(self) -> None:
        validate_number("sample", self.sample, int, 1)


def make_planted_mdp(states: int, blocks: int, seed: int = 0) -> tuple[MDP, np.ndarray]:
    """Return a sparse MDP whose bisimulation is a random partition, and that partition.

    Rewards take only two values, so recovering the partition needs the transitions too.

    Args:
        states: The number of states, a multiple of `blocks`.
        blocks: The number of equally large blocks in the partition.
        seed: The seed of the random generator.
    """
    rng = np.random.default_rng(seed)
    block_size = states // blocks
    members = rng.permutation(states).reshape(blocks, block_size)
    block_of_state = members.ravel().argsort() // block_size
    transitions = []
    for _ in range(_ACTION_COUNT):
        next_blocks = rng.integers(blocks, size=(blocks, _BRANCH_COUNT))[block_of_state]
        branch_probabilities = rng.dirichlet(np.ones(_BRANCH_COUNT), blocks)[block_of_state]
        # Each state splits each branch at random between two members of the next block.
        split = rng.random((states, _BRANCH_COUNT))
        member_indices = rng.integers(block_size, size=(states, 2 * _BRANCH_COUNT))
        next_states = members[np.tile(next_blocks, 2), member_indices].ravel()
        entries = np.hstack([branch_probabilities * split, branch_probabilities * (1 - split)])
        rows = np.repeat(np.arange(states), 2 * _BRANCH_COUNT)
        matrix = sparse.csr_array((entries.ravel(), (rows, next_states)), (states, states))
        transitions.append(matrix)
    rewards = np.tile(block_of_state % 2, (_ACTION_COUNT, 1))
    return MDP(transitions, rewards), labels_to_partition(block_of_state)


def time_transfer(options: AbstractionBenchmarkOptions, scoring: PartitionScoringConfig) -> None:
    """Print the time of the transfer study under `scoring`, and the NumPy loop's."""
    tasks = TASK_FAMILIES[options.family]()
    start = time.perf_counter()
    transfer_study(tasks, scoring).table()
    study_seconds = time.perf_counter() - start

    rng = np.random.default_rng(0)
    partitions = enumerate_partitions(tasks[0].state_count)
    scorers = [LoopScorer(task, scoring) for task in tasks]
    start = time.perf_counter()
    for partition in rng.choice(partitions, options.sample):
        scorers[rng.integers(len(scorers))](partition, rng)
    pair_seconds = (time.perf_counter() - start) / options.sample
    loop_seconds = pair_seconds * len(partitions) * len(tasks)
    print(
        f"{options.family}, {'sampled' if scoring.sampled else 'exact'}: "
        f"study {study_seconds:.1f} s; loop {1e3 * pair_seconds:.2f} ms a pair, "
        f"{loop_seconds:,.0f} s in all; ratio {loop_seconds / study_seconds:,.0f}"
    )


def time_bisimulation(state_count: int) -> None:
    """Print the time to recover the partition of a planted MDP of `state_count` states."""
    mdp, expected = make_planted_mdp(state_count, blocks=state_count // 100)
    start = time.perf_counter()
    partition = bisimulation(mdp)
    print(
        f"bisimulation of {state_count:,} states: {time.perf_counter() - start:.1f} s; "
        f"planted partition recovered: {np.array_equal(partition, expected)}"
    )


def run_benchmark(args: Sequence[str]) -> None:
    """Run the benchmark with the command-line arguments `args`."""
    options = parse_options(AbstractionBenchmarkOptions, args, "python -m benchmarks.abstraction")
    print(detect_executor())
    for sampled in (True, False):
        time_transfer(options, PartitionScoringConfig(sampled))
    for state_count in (100_000, 1_000_000):
        time_bisimulation(state_count)


if __name__ == "__main__":
    run_with_error_handling(run_benchmark, sys.argv[1:])
