"""Training of model features on a data set of transitions (Eq. 5), for many seeds at once."""

import dataclasses
import reprlib
from collections.abc import Iterable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Float, Int, PyTree
from numpy.typing import ArrayLike

from pcmeta.abstraction.batches import (
    EncodedTransitions,
    FeatureParams,
    MinibatchObjective,
    TabularObjective,
)
from pcmeta.abstraction.config import (
    DEFAULT_DISCOUNT,
    DEFAULT_LEARNING_CONFIG,
    FeatureLearningConfig,
    validate_discount,
)
from pcmeta.abstraction.data import Transitions
from pcmeta.abstraction.model import RANK_TOLERANCE, FeatureModel
from pcmeta.backend.executors import detect_executor
from pcmeta.config.validation import validate_number
from pcmeta.errors import PcmetaError, check_input
from pcmeta.pomdp.arrays import as_real_array
from pcmeta.utils.pytrees import index_tree


class ObservationEncoder(nn.Module):
    """The default encoder of observations: an MLP with one tanh layer.

    Attributes:
        feature_count: The size of the output.
        hidden_size: The size of the hidden layer.
    """

    feature_count: int
    hidden_size: int = 64

    @nn.compact
    def __call__(self, observations: Float[Array, "batch ..."]) -> Float[Array, "batch features"]:
        hidden = nn.Dense(self.hidden_size)(observations.reshape(len(observations), -1))
        return nn.Dense(self.feature_count)(nn.tanh(hidden))


@dataclasses.dataclass(frozen=True)
class FeatureLearningResult:
    """The result of `learn_features` for one seed.

    Attributes:
        seed: The seed.
        steps: The number of optimizer steps at each checkpoint.
        losses: The loss at each checkpoint.
        parameters: The parameters, with a leading checkpoint axis on every leaf.
        encoder: The module that maps states to features.
        data: The training data.
        discount: The γ used in training.
    """

    seed: int
    steps: Int[np.ndarray, " checkpoints"]
    losses: Float[np.ndarray, " checkpoints"]
    parameters: FeatureParams = dataclasses.field(repr=False)
    encoder: nn.Module = dataclasses.field(repr=False)
    data: Transitions = dataclasses.field(repr=False)
    discount: float

    def model(self, states: ArrayLike | None = None, checkpoint: int = -1) -> FeatureModel:
        """Return the learned model, evaluated on `states`.

        Args:
            states: State indices or a batch of observations, as in the data. By default every
                state index, or the data's observations.
            checkpoint: An index into `steps`. By default the end of training.

        Returns:
            A model whose results have one row for each of `states`.
        """
        params = index_tree(self.parameters, checkpoint)
        encode = self._embed_states if self.data.is_tabular else self._encode_observations
        return FeatureModel(
            features=np.array(encode(params.encoder_variables, states), float),
            reward_weights=params.reward_weights,
            successor_matrices=params.successor_matrices,
            discount=self.discount,
            resolution=self.data.resolution,
        )

    def _embed_states(self, variables: PyTree, states: ArrayLike | None) -> ArrayLike:
        state_count = self.data.state_count
        indices = as_real_array(np.arange(state_count) if states is None else states, "states")
        is_index_list = indices.ndim == 1 and indices.dtype.kind in "iu"
        if not (is_index_list and np.all((indices >= 0) & (indices < state_count))):
            raise PcmetaError(
                f"states must be a list of integers from 0 to {state_count - 1}, "
                f"not {reprlib.repr(indices.tolist())}"
            )
        return variables["params"]["embedding"][indices]

    def _encode_observations(self, variables: PyTree, states: ArrayLike | None) -> ArrayLike:
        observations = as_real_array(self.data.state if states is None else states, "states")
        check_input(
            observations.shape[1:] == self.data.state.shape[1:],
            f"states has shape {observations.shape}; "
            f"expected a batch of observations of shape {self.data.state.shape[1:]}",
        )
        with jax.default_matmul_precision("highest"):
            return np.asarray(self.encoder.apply(variables, observations))


def learn_features(
    data: Transitions,
    learning: FeatureLearningConfig = DEFAULT_LEARNING_CONFIG,
    *,
    discount: float = DEFAULT_DISCOUNT,
    seeds: Iterable[int] = (0,),
    encoder: nn.Module | None = None,
    checkpoints: int = 1,
) -> list[FeatureLearningResult]:
    """Learn model features φ once for each seed, by Eq. 5 of Lehnert, Littman and Frank.

    The loss is the mean of (φ_sᵀw_a − r)² + α‖φ_sᵀ + γφ_s′ᵀF̄ − φ_sᵀF_a‖², with F̄ = mean_a F_a.

    Args:
        data: The transitions. Integer states are encoded by an embedding table.
        learning: The number of features, α, and the optimizer's settings.
        discount: γ, strictly between 0 and 1.
        seeds: The seeds of the initial parameters and the minibatches.
        encoder: For observations, any Flax module that maps a batch of them to [batch, features].
            The default has one hidden layer.
        checkpoints: The maximum number of steps at which results are kept, evenly spaced on a log
            scale. The last is the end of training, where w and F are refitted by least squares.

    Returns:
        One result for each seed. Its `model()` makes predictions.

    Raises:
        PcmetaError: If an argument is invalid, or training diverges.
    """
    seeds = list(seeds)
    check_input(
        seeds and 0 <= min(seeds) <= max(seeds) < 2**32,
        f"seeds must be one or more integers from 0 to 2**32 - 1, not {reprlib.repr(seeds)}",
    )
    discount = validate_discount(discount)
    checkpoints = validate_number("checkpoints", checkpoints, int, 1)
    # With scaled rewards, the same α and learning rate suit any unit of reward.
    reward_scale = np.abs(data.reward).max() or 1.0
    objective: TabularObjective | MinibatchObjective
    if data.is_tabular:
        check_input(
            encoder is None,
            f"encoder must be None for integer states, not {type(encoder).__name__}",
        )
        encoder = nn.Embed(
            data.state_count, learning.features, embedding_init=nn.initializers.uniform(1)
        )
        objective = TabularObjective.from_transitions(data, reward_scale)
    else:
        encoder = encoder or ObservationEncoder(learning.features)
        objective = MinibatchObjective.from_transitions(data, reward_scale, learning.batch_size)

    checkpoint_steps = np.unique(np.geomspace(learning.steps, 1, checkpoints).round().astype(int))
    problem = _FeatureProblem(
        objective=objective,
        checkpoint_steps=checkpoint_steps,
        discount=discount,
        alpha=objective.DEFAULT_ALPHA if learning.alpha is None else float(learning.alpha),
        learning_rate=learning.learning_rate or objective.DEFAULT_LEARNING_RATE,
        encoder=encoder,
        action_count=data.action_count,
    )
    params, losses = detect_executor().map(_train_seed, problem, np.array(seeds, np.uint32))
    check_input(
        np.isfinite(losses).all(),
        f"training diverged with learning_rate={problem.learning_rate}; use a lower one",
    )
    return [
        FeatureLearningResult(
            seed=seed,
            steps=checkpoint_steps,
            losses=losses[index],
            parameters=_finalize_params(problem, index_tree(params, index), reward_scale),
            encoder=encoder,
            data=data,
            discount=discount,
        )
        for index, seed in enumerate(seeds)
    ]


class _FeatureProblem(struct.PyTreeNode):
    """The training inputs that all seeds share."""

    objective: TabularObjective | MinibatchObjective
    checkpoint_steps: Int[np.ndarray, " checkpoints"]
    discount: float
    alpha: float
    learning_rate: float
    encoder: nn.Module = struct.field(pytree_node=False)
    action_count: int = struct.field(pytree_node=False)


class _FeatureTrainState(NamedTuple):
    params: FeatureParams
    opt_state: optax.OptState


@jax.default_matmul_precision("highest")  # The encoder needs it too; see `model_feature_loss`.
def _train_seed(problem: _FeatureProblem, seed: Array) -> tuple[FeatureParams, Array]:
    """Train one seed, and return its parameters and loss at each checkpoint."""
    objective, encoder = problem.objective, problem.encoder
    init_key, batch_key = jax.random.split(jax.random.key(seed))
    initial_params = _init_params(problem, init_key)

    def compute_loss(params: FeatureParams, step: Array) -> Array:
        key = jax.random.fold_in(batch_key, step)
        return objective.compute_loss(params, encoder, key, problem.discount, problem.alpha)

    # With a constant learning rate, the noise of Adam's updates would limit the value accuracy.
    schedule = optax.cosine_decay_schedule(problem.learning_rate, 1)
    optimizer = optax.adam(lambda step: schedule(step / problem.checkpoint_steps[-1]), b2=0.99)

    def train_step(step: Array, state: _FeatureTrainState) -> _FeatureTrainState:
        gradients = jax.grad(compute_loss)(state.params, step)
        updates, opt_state = optimizer.update(gradients, state.opt_state)
        return _FeatureTrainState(optax.apply_updates(state.params, updates), opt_state)

    def train_to_checkpoint(
        state: _FeatureTrainState, step_range: tuple[Array, Array]
    ) -> tuple[_FeatureTrainState, tuple[FeatureParams, Array]]:
        start, stop = step_range
        state = jax.lax.fori_loop(start, stop, train_step, state)
        return state, (state.params, compute_loss(state.params, stop))

    starts = jnp.pad(problem.checkpoint_steps[:-1], (1, 0))
    stops = jnp.asarray(problem.checkpoint_steps)
    initial_state = _FeatureTrainState(initial_params, optimizer.init(initial_params))
    return jax.lax.scan(train_to_checkpoint, initial_state, (starts, stops))[1]


def _init_params(problem: _FeatureProblem, key: Array) -> FeatureParams:
    features, variables = problem.encoder.init_with_output(key, problem.objective.state[:1])
    check_input(
        jnp.ndim(features) == 2,
        f"encoder returned shape {jnp.shape(features)}; expected [batch, features]",
    )
    feature_count = jnp.shape(features)[1]
    successor_matrix = problem.objective.init_successor_matrix(feature_count, problem.discount)
    return FeatureParams(
        encoder_variables=variables,
        reward_weights=jnp.zeros((problem.action_count, feature_count)),
        successor_matrices=jnp.tile(successor_matrix, (problem.action_count, 1, 1)),
    )


def _finalize_params(
    problem: _FeatureProblem, params: FeatureParams, reward_scale: float
) -> FeatureParams:
    """Refit w and F at the last checkpoint of `params`, and undo the reward scaling."""
    reward_weights = params.reward_weights.astype(float)
    successor_matrices = params.successor_matrices.astype(float)
    final_variables = index_tree(params.encoder_variables, -1)
    reward_weights[-1], successor_matrices[-1] = _fit_least_squares(problem, final_variables)
    return FeatureParams(
        params.encoder_variables, reward_scale * reward_weights, successor_matrices
    )


@jax.jit
def _encode_transitions(problem: _FeatureProblem, variables: PyTree) -> EncodedTransitions:
    return problem.objective.encode_transitions(problem.encoder, variables)


@jax.default_matmul_precision("highest")
def _fit_least_squares(
    problem: _FeatureProblem, variables: PyTree
) -> tuple[np.ndarray, np.ndarray]:
    """Return the w and F that fit Eq. 4 for fixed features, by least squares in float64.

    The loss barely depends on F along collapsed feature dimensions, so Adam does not converge
    there. The action model inverts F, and its predictions would diverge within a few steps.
    """
    features, actions, rewards, next_features = jax.device_get(
        _encode_transitions(problem, variables)
    )
    sqrt_weight = np.sqrt(problem.objective.weight)[:, None]
    inputs = sqrt_weight * features
    targets = sqrt_weight * np.column_stack([rewards, next_features])
    coefficients = np.stack(
        [
            np.linalg.lstsq(inputs[rows], targets[rows], rcond=RANK_TOLERANCE)[0]
            for rows in actions == np.arange(problem.action_count)[:, None]
        ]
    )
    reward_weights, action_model = coefficients[..., 0], coefficients[..., 1:]
    # F_a = I + γM_a(I − γM̄)⁻¹.
    discounted_model = problem.discount * action_model
    identity = np.eye(features.shape[1])
    mean_successor_matrix = np.linalg.inv(identity - discounted_model.mean(0))
    return reward_weights, identity + discounted_model @ mean_successor_matrix
