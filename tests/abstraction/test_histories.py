import math

import jax
import numpy as np
import pytest

from pcmeta import make_task
from pcmeta.abstraction import histories
from pcmeta.abstraction.beliefs import BeliefDynamics, build_belief_graph
from pcmeta.abstraction.bisimulation import bisimulation
from pcmeta.abstraction.partitions import compress, labels_to_partition
from pcmeta.bayes.bernoulli import BernoulliBayes
from pcmeta.errors import PcmetaError


@pytest.fixture(scope="module")
def reference():
    return BernoulliBayes.plan(horizon=8, gamma=0.95)


def test_bisimulation_of_bernoulli_histories_is_the_count_states(reference):
    tree = histories.history_tree(reference, np.zeros(0), actions=2, horizon=8, discount=0.95)
    blocks = bisimulation(tree.mdp, keep_apart=tree.clock)
    for step in range(7):
        states = np.flatnonzero(tree.clock == step)
        _, count_states = np.unique(tree.beliefs[states], axis=0, return_inverse=True)
        assert (states.size, np.unique(blocks[states]).size) == (4**step, math.comb(step + 3, 3))
        np.testing.assert_array_equal(
            labels_to_partition(blocks[states]), labels_to_partition(count_states)
        )
    # At the last step only the posterior means matter, and different counts can share them.
    assert np.unique(blocks[tree.clock == 7]).size < math.comb(10, 3)
    compressed = compress(tree.mdp, blocks)
    values = compressed.value(compressed.compute_optimal_policy())
    assert compressed.start @ values == pytest.approx(reference.value)


def test_history_tree_rejects_too_many_histories(reference, monkeypatch):
    monkeypatch.setattr(histories, "MAX_HISTORY_COUNT", 100)
    with pytest.raises(PcmetaError, match="limit of 100 histories at step 4"):
        histories.history_tree(reference, np.zeros(0), actions=2, horizon=8)
    assert len(histories.history_tree(reference, np.zeros(0), actions=2, horizon=4).beliefs) == 85


def test_history_tree_does_not_extend_terminated_episodes():
    task = make_task("tiger:horizon=4")
    tree = histories.history_tree(task.bayes, np.zeros(3), actions=3, horizon=4, discount=0.95)
    assert np.bincount(tree.clock).tolist() == [1, 2, 4, 8, 1]  # Only listening continues.
    values = tree.mdp.value(tree.mdp.compute_optimal_policy())
    assert values[0] == pytest.approx(task.bayes.value)


@pytest.mark.parametrize(
    ("merge_equal_beliefs", "level_sizes"), [(False, [1, 4, 16]), (True, [1, 4, 10, 20])]
)
def test_truncated_belief_graph_is_independent_of_chunk_size(
    reference, monkeypatch, merge_equal_beliefs, level_sizes
):
    dynamics = BeliefDynamics(reference, np.zeros((1, 0)))

    def build_graph():
        return build_belief_graph(
            dynamics, 2, 8, max_belief_count=40, merge_equal_beliefs=merge_equal_beliefs
        )

    expected = build_graph()
    assert np.bincount(expected.depth).tolist() == level_sizes
    assert expected.step_count == len(level_sizes)

    dynamics.batch_size = 3
    monkeypatch.setattr("pcmeta.abstraction.beliefs._BATCHES_PER_CHUNK", 1)
    jax.tree.map(np.testing.assert_allclose, build_graph(), expected)
