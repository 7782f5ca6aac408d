import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from benchmarks.partition_loop import LoopScorer
from pcmeta.abstraction.config import PartitionScoringConfig
from pcmeta.abstraction.families import column_tasks
from pcmeta.abstraction.mdp import MDP
from pcmeta.abstraction.partitions import compress, count_blocks, enumerate_partitions
from pcmeta.abstraction.scores import Scorer
from pcmeta.abstraction.transfer import select_lowest, transfer_study

pytestmark = pytest.mark.usefixtures("enable_optimizations")

# These partitions are padded to one block count, so the tests share one compiled program.
PARTITIONS = enumerate_partitions(4)[count_blocks(enumerate_partitions(4)) <= 2]
SCORING = PartitionScoringConfig(horizon=4)


def make_random_mdp(seed):
    rng = np.random.default_rng(seed)
    transitions, start = rng.dirichlet(np.full(4, 0.3), (2, 4)), rng.dirichlet(np.ones(4))
    return MDP(transitions, 3 * rng.normal(size=(2, 4)), 0.8, start)


def enumerate_prediction_errors(mdp, partition):
    """Return the reward prediction errors, [action sequences × steps, start states]."""
    compressed, errors = compress(mdp, partition), []
    for actions in itertools.product(range(mdp.action_count), repeat=SCORING.horizon):
        states, blocks = np.eye(mdp.state_count), np.eye(compressed.state_count)[partition]
        for action in actions:
            errors.append(states @ mdp.rewards[action] - blocks @ compressed.rewards[action])
            states = states @ mdp.transitions[action]
            blocks = blocks @ compressed.transitions[action]
    return np.array(errors)


def compute_expected_errors(mdp, loss_function):
    return [
        loss_function(enumerate_prediction_errors(mdp, partition)).mean(0) @ mdp.start
        for partition in PARTITIONS
    ]


@pytest.mark.parametrize("seed", range(3))
def test_exact_scores_match_enumeration_and_numpy_loop(seed):
    mdp = make_random_mdp(seed)
    scores = Scorer(PARTITIONS, SCORING)(mdp)
    np.testing.assert_allclose(scores.error, compute_expected_errors(mdp, np.square))
    loop_scores = [LoopScorer(mdp, SCORING)(partition, None) for partition in PARTITIONS]
    np.testing.assert_allclose(np.transpose(scores), loop_scores)
    assert not jax.config.jax_enable_x64


def test_sampled_scores_converge_to_expectations():
    mdp = make_random_mdp(0)
    # With equal mean rewards, the actions tie under the one-block partition.
    mdp.rewards -= mdp.rewards.mean(1, keepdims=True)
    sampled_scoring = PartitionScoringConfig(sampled=True, horizon=4, episodes=20_000)
    sampled = Scorer(PARTITIONS, sampled_scoring)(mdp)
    np.testing.assert_allclose(sampled.error, compute_expected_errors(mdp, np.abs), rtol=0.03)
    exact = Scorer(PARTITIONS, SCORING)(mdp)
    np.testing.assert_allclose(sampled.total_reward, exact.total_reward, atol=0.15)


def test_ties_at_cutoff_share_remaining_weight():
    scores = np.array([0.3, 0.1 + 0.2, 0.0, 0.3 - 1e-15, 1.0])
    np.testing.assert_allclose(select_lowest(scores, 2, 1e-12), [1 / 3, 1 / 3, 1, 1 / 3, 0])


def test_group_mean_averages_target_rewards_over_sources():
    tasks = [make_random_mdp(seed) for seed in range(3)]
    study = transfer_study(tasks, SCORING, top=0.25, partitions=PARTITIONS)
    rewards, errors = np.swapaxes([Scorer(PARTITIONS, SCORING)(task) for task in tasks], 0, 1)
    block_counts, selected_rewards, control_rewards = count_blocks(PARTITIONS), [], []
    for source in range(3):
        target_rewards = np.delete(rewards, source, axis=0).mean(0)
        for index in errors[source].argsort()[:2]:
            selected_rewards.append(target_rewards[index])
            control_rewards.append(target_rewards[block_counts == block_counts[index]].mean())
    assert study.groups["error"].mean() == pytest.approx(np.mean(selected_rewards))
    assert study.groups["size_matched"].mean() == pytest.approx(np.mean(control_rewards))


@pytest.mark.parametrize("sources", [range(7), range(1, 7)])
def test_p_value_matches_explicit_jackknife(sources):
    tasks = [make_random_mdp(seed) for seed in range(7)]

    def run_study(indices):
        subset_sources = [position for position, index in enumerate(indices) if index in sources]
        subset = [tasks[index] for index in indices]
        return transfer_study(subset, SCORING, sources=subset_sources, partitions=PARTITIONS)

    def compute_difference(study):
        return study.groups["error"].mean() - study.groups["reward"].mean()

    study = run_study(range(7))
    replicates = [compute_difference(run_study(np.delete(range(7), index))) for index in range(7)]
    variance = 6 / 7 * np.sum((replicates - np.mean(replicates)) ** 2)
    expected = stats.t.sf(compute_difference(study) / np.sqrt(variance), len(sources) - 1)
    assert study.compute_p_value("error", "reward") == pytest.approx(expected)


def test_false_positive_rate_on_unrelated_mdps_is_at_most_five_percent():
    family_count, task_count = 40, 6
    p_values = [
        transfer_study(
            [make_random_mdp(family * task_count + index) for index in range(task_count)],
            SCORING,
            top=0.25,
            # Repeated partitions add no information, so they must not lower the p-values.
            partitions=np.tile(PARTITIONS, (64, 1)),
        ).compute_p_value("error", "size_matched")
        for family in range(family_count)
    ]
    assert np.sum(np.less(p_values, 0.05)) <= stats.binom.isf(0.05, family_count, 0.05)
    assert min(p_values) > 1e-3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("task_count", "sources"), [(2, None), (5, None), (7, [0])])
def test_p_value_is_nan_with_too_few_sources(task_count, sources):
    tasks = [make_random_mdp(seed) for seed in range(task_count)]
    table = transfer_study(tasks, SCORING, sources=sources, partitions=PARTITIONS).table()
    assert table.p_value.isna().all() and table.transfer_reward.notna().all()


def test_p_value_is_one_half_if_all_partitions_tie():
    tasks = [MDP(make_random_mdp(seed).transitions, np.full((2, 4), 0.1)) for seed in range(6)]
    table = transfer_study(tasks, SCORING, partitions=PARTITIONS).table()
    np.testing.assert_allclose(table.transfer_reward, 0.4)
    np.testing.assert_allclose(table.p_value, 0.5)


def test_column_transfer_is_invariant_to_permutation_and_reward_scale():
    tasks = column_tasks()
    table = transfer_study(tasks).table()
    # From a separate implementation, which planned by value iteration in float32.
    np.testing.assert_allclose(table.transfer_reward[:2], [8.57, 9.36], atol=0.01)

    order = np.random.default_rng(0).permutation(9)
    permuted_tasks = [
        MDP(task.transitions[::-1][:, order][:, :, order], task.rewards[::-1][:, order] / 7)
        for task in tasks
    ]
    permuted = transfer_study(permuted_tasks).table()
    np.testing.assert_allclose(7 * permuted.transfer_reward, table.transfer_reward, rtol=1e-9)
    np.testing.assert_allclose(7 * permuted["std"], table["std"], rtol=1e-6)
