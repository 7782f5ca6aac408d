"""Two estimators of the model-feature loss (Eq. 5) from a data set of transitions.

Squaring a residual that contains a sampled next state adds the sample's variance to the loss.
`TabularObjective` avoids that bias by averaging over next states, and `MinibatchObjective` by
using the semi-gradient.
"""

from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, PyTree
from scipy import sparse

from pcmeta.abstraction.data import Transitions
from pcmeta.abstraction.loss import model_feature_loss
from pcmeta.pomdp.storage import optimize_matrix_format

# `MinibatchObjective` penalizes a mean ‖φ‖² above this. Any solution of Eq. 4 can be scaled down
# until the penalty is zero, so the penalty excludes no solution.
_MAX_SQUARED_NORM = 4
_NORM_PENALTY_WEIGHT = 1e-3


class FeatureParams(NamedTuple):
    """The trainable parameters of Eq. 5.

    Attributes:
        encoder_variables: The Flax variables of the map from a state s to its features φ_s.
        reward_weights: w_a for each action.
        successor_matrices: F_a for each action.
    """

    encoder_variables: PyTree
    reward_weights: Float[Array, "actions features"]
    successor_matrices: Float[Array, "actions features features"]


class EncodedTransitions(NamedTuple):
    """Transitions (φ_s, a, r, φ_s′), in the argument order of `model_feature_loss`."""

    features: Float[Array, "rows features"]
    action: Int[Array, " rows"]
    reward: Float[Array, " rows"]
    next_features: Float[Array, "rows features"]


class _SparseNextStates(NamedTuple):
    """The nonzero entries of P(s′ | s, a), sorted by state-action pair."""

    pair_index: Int[np.ndarray, " entries"]
    next_state: Int[np.ndarray, " entries"]
    probability: Float[np.ndarray, " entries"]


class TabularObjective(struct.PyTreeNode):
    """The full-batch loss for integer states, with one row for each state-action pair.

    φ_s′ is averaged over the pair's transitions before squaring. The loss then has no sampling
    variance term, so training follows its full gradient.

    Attributes:
        state: Each pair's state.
        action: Each pair's action.
        reward: Each pair's mean scaled reward.
        weight: Each pair's fraction of the data.
        next_state_distribution: The empirical P(s′ | s, a), dense or sparse.
    """

    DEFAULT_ALPHA: ClassVar[float] = 1e-2
    DEFAULT_LEARNING_RATE: ClassVar[float] = 3e-2

    state: Int[np.ndarray, " pairs"]
    action: Int[np.ndarray, " pairs"]
    reward: Float[np.ndarray, " pairs"]
    weight: Float[np.ndarray, " pairs"]
    next_state_distribution: Float[np.ndarray, "pairs states"] | _SparseNextStates

    @classmethod
    def from_transitions(cls, data: Transitions, reward_scale: float) -> Self:
        """Aggregate `data` by state-action pair, with rewards divided by `reward_scale`."""
        flat_pairs = np.ravel_multi_index(
            (data.state, data.action), (data.state_count, data.action_count)
        )
        pairs, pair_index = np.unique(flat_pairs, return_inverse=True)
        pair_weight = np.bincount(pair_index, data.weight)
        weight_within_pair = data.weight / pair_weight[pair_index]
        distribution = optimize_matrix_format(
            sparse.csr_array(
                (weight_within_pair, (pair_index, data.next_state)), (pairs.size, data.state_count)
            )
        )
        return cls(
            state=pairs // data.action_count,
            action=pairs % data.action_count,
            reward=np.bincount(pair_index, weight_within_pair * data.reward / reward_scale),
            weight=pair_weight,
            next_state_distribution=(
                distribution
                if isinstance(distribution, np.ndarray)
                else _SparseNextStates(*sparse.find(distribution))
            ),
        )

    def init_successor_matrix(self, feature_count: int, discount: float) -> Array:
        """Return the initial F_a: zeros of shape [feature_count, feature_count]."""
        return jnp.zeros((feature_count, feature_count))

    def encode_transitions(self, encoder: nn.Module, variables: PyTree) -> EncodedTransitions:
        """Return φ_s and E[φ_s′] for each pair, from the embedding table in `variables`."""
        embedding = variables["params"]["embedding"]
        if isinstance(self.next_state_distribution, _SparseNextStates):
            pair_index, next_state, probability = self.next_state_distribution
            weighted_features = probability[:, None] * embedding[next_state]
            next_features = jax.ops.segment_sum(
                weighted_features, pair_index, len(self.state), indices_are_sorted=True
            )
        else:
            next_features = self.next_state_distribution @ embedding
        return EncodedTransitions(
            embedding[self.state], jnp.asarray(self.action), jnp.asarray(self.reward), next_features
        )

    def compute_loss(
        self, params: FeatureParams, encoder: nn.Module, key: Array, discount: float, alpha: float
    ) -> Float[Array, ""]:
        """Compute the weighted mean of Eq. 5 over all pairs.

        Args:
            params: The parameters to evaluate.
            encoder: The embedding module.
            key: Unused, since nothing is sampled.
            discount: γ.
            alpha: α, the weight of the successor-feature term.
        """
        losses = model_feature_loss(
            *self.encode_transitions(encoder, params.encoder_variables),
            params.reward_weights,
            params.successor_matrices,
            discount,
            alpha,
            semi_gradient=False,
        )
        return losses @ self.weight


class MinibatchObjective(struct.PyTreeNode):
    """The semi-gradient loss on random minibatches, for observations that may never repeat.

    The semi-gradient's target grows with the features, so they can diverge. A large initial F and
    a penalty on the features' norm prevent that.

    Attributes:
        state: The observation before each transition.
        action: Each transition's action.
        reward: Each transition's scaled reward.
        next_state: The observation after each transition.
        weight: Each transition's fraction of the data.
        batch_size: The number of transitions in a minibatch.
    """

    DEFAULT_ALPHA: ClassVar[float] = 1e-3
    DEFAULT_LEARNING_RATE: ClassVar[float] = 1e-2

    state: Float[np.ndarray, "rows ..."]
    action: Int[np.ndarray, " rows"]
    reward: Float[np.ndarray, " rows"]
    next_state: Float[np.ndarray, "rows ..."]
    weight: Float[np.ndarray, " rows"]
    batch_size: int = struct.field(pytree_node=False)

    @classmethod
    def from_transitions(cls, data: Transitions, reward_scale: float, batch_size: int) -> Self:
        """Sample `data` in batches of `batch_size`, with rewards divided by `reward_scale`."""
        reward = data.reward / reward_scale
        return cls(data.state, data.action, reward, data.next_state, data.weight, batch_size)

    def init_successor_matrix(self, feature_count: int, discount: float) -> Array:
        """Return the initial F_a = I / (1 − `discount`), exact if every state is absorbing."""
        return jnp.eye(feature_count) / (1 - discount)

    def encode_transitions(self, encoder: nn.Module, variables: PyTree) -> EncodedTransitions:
        """Return φ_s and φ_s′ for every transition, by applying `encoder` with `variables`."""

        def encode_observation(observation: Array) -> Array:
            return encoder.apply(variables, observation[None])[0]

        # In batches, so that the activations of the whole data set need not fit in memory.
        features, next_features = (
            jax.lax.map(encode_observation, observations, batch_size=self.batch_size)
            for observations in (self.state, self.next_state)
        )
        return EncodedTransitions(
            features, jnp.asarray(self.action), jnp.asarray(self.reward), next_features
        )

    def compute_loss(
        self, params: FeatureParams, encoder: nn.Module, key: Array, discount: float, alpha: float
    ) -> Float[Array, ""]:
        """Estimate the weighted mean of Eq. 5 on one minibatch, and add the norm penalty.

        Args:
            params: The parameters to evaluate.
            encoder: The module that maps a batch of observations to features.
            key: The PRNG key that samples the minibatch.
            discount: γ.
            alpha: α, the weight of the successor-feature term.
        """
        row_count = len(self.action)
        indices = jax.random.randint(key, (self.batch_size,), 0, row_count)
        batch = jax.tree.map(lambda column: column[indices], self)
        features, next_features = (
            jnp.asarray(encoder.apply(params.encoder_variables, observations))
            for observations in (batch.state, batch.next_state)
        )
        losses = model_feature_loss(
            features,
            batch.action,
            batch.reward,
            next_features,
            params.reward_weights,
            params.successor_matrices,
            discount,
            alpha,
        )
        excess_norm = nn.relu(jnp.sum(features**2, -1).mean() - _MAX_SQUARED_NORM)
        return row_count * jnp.mean(batch.weight * losses) + _NORM_PENALTY_WEIGHT * excess_norm**2
