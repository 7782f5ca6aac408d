import numpy as np
import pytest
from scipy import sparse

from benchmarks.abstraction import make_planted_mdp
from pcmeta.abstraction.bisimulation import bisimulation
from pcmeta.abstraction.families import make_random_tasks
from pcmeta.abstraction.mdp import MDP
from pcmeta.abstraction.partitions import compress, count_blocks, enumerate_partitions
from pcmeta.errors import PcmetaError


def find_bisimulation_by_enumeration(mdp):
    partitions = enumerate_partitions(mdp.state_count)
    state_to_block = mdp.transitions @ np.eye(mdp.state_count)[partitions][:, None]
    differences = np.abs(state_to_block[:, :, :, None] - state_to_block[:, :, None])
    transitions_differ = differences.max((1, 4)) > 1e-9
    rewards_differ = (mdp.rewards[:, :, None] != mdp.rewards[:, None]).any(0)
    share_block = partitions[:, :, None] == partitions[:, None]
    valid = partitions[~(share_block & (transitions_differ | rewards_differ)).any((1, 2))]
    return valid[count_blocks(valid).argmin()]


def test_enumerated_partitions_are_distinct_and_match_bell_numbers():
    counts = [len(enumerate_partitions(state_count)) for state_count in range(1, 8)]
    assert counts == [1, 2, 5, 15, 52, 203, 877]
    partitions = enumerate_partitions(9)
    relations = partitions[:, :, None] == partitions[:, None, :]
    assert len(partitions) == len({relation.tobytes() for relation in relations}) == 21_147
    with pytest.raises(PcmetaError, match="state_count must be from 1 to 12, not 13"):
        enumerate_partitions(13)


def test_partition_refinement_matches_enumeration():
    rng = np.random.default_rng(0)
    block_counts = set()
    for _ in range(300):
        # Coarse probabilities and rewards make nontrivial bisimulations common.
        action_count, denominator = rng.integers(1, 3), rng.integers(1, 4)
        counts = rng.multinomial(denominator, rng.dirichlet(np.full(6, 0.5)), (action_count, 6))
        mdp = MDP(counts / denominator, rng.random((action_count, 6)) < 0.2)
        expected = find_bisimulation_by_enumeration(mdp)
        np.testing.assert_array_equal(bisimulation(mdp), expected)
        block_counts.add(expected.max() + 1)
    assert block_counts == {1, 2, 3, 4, 5, 6}


def test_recovers_planted_partition_of_100_000_states():
    mdp, planted = make_planted_mdp(100_000, 1000)
    np.testing.assert_array_equal(bisimulation(mdp), planted)


def test_chain_refines_to_singleton_blocks():
    shift = sparse.eye_array(300, format="csr")[np.minimum(np.arange(300) + 1, 299)]
    chain = MDP([shift], [np.arange(300) == 299])
    np.testing.assert_array_equal(bisimulation(chain), np.arange(300))


def test_float32_rounding_does_not_split_blocks():
    for mdp in make_random_tasks(5, seed=1):
        jitter = 1 + 1e-7 * np.random.default_rng(0).standard_normal(mdp.transitions.shape)
        rounded = MDP(np.float32(mdp.transitions * jitter), np.float32(mdp.rewards))
        np.testing.assert_array_equal(bisimulation(rounded), bisimulation(mdp))


def test_result_refines_keep_apart():
    cycle = MDP([np.roll(np.eye(4), 1, axis=1)], np.zeros((1, 4)))
    assert bisimulation(cycle).tolist() == [0, 0, 0, 0]
    assert bisimulation(cycle, list("abab")).tolist() == [0, 1, 0, 1]
    assert bisimulation(cycle, list("aaab")).tolist() == [0, 1, 2, 3]


def test_compression_by_bisimulation_preserves_optimal_values():
    mdp, planted = make_planted_mdp(200, 10)
    compressed = compress(mdp, planted)
    block_values = compressed.value(compressed.compute_optimal_policy())
    np.testing.assert_allclose(block_values[planted], mdp.value(mdp.compute_optimal_policy()))
