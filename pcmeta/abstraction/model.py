"""Predictions from learned model features: rewards, successor features, values and clusters."""

import dataclasses
import functools
import reprlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from pcmeta.abstraction.clusters import find_clusters
from pcmeta.abstraction.mdp import Policy, Values, make_greedy_policy
from pcmeta.abstraction.partitions import Partition
from pcmeta.errors import PcmetaError, check_input
from pcmeta.pomdp.arrays import normalize_distributions
from pcmeta.utils.pca import compute_pca

# The relative cutoff on the singular values of Φ. Surplus feature dimensions collapse in training,
# and inverting them would amplify their residual noise.
RANK_TOLERANCE = 1e-3
# The relative accuracy of values that float32 training reliably reaches.
_VALUE_TOLERANCE = 1e-4
_MAX_POLICY_ITERATIONS = 200


@dataclasses.dataclass(frozen=True)
class FeatureModel:
    """The features Φ of a set of states, with the w_a and F_a of Eq. 5.

    Attributes:
        features: Φ, [states, features].
        reward_weights: w, [actions, features], with r(s, a) ≈ φ_sᵀw_a.
        successor_matrices: F, [actions, features, features], with ψ(s, a) ≈ φ_sᵀF_a.
        discount: The γ with which F was learned.
        resolution: States whose predictions differ by less than this fraction of the largest
            prediction are in one cluster.
    """

    features: Float[np.ndarray, "states features"]
    reward_weights: Float[np.ndarray, "actions features"]
    successor_matrices: Float[np.ndarray, "actions features features"]
    discount: float
    resolution: float = 1e-3

    def successor_features(self) -> Float[np.ndarray, "states actions features"]:
        """Compute ψ(s, a) = φ_sᵀF_a, the discounted sum of features with uniform actions after a.

        Returns:
            ψ, [states, actions, features].
        """
        return (self.features @ self.successor_matrices).swapaxes(0, 1)

    @functools.cached_property
    def action_model(self) -> Float[np.ndarray, "actions features features"]:
        """M_a, with E[φ_s′ᵀ] = φ_sᵀM_a. It solves F_a = I + γ M_a F̄."""
        future_terms = self.successor_matrices - np.eye(self.features.shape[1])
        return future_terms @ np.linalg.pinv(self.successor_matrices.mean(0)) / self.discount

    def predict_rewards(self, actions: Sequence[int]) -> Float[np.ndarray, "states steps"]:
        """Predict the expected rewards along an action sequence: φ_sᵀM_{a_1}…M_{a_{t−1}}w_{a_t}.

        Args:
            actions: The action indices a_1, a_2 and so on.

        Returns:
            Each step's expected reward from each initial state, [states, steps].
        """
        valid_actions = range(len(self.reward_weights))
        check_input(
            all(action in valid_actions for action in actions),
            f"actions must be integers from 0 to {valid_actions[-1]}, "
            f"not {reprlib.repr(list(actions))}",
        )
        rewards = np.empty((len(self.features), len(actions)))
        expected_features = self.features
        for step, action in enumerate(actions):
            rewards[:, step] = expected_features @ self.reward_weights[action]
            expected_features = expected_features @ self.action_model[action]
        return rewards

    def value(self, policy: ArrayLike) -> Values:
        """Evaluate a policy in the learned model: V = Φ(I − γA)⁻¹b.

        A and b are the least-squares fits of M and w under the policy. The result is exact for a
        policy that is constant within each cluster.

        Args:
            policy: π(a | s), [states, actions].

        Returns:
            The expected discounted return from each state, [states].
        """
        shape = len(self.features), len(self.reward_weights)
        policy = normalize_distributions(policy, shape, "policy")
        return self.features @ self._solve_value_weights(policy)

    def plan(self) -> Policy:
        """Compute the learned model's optimal policy by policy iteration.

        Returns:
            π(a | s), [states, actions], uniform over the optimal actions.

        Raises:
            PcmetaError: If policy iteration does not converge, as with a poorly trained model.
        """
        value_weights = np.zeros(self.features.shape[1])
        for _ in range(_MAX_POLICY_ITERATIONS):
            q_weights = self.reward_weights + self.discount * self.action_model @ value_weights
            action_values = self.features @ q_weights.T
            tolerance = _VALUE_TOLERANCE * np.abs(action_values).max()
            previous_weights = value_weights
            value_weights = self._solve_value_weights(make_greedy_policy(action_values, 0))
            if np.abs(self.features @ (value_weights - previous_weights)).max() <= tolerance:
                return make_greedy_policy(action_values, tolerance)
        raise PcmetaError(
            f"policy iteration did not converge in {_MAX_POLICY_ITERATIONS} iterations; "
            "train with more steps or more features"
        )

    def compute_reward_embedding(self) -> Float[np.ndarray, "states features"]:
        """Embed the states so that distance measures the difference in predicted rewards.

        Eq. 5 determines Φ only up to an invertible matrix, so distances between its rows are not
        meaningful. In this embedding, the squared distance is the discounted mean squared
        difference of `predict_rewards` over all action sequences. The sequences have as many steps
        as there are features, which is enough to separate any two states that ever differ.

        Returns:
            The states' coordinates on the principal axes, in order of decreasing variance.
        """
        model, weights = self.action_model, self.reward_weights
        moment = gramian = weights.T @ weights / len(weights)
        for _ in range(self.features.shape[1] - 1):
            moment = self.discount**2 * np.mean(model @ moment @ model.swapaxes(1, 2), axis=0)
            gramian = gramian + moment
        eigenvalues, eigenvectors = np.linalg.eigh(gramian)
        points = self.features @ eigenvectors * np.sqrt(eigenvalues.clip(0))
        return points @ compute_pca(points).axes

    def clusters(self) -> Partition:
        """Cluster the states by their predicted rewards, and select the number of clusters.

        Returns:
            Each state's cluster index, [states], in order of first appearance.
        """
        return find_clusters(self.compute_reward_embedding(), self.resolution)

    @functools.cached_property
    def _feature_pseudoinverse(self) -> Float[np.ndarray, "features states"]:
        return np.linalg.pinv(self.features, rtol=RANK_TOLERANCE)

    def _solve_value_weights(self, policy: Policy) -> Float[np.ndarray, " features"]:
        """Return the v with V = Φv under `policy`."""
        # Φ⁺ diag(π_a) Φ for each action.
        projected_policy = (self._feature_pseudoinverse * policy.T[:, None]) @ self.features
        transitions = (projected_policy @ self.action_model).sum(0)
        rewards = np.einsum("aij,aj->i", projected_policy, self.reward_weights)
        return np.linalg.solve(np.eye(len(transitions)) - self.discount * transitions, rewards)
