"""The default mapper: whitened inputs, a short run of Adam, and a least-squares output layer."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from pcmeta.backend.matmul import matmul, sum_outer_products
from pcmeta.backend.prng import sample_normal
from pcmeta.similarity.mappers.datasets import EpisodeDataset, StepDataset

MIN_WIDTH, MAX_WIDTH = 32, 128  # of a hidden layer
_REFERENCE_ROW_COUNT = 20_000
_MAX_WHITENED_SIZE = 512  # the cost of whitening is cubic in the input size


class _MLPParams(NamedTuple):
    """An MLP with three hidden layers.

    Only the first has a bias, because the others' would make a training step 50% slower.
    """

    bias: Array
    hidden_kernels: list[Array]
    output_kernel: Array

    @classmethod
    def init(cls, key: PRNGKeyArray, input_size: int, width: int, output_size: int) -> Self:
        # One sample for all arrays compiles faster than a sample for each.
        noise = sample_normal(key, (1 + input_size + 2 * width, width))
        # A random bias spreads the units' non-linear regions over the data.
        bias, first, *others = jnp.split(noise, [1, 1 + input_size, 1 + input_size + width])
        kernels = [first * (0.5 / input_size) ** 0.5]
        kernels += [kernel * (2 / width) ** 0.5 for kernel in others]
        return cls(bias[0], kernels, jnp.zeros((width, output_size), noise.dtype))

    def compute_features(self, inputs: Array) -> Array:
        """Return the activations of the last hidden layer."""
        features = _hard_swish(matmul(inputs, self.hidden_kernels[0]) + self.bias)
        for kernel in self.hidden_kernels[1:]:
            features = _hard_swish(matmul(features, kernel))
        return features


@jax.tree_util.register_static
@dataclass(frozen=True)
class FastMapper:
    """An MLP that is trained for a fixed number of minibatches.

    Without early stopping it needs no validation episodes, and seeds stay in lockstep on a GPU.

    Attributes:
        batch_count: The number of minibatches for 20,000 rows. It scales with their cube root.
        batch_size: The rows in a minibatch.
        learning_rate: Adam's peak rate at MIN_WIDTH. It scales inversely with the width.
        warmup_batches: The length of the linear warmup.
        decay_fraction: The final fraction of training, in which the rate decays linearly to zero.
        damping: Added to each variance before whitening, so that noise is not amplified.
        ridge: The output layer's L2 penalty, relative to the mean variance of its inputs.
    """

    batch_count: int = 900
    batch_size: int = 64
    learning_rate: float = 0.025
    warmup_batches: int = 10
    decay_fraction: float = 0.7
    damping: float = 0.1
    ridge: float = 1e-4

    def fit_predict(
        self, key: PRNGKeyArray, dataset: EpisodeDataset, test_inputs: Array
    ) -> tuple[Array, Array]:
        """Fit `dataset` with `key`. Return the outputs at `test_inputs`, and the batch count."""
        steps = dataset.flatten_steps()
        inputs, test_inputs = _whiten_inputs(steps, test_inputs, self.damping)
        # A larger dataset can be trained on for longer without overfitting.
        batch_count = math.ceil(self.batch_count * (len(inputs) / _REFERENCE_ROW_COUNT) ** (1 / 3))
        params = self._train_mlp(key, steps._replace(inputs=inputs), batch_count)
        features = steps._replace(inputs=params.compute_features(inputs))
        test_features = params.compute_features(test_inputs)
        return _predict_with_ridge(features, test_features, self.ridge), jnp.int32(batch_count)

    def _train_mlp(self, key: PRNGKeyArray, steps: StepDataset, batch_count: int) -> _MLPParams:
        input_size, output_size = steps.inputs.shape[1], steps.outputs.shape[1]
        # Wide enough for the larger state, and for both signs of each entry of the smaller one.
        required_width = max(input_size, output_size, 2 * min(input_size, output_size))
        width = min(max(MIN_WIDTH, required_width), MAX_WIDTH)

        def compute_learning_rate(step: Array) -> Array:
            warmup = (step + 1) / self.warmup_batches
            decay = (1 - step / batch_count) / self.decay_fraction
            peak_rate = self.learning_rate * MIN_WIDTH / width
            return peak_rate * jnp.minimum(jnp.minimum(warmup, decay), 1)

        optimizer = optax.adam(compute_learning_rate, b2=0.99)

        def compute_loss(params: _MLPParams, indices: Array) -> Array:
            features = params.compute_features(steps.inputs[indices])
            predictions = matmul(features, params.output_kernel)
            return jnp.sum((predictions - steps.outputs[indices]) ** 2)

        def train_step(carry: tuple, indices: Array) -> tuple[tuple, None]:
            params, opt_state = carry
            gradients = jax.grad(compute_loss)(params, indices)
            updates, opt_state = optimizer.update(gradients, opt_state)
            return (optax.apply_updates(params, updates), opt_state), None

        init_key, batch_key = jax.random.split(key)
        params = _MLPParams.init(init_key, input_size, width, output_size)
        batches = steps.sample_indices(batch_key, (batch_count, self.batch_size))
        (params, _), _ = jax.lax.scan(train_step, (params, optimizer.init(params)), batches)
        return params


def _hard_swish(x: Array) -> Array:
    """Compute x · clip(x / 4 + 1/2, 0, 1), which fits smooth maps in fewer steps than ReLU."""
    return x * jnp.clip(x / 4 + 0.5, 0, 1)


def _whiten_inputs(steps: StepDataset, test_inputs: Array, damping: float) -> tuple[Array, Array]:
    """Decorrelate the training and the test inputs, and scale them to a mean square of 1.

    A recurrent state often holds its memory along axes of low variance, which Adam is slow to fit.
    """
    masked_inputs = steps.inputs * steps.mask[:, None]
    input_size = steps.inputs.shape[1]
    if input_size > _MAX_WHITENED_SIZE:
        return steps.inputs, test_inputs
    covariance = sum_outer_products(masked_inputs, masked_inputs) / steps.mask.sum()
    variances, axes = jnp.linalg.eigh(covariance)
    gains = 1 / (variances + damping)
    whitening = axes * jnp.sqrt(gains * input_size / jnp.maximum(variances @ gains, 1e-6))
    return steps.inputs @ whitening, test_inputs @ whitening


def _predict_with_ridge(
    steps: StepDataset, test_inputs: Float[Array, "*batch inputs"], ridge: float
) -> Float[Array, "*batch outputs"]:
    """Fit ridge regression to `steps`, whose outputs have zero mean, and apply it."""
    # At a GPU's default precision, rounding errors would exceed the ridge penalty.
    with jax.default_matmul_precision("highest"):
        mean = steps.mask @ steps.inputs / steps.mask.sum()
        centered = (steps.inputs - mean) * steps.mask[:, None]
        scatter = sum_outer_products(centered, centered)
        scatter += (ridge * jnp.diag(scatter).mean() + 1e-6) * jnp.eye(len(scatter))
        coefficients = jnp.linalg.solve(scatter, sum_outer_products(centered, steps.outputs))
        return (test_inputs - mean) @ coefficients
