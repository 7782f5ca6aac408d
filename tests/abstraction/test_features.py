import flax.linen as nn
import jax
import numpy as np
import pytest

from pcmeta.abstraction.batches import FeatureParams
from pcmeta.abstraction.bisimulation import bisimulation
from pcmeta.abstraction.clusters import find_clusters
from pcmeta.abstraction.config import FeatureLearningConfig
from pcmeta.abstraction.data import Transitions, enumerate_transitions, sample_transitions
from pcmeta.abstraction.families import column_world, make_random_tasks
from pcmeta.abstraction.learning import FeatureLearningResult, learn_features
from pcmeta.abstraction.loss import model_feature_loss
from pcmeta.abstraction.mdp import MDP, make_epsilon_greedy_policy
from pcmeta.abstraction.model import FeatureModel
from pcmeta.abstraction.partitions import compress, labels_to_partition
from pcmeta.abstraction.recovery import run_recovery_study
from pcmeta.errors import PcmetaError

pytestmark = pytest.mark.usefixtures("enable_optimizations")


def make_exact_model(mdp, basis):
    """Return the solution of Eq. 4 in which block i has the features `basis[i]`."""
    blocks = bisimulation(mdp)
    compressed, identity = compress(mdp, blocks), np.eye(len(basis))
    mean_successors = np.linalg.inv(identity - mdp.discount * compressed.transitions.mean(0))
    successors = identity + mdp.discount * compressed.transitions @ mean_successors
    inverse = np.linalg.pinv(basis)
    weights = compressed.rewards @ inverse.T
    return FeatureModel(basis[blocks], weights, inverse @ successors @ basis, mdp.discount)


def test_loss_gradient_uses_highest_matmul_precision():
    def compute_loss(features, weights, matrices):
        return model_feature_loss(
            features, np.array(0), np.array(1.0), features, weights, matrices, 0.9, 1.0
        )

    arguments = np.ones(2), np.ones((3, 2)), np.ones((3, 2, 2))
    program = jax.jit(jax.grad(compute_loss, (0, 1, 2))).lower(*arguments).as_text()
    assert program.count("[HIGHEST, HIGHEST]") == program.count("dot_general") > 3


@pytest.mark.parametrize("feature_count", [3, 5])
def test_exact_features_give_exact_predictions_in_any_basis(feature_count):
    mdp = make_random_tasks(1)[0]
    model = make_exact_model(mdp, np.random.default_rng(0).normal(size=(3, feature_count)))
    transitions, optimal_policy = mdp.transitions, mdp.compute_optimal_policy()
    next_features = transitions @ model.features
    np.testing.assert_allclose(model.features @ model.action_model, next_features, atol=1e-9)
    np.testing.assert_allclose(
        model.predict_rewards([2, 0, 1])[:, 2], transitions[2] @ transitions[0] @ mdp.rewards[1]
    )
    successor_features = model.successor_features()
    bellman_backup = model.features + mdp.discount * transitions @ successor_features.mean(1)
    np.testing.assert_allclose(successor_features, bellman_backup.swapaxes(0, 1))
    policy = make_epsilon_greedy_policy(optimal_policy, 0.3)
    np.testing.assert_allclose(model.value(policy), mdp.value(policy))
    np.testing.assert_array_equal(model.plan(), optimal_policy)
    np.testing.assert_array_equal(model.clusters(), bisimulation(mdp))


@pytest.mark.parametrize("states", [[-1], [3], [0.5], 1])
def test_model_rejects_invalid_state_indices(states):
    variables = {"params": {"embedding": np.eye(3)[None]}}
    params = FeatureParams(variables, np.zeros((1, 4, 3)), np.zeros((1, 4, 3, 3)))
    data = enumerate_transitions(column_world(1))
    result = FeatureLearningResult(0, [1], [0.0], params, None, data, 0.9)
    assert result.model([2]).features.tolist() == [[0, 0, 1]]
    with pytest.raises(PcmetaError, match="integers from 0 to 2"):
        result.model(states)


def test_loss_matches_closed_form():
    loss = model_feature_loss(
        features=np.array([1.0, 2.0]),
        action=np.array(1),
        reward=1,
        next_features=np.array([0.0, 1.0]),
        reward_weights=np.array([[9.0, 9], [1, 1]]),
        successor_matrices=np.array([[[2.0, 0], [2, 4]], np.zeros((2, 2))]),
        discount=0.5,
        alpha=0.1,
    )
    assert loss == pytest.approx((3 - 1) ** 2 + 0.1 * (1.5**2 + 3**2))


def test_only_semi_gradient_vanishes_at_exact_model_with_sampled_next_states():
    mdp = column_world(2, slip=0.2)
    model, data = make_exact_model(mdp, np.eye(3)), enumerate_transitions(mdp)
    batch = model.features[data.state], data.action, data.reward, model.features[data.next_state]

    def compute_max_gradient(semi_gradient):
        def compute_loss(successor_matrices):
            return data.weight @ model_feature_loss(
                *batch,
                model.reward_weights,
                successor_matrices,
                0.9,
                1,
                semi_gradient=semi_gradient,
            )

        return np.abs(jax.jit(jax.grad(compute_loss))(model.successor_matrices)).max()

    assert compute_max_gradient(semi_gradient=True) < 1e-6
    assert compute_max_gradient(semi_gradient=False) > 1e-3


@pytest.mark.parametrize("cluster_count", [1, 2, 7, 40])
def test_find_clusters_selects_cluster_count(cluster_count):
    rng = np.random.default_rng(cluster_count)
    labels = rng.permutation(40) % cluster_count
    points = rng.normal(size=(cluster_count, 5))[labels] + 0.001 * rng.normal(size=(40, 5))
    np.testing.assert_array_equal(find_clusters(points, 1e-3), labels_to_partition(labels))


@pytest.mark.parametrize("paid_on", ["arrival", "occupancy"])
def test_learning_recovers_columns_and_values(paid_on):
    table = run_recovery_study(column_world(paid_on=paid_on), seeds=range(2)).table
    assert table.matches_bisimulation.all()
    assert table.value_error.max() < 0.01


def test_reward_loss_alone_cannot_separate_unrewarded_columns():
    mdp = column_world(paid_on="occupancy")
    table = run_recovery_study(mdp, FeatureLearningConfig(alpha=0)).table
    assert not table.matches_bisimulation.any()
    assert table.value_error.min() > 1


def test_features_are_independent_of_other_seeds_and_reward_scale():
    mdp = column_world(5)
    (single_seed,) = learn_features(enumerate_transitions(mdp), seeds=[1])
    scaled_data = enumerate_transitions(MDP(mdp.transitions, 1024 * mdp.rewards))
    first, second = (result.model() for result in learn_features(scaled_data, seeds=[0, 1]))
    np.testing.assert_allclose(second.features, single_seed.model().features, atol=1e-3)
    assert not np.allclose(first.features, second.features, atol=0.1)
    np.testing.assert_array_equal(second.plan(), mdp.compute_optimal_policy())
    np.testing.assert_allclose(second.predict_rewards([1])[:, 0], 1024 * mdp.rewards[1], atol=0.1)


def test_value_error_decreases_with_sample_count():
    mdp = column_world(5, slip=0.2)
    small, large = (run_recovery_study(mdp, samples=samples).table for samples in (100, 40_000))
    assert small.matches_bisimulation.all()
    assert large.matches_bisimulation.all()
    # Squaring the sampled φ_s′ would leave an error above 1 at any sample count.
    assert large.value_error[0] < min(0.03, small.value_error[0] / 3)


def test_long_predictions_are_stable_with_surplus_features():
    mdp = column_world(5, slip=0.2)
    model = learn_features(sample_transitions(mdp, 100))[0].model()
    actions = np.random.default_rng(0).integers(4, size=20)
    expected = make_exact_model(mdp, np.eye(3)).predict_rewards(actions)
    np.testing.assert_allclose(model.predict_rewards(actions), expected, atol=0.25)


def test_learning_recovers_columns_from_noisy_observations():
    mdp = column_world(slip=0.2, paid_on="occupancy")
    table = run_recovery_study(mdp, samples=100, noise=0.1, seeds=range(2)).table
    assert table.matches_bisimulation.all()
    assert table.value_error.max() < 1  # Values reach 10.


def test_custom_encoder_determines_features():
    mdp = column_world(2)
    tabular, one_hot = enumerate_transitions(mdp), np.eye(6)
    data = Transitions(
        one_hot[tabular.state], tabular.action, tabular.reward, one_hot[tabular.next_state]
    )
    model = learn_features(data, encoder=nn.Dense(5))[0].model(one_hot)
    assert model.features.shape == (6, 5)
    np.testing.assert_array_equal(model.clusters(), bisimulation(mdp))
