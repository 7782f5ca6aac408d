"""Comparison of learned model features with the true bisimulation and values (Fig. 1)."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from pcmeta.abstraction.bisimulation import bisimulation
from pcmeta.abstraction.config import DEFAULT_LEARNING_CONFIG, FeatureLearningConfig
from pcmeta.abstraction.data import enumerate_transitions, observe, observed, sample_transitions
from pcmeta.abstraction.learning import learn_features
from pcmeta.abstraction.mdp import MDP, make_epsilon_greedy_policy
from pcmeta.abstraction.partitions import Partition
from pcmeta.errors import check_input

# Values are tested on the ε-greedy policies around the true optimal policy.
EPSILONS = (0.0, 0.25, 0.5, 0.75, 1.0)


class RecoveryResult(NamedTuple):
    """The result of `run_recovery_study`.

    Attributes:
        table: One row for each seed, at the end of training, as in features.csv.
        curves: One row for each seed and checkpoint, with the loss and each ε's maximum value
            error, as in features-curves.csv.
        features: The first seed's features at each checkpoint.
        true_partition: The MDP's bisimulation.
    """

    table: pd.DataFrame
    curves: pd.DataFrame
    features: Float[np.ndarray, "checkpoints states features"]
    true_partition: Partition


def format_error_column(epsilon: float) -> str:
    """Return the column of `RecoveryResult.curves` that holds the value error at `epsilon`."""
    return f"value_error_{epsilon:g}"


def run_recovery_study(
    mdp: MDP,
    learning: FeatureLearningConfig = DEFAULT_LEARNING_CONFIG,
    *,
    seeds: Iterable[int] = (0,),
    samples: int | None = None,
    noise: float | None = None,
    checkpoints: int = 1,
) -> RecoveryResult:
    """Learn features from the transitions of an MDP, and test their clusters and values.

    Args:
        mdp: The true MDP.
        learning: The hyperparameters of `learn_features`.
        seeds: The training seeds. All share one data set.
        samples: The number of sampled transitions for each state-action pair. By default the data
            is every transition, weighted by its probability.
        noise: If given, the learner sees only observations with Gaussian noise of this standard
            deviation, and is tested on a new observation of each state. It requires `samples`.
        checkpoints: The maximum number of training steps at which the features are tested.

    Returns:
        The final results and the learning curves of all seeds.
    """
    data = enumerate_transitions(mdp) if samples is None else sample_transitions(mdp, samples)
    test_states = None
    if noise is not None:
        check_input(samples is not None, f"noise={noise} requires samples, which is None")
        data = observed(data, noise)
        test_states = observe(np.arange(mdp.state_count), noise, seed=1)
    results = learn_features(
        data, learning, discount=mdp.discount, seeds=seeds, checkpoints=checkpoints
    )

    true_partition, optimal_policy = bisimulation(mdp), mdp.compute_optimal_policy()
    policies = {
        format_error_column(epsilon): make_epsilon_greedy_policy(optimal_policy, epsilon)
        for epsilon in EPSILONS
    }
    true_values = {column: mdp.value(policy) for column, policy in policies.items()}
    final_rows, curve_rows, features = [], [], []
    for result in results:
        for checkpoint, (step, loss) in enumerate(zip(result.steps, result.losses, strict=True)):
            model = result.model(test_states, checkpoint)
            errors = {
                column: np.abs(model.value(policy) - true_values[column]).max()
                for column, policy in policies.items()
            }
            curve_rows.append({"seed": result.seed, "step": step, "loss": loss, **errors})
            if result is results[0]:
                features.append(model.features)
        clusters = model.clusters()
        final_rows.append(
            {
                "seed": result.seed,
                "clusters": clusters.max() + 1,
                "matches_bisimulation": np.array_equal(clusters, true_partition),
                "value_error": max(errors.values()),
                "loss": loss,
            }
        )
    return RecoveryResult(
        pd.DataFrame(final_rows), pd.DataFrame(curve_rows), np.stack(features), true_partition
    )
