"""The mapper of the paper's appendix A.4, with early stopping, which the paper does not specify."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from pcmeta.nn.layers import MLP, LayerInitializer
from pcmeta.similarity.mappers.datasets import EpisodeDataset

HIDDEN_SIZES = (64, 128, 64)
LEARNING_RATE = 1e-3
BATCH_SIZE = 64
VALIDATION_FRACTION = 0.2  # of the training episodes


class _EarlyStoppingState(NamedTuple):
    params: PyTree
    opt_state: PyTree
    best_params: PyTree
    best_loss: Array
    stalled_count: Array  # consecutive validations without improvement
    validation_count: Array


@jax.tree_util.register_static
@dataclass(frozen=True)
class PaperMapper:
    """A ReLU MLP that is trained with Adam until its validation loss stops improving.

    The loss is the mean squared error, as a fraction of the target's variance. A decrease counts as
    an improvement only if it exceeds both minimums.

    Attributes:
        validation_interval: The minibatches between two validations.
        max_stalled_validations: Training stops after this many in a row without improvement.
        min_relative_improvement: The minimum decrease, as a fraction of the loss.
        min_absolute_improvement: The minimum decrease. Training also stops at a loss this low.
        max_validations: Training stops after this many validations.
    """

    validation_interval: int = 250
    max_stalled_validations: int = 2
    min_relative_improvement: float = 0.02
    min_absolute_improvement: float = 5e-4
    max_validations: int = 100

    def fit_predict(
        self, key: PRNGKeyArray, dataset: EpisodeDataset, test_inputs: Array
    ) -> tuple[Array, Array]:
        """Fit `dataset` with `key`. Return the outputs at `test_inputs`, and the batch count."""
        # The initial weights scale with the padded input size. This factor cancels the padding.
        input_gain = jnp.sqrt(test_inputs.shape[-1] / dataset.input_size)
        # Random biases spread the ReLUs' kinks over the data. Without them, a map that is sharply
        # non-linear in one input is learned so slowly that training stops too early.
        hidden_initializer = LayerInitializer(gain=2**0.5, bias_scale=1.0)
        output_initializer = LayerInitializer(gain=0.1)
        output_size = dataset.outputs.shape[-1]
        network = MLP(
            HIDDEN_SIZES, output_size, jax.nn.relu, hidden_initializer, output_initializer
        )
        state = self._train_mlp(key, network, dataset._replace(inputs=input_gain * dataset.inputs))
        predictions: Any = network.apply(state.best_params, input_gain * test_inputs)
        return predictions, state.validation_count * self.validation_interval

    def _train_mlp(
        self, key: PRNGKeyArray, network: MLP, dataset: EpisodeDataset
    ) -> _EarlyStoppingState:
        """Train `network`, with whole episodes of `dataset` held out for validation.

        The parameters that are validated and kept are the mean since the last validation. That
        removes most of Adam's noise, which would hide small errors and make stopping random.
        """
        held_out_count = max(1, round(VALIDATION_FRACTION * dataset.mask.shape[1]))
        validation = dataset.flatten_steps(slice(held_out_count))
        training = dataset.flatten_steps(slice(held_out_count, None))
        is_unpadded = jnp.arange(training.outputs.shape[1]) < dataset.output_size
        output_weights = is_unpadded / dataset.output_size
        optimizer = optax.adam(LEARNING_RATE)
        init_key, batch_key = jax.random.split(key)

        def compute_loss(params: PyTree, inputs: Array, outputs: Array, mask: Array) -> Array:
            predictions: Any = network.apply(params, inputs)
            return jnp.average((predictions - outputs) ** 2 @ output_weights, weights=mask)

        def train_step(carry: tuple, indices: Array) -> tuple[tuple, None]:
            params, opt_state, params_sum = carry
            batch = training.inputs[indices], training.outputs[indices], jnp.ones(BATCH_SIZE)
            updates, opt_state = optimizer.update(jax.grad(compute_loss)(params, *batch), opt_state)
            params = optax.apply_updates(params, updates)
            return (params, opt_state, optax.tree.add(params_sum, params)), None

        def train_and_validate(state: _EarlyStoppingState) -> _EarlyStoppingState:
            round_key = jax.random.fold_in(batch_key, state.validation_count)
            batches = training.sample_indices(round_key, (self.validation_interval, BATCH_SIZE))
            carry = state.params, state.opt_state, optax.tree.zeros_like(state.params)
            (params, opt_state, params_sum), _ = jax.lax.scan(train_step, carry, batches)
            mean_params = optax.tree.scale(1 / self.validation_interval, params_sum)
            loss = compute_loss(mean_params, *validation)
            min_improvement = jnp.maximum(
                self.min_relative_improvement * loss, self.min_absolute_improvement
            )
            has_improved = state.best_loss - loss > min_improvement
            is_best = loss < state.best_loss
            return _EarlyStoppingState(
                params=params,
                opt_state=opt_state,
                best_params=optax.tree.where(is_best, mean_params, state.best_params),
                best_loss=jnp.fmin(loss, state.best_loss),
                stalled_count=jnp.where(has_improved, 0, state.stalled_count + 1),
                validation_count=state.validation_count + 1,
            )

        def should_continue(state: _EarlyStoppingState) -> Array:
            return (
                (state.best_loss > self.min_absolute_improvement)
                & (state.stalled_count < self.max_stalled_validations)
                & (state.validation_count < self.max_validations)
            )

        params = network.init(init_key, training.inputs[:1])
        initial_state = _EarlyStoppingState(
            params=params,
            opt_state=optimizer.init(params),
            best_params=params,
            best_loss=jnp.float32(jnp.inf),
            stalled_count=jnp.int32(0),
            validation_count=jnp.int32(0),
        )
        return jax.lax.while_loop(should_continue, train_and_validate, initial_state)
