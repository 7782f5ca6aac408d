"""Feed-forward Flax modules. The names of submodules and parameters are paths in checkpoints."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from pcmeta.backend.matmul import add_bias, matmul


class LayerInitializer(NamedTuple):
    """The initial distribution of a layer's kernel and bias.

    Attributes:
        kind: "normal" draws weights with variance `gain`² / input size. "normc" draws normal
            weights and scales each column to norm `gain`. "uniform" is PyTorch's default, for the
            kernel and the bias, and ignores the other attributes.
        gain: The scale of the kernel.
        bias_scale: The standard deviation of the normally distributed bias.
    """

    kind: Literal["normal", "normc", "uniform"] = "normal"
    gain: float = 1.0
    bias_scale: float = 0.0

    def init_kernel(self, key: PRNGKeyArray, input_size: int, output_size: int) -> Array:
        """Draw a kernel of shape (`input_size`, `output_size`) from `key`."""
        shape = input_size, output_size
        if self.kind == "uniform":
            return jax.random.uniform(key, shape, "float32", -1, 1) / input_size**0.5
        weights = jax.random.normal(key, shape, "float32")
        norm = jnp.linalg.norm(weights, axis=0) if self.kind == "normc" else input_size**0.5
        return weights * (self.gain / norm)

    def init_bias(self, key: PRNGKeyArray, input_size: int, output_size: int) -> Array:
        """Draw a bias of shape (`output_size`,) from `key`, for a layer of `input_size` inputs."""
        if self.kind == "uniform":
            return self.init_kernel(key, input_size, output_size)[0]
        if not self.bias_scale:
            return jnp.zeros(output_size, "float32")
        return self.bias_scale * jax.random.normal(key, (output_size,), "float32")


class Linear(nn.Module):
    """An affine layer, x W + b.

    Attributes:
        output_size: The size of the output's last axis.
        initializer: The initial distribution of W and b.
    """

    output_size: int
    initializer: LayerInitializer = LayerInitializer()

    def __call__(self, inputs: Array) -> Array:
        return self.apply_split(inputs, 1)[0]

    @nn.compact
    def apply_split(self, inputs: Array, sections: int | Sequence[int]) -> list[Array]:
        """Return `jnp.split(self(inputs), sections, -1)`, faster, by splitting the weights."""
        sizes = inputs.shape[-1], self.output_size
        kernel = self.param("kernel", self.initializer.init_kernel, *sizes)
        bias = self.param("bias", self.initializer.init_bias, *sizes)
        parts = zip(jnp.split(kernel, sections, 1), jnp.split(bias, sections), strict=True)
        return [
            add_bias(matmul(inputs, kernel_part), bias_part) for kernel_part, bias_part in parts
        ]


class MLP(nn.Module):
    """A multilayer perceptron with a linear output layer.

    Attributes:
        hidden_sizes: The size of each hidden layer.
        output_size: The size of the output's last axis.
        activation: The nonlinearity after each hidden layer.
        hidden_init: The initializer of the hidden layers. Only the first uses its `bias_scale`.
        output_init: The initializer of the output layer.
    """

    hidden_sizes: Sequence[int]
    output_size: int
    activation: Callable[[Array], Array] = nn.relu
    hidden_init: LayerInitializer = LayerInitializer()
    output_init: LayerInitializer = LayerInitializer()

    def __call__(self, inputs: Array) -> Array:
        return self.apply_split(inputs, 1)[0]

    @nn.compact
    def apply_split(self, inputs: Array, sections: int | Sequence[int]) -> list[Array]:
        """Return `jnp.split(self(inputs), sections, -1)`, faster, by splitting the weights."""
        hidden = inputs
        for index, size in enumerate(self.hidden_sizes):
            initializer = self.hidden_init._replace(bias_scale=0.0) if index else self.hidden_init
            hidden = self.activation(Linear(size, initializer, name=f"hidden_{index}")(hidden))
        output_layer = Linear(self.output_size, self.output_init, name="output")
        return output_layer.apply_split(hidden, sections)


class ActorCritic(nn.Module):
    """A policy head and a value head, on tanh MLPs.

    Attributes:
        hidden_sizes: The size of each hidden layer.
        policy_size: The number of parameters of the action distribution.
        separate_critic: Whether each head has its own MLP. If not, they share the hidden layers.
        hidden_init: The initializer of the hidden layers.
        output_init: The initializer of the output layers.
    """

    hidden_sizes: Sequence[int]
    policy_size: int
    separate_critic: bool
    hidden_init: LayerInitializer
    output_init: LayerInitializer

    def setup(self) -> None:
        def make_mlp(output_size: int) -> MLP:
            return MLP(self.hidden_sizes, output_size, nn.tanh, self.hidden_init, self.output_init)

        if self.separate_critic:
            self.actor, self.critic = make_mlp(self.policy_size), make_mlp(1)
        else:
            self.shared = make_mlp(self.policy_size + 1)
            nn.share_scope(self, self.shared)  # checkpoint paths have no "shared" component

    def __call__(self, inputs: Array) -> Sequence[Array]:
        """Return the policy's parameters, (*batch, policy_size), and the value, (*batch, 1)."""
        if self.separate_critic:
            return self.actor(inputs), self.critic(inputs)
        return self.shared.apply_split(inputs, [self.policy_size])


class _PerActionLinear(nn.Module):
    """An affine layer with one head for each action, of which a one-hot action selects one."""

    output_size: int
    initializer: LayerInitializer

    @nn.compact
    def __call__(self, inputs: Array, action: Array) -> Array:
        input_size, action_count = inputs.shape[-1], action.shape[-1]
        sizes = input_size, action_count * self.output_size
        kernel = self.param("kernel", self.initializer.init_kernel, *sizes)
        bias = self.param("bias", self.initializer.init_bias, *sizes)
        if self.output_size > input_size:  # apply the one-hot mask on the narrower side
            masked_inputs = inputs[..., None] * action[..., None, :]
            masked_inputs = masked_inputs.reshape(*inputs.shape[:-1], -1)
            weights = jnp.vstack([kernel, bias]).reshape(-1, self.output_size)
            return matmul(jnp.concatenate([masked_inputs, action], -1), weights)
        # Sum over the heads by a matmul, which is faster than a reduction over a short axis.
        summation = np.tile(np.eye(self.output_size, dtype=np.float32), (action_count, 1))
        all_outputs = add_bias(matmul(inputs, kernel), bias)
        masked_outputs = all_outputs * jnp.repeat(action, self.output_size, -1)
        return matmul(masked_outputs, jnp.asarray(summation))


class _PerActionMLP(nn.Module):
    """A hidden ReLU layer, followed by a `_PerActionLinear`."""

    hidden_size: int
    output_size: int
    initializer: LayerInitializer

    @nn.compact
    def __call__(self, inputs: Array, action: Array) -> Array:
        hidden = nn.relu(Linear(self.hidden_size, self.initializer, name="hidden_0")(inputs))
        return _PerActionLinear(self.output_size, self.initializer, name="output")(hidden, action)


class Decoder(nn.Module):
    """An MLP that predicts the outcome of an action from a sample of the belief.

    Attributes:
        hidden_size: The size of its one hidden layer.
        output_size: The size of the prediction.
        per_action: Whether a one-hot action selects an output head. If not, the action is an input.
        initializer: The initializer of both layers.
    """

    hidden_size: int
    output_size: int
    per_action: bool
    initializer: LayerInitializer = LayerInitializer()

    @nn.compact
    def __call__(
        self, latent: Float[Array, "*batch latent"], action: Float[Array, "*batch actions"]
    ) -> Float[Array, "*batch outputs"]:
        initializer = self.initializer
        if self.per_action:
            heads = _PerActionMLP(self.hidden_size, self.output_size, initializer, name="mlp")
            return heads(latent, action)
        mlp = MLP(
            [self.hidden_size], self.output_size, nn.relu, initializer, initializer, name="mlp"
        )
        return mlp(jnp.concat([latent, action], axis=-1))
