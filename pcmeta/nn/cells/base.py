"""The base class of the built-in cells, which adds `unroll` to `flax.linen.RNNCellBase`."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from pcmeta.backend.matmul import matmul
from pcmeta.config.settings import Settings

InputSequence = Float[Array, "time episodes inputs"]
OutputSequence = Float[Array, "time episodes features"]

_FLAX_FIELDS = ("parent", "name")


class SegmentContext(NamedTuple):
    """What a cell needs to unroll segments, which may start in mid-episode and span episodes.

    Attributes:
        carry: The carry before the first step.
        timestep: Each step's index in its episode. The carry is reset where this is 0.
    """

    carry: PyTree
    timestep: Int[Array, "time episodes"]

    @staticmethod
    def reset_at_episode_start(vectors: PyTree, timestep: Array | None) -> PyTree:
        """Set the leaves of `vectors` to zero where `timestep` is 0, unless `timestep` is None."""
        if timestep is None:
            return vectors
        return jax.tree.map(lambda leaf: jnp.where(timestep[..., None] > 0, leaf, 0), vectors)


@jax.custom_jvp
def use_cached_value(computed: PyTree, cached: PyTree | None) -> PyTree:
    """Return `cached` with the derivative of `computed`, or `computed` if `cached` is None.

    The compiler can then remove the computation of the value of `computed`.
    """
    return computed if cached is None else cached


use_cached_value.defjvp(lambda primals, tangents: (use_cached_value(*primals), tangents[0]))


class SequenceCell(nn.RNNCellBase):
    """A cell that can also process whole sequences, faster than autodiff through its steps.

    Attributes:
        features: The size of the output.
        input_init: "normal" for normal input weights and biases, or "orthogonal" for orthogonal
            weights and zero biases.
        input_scale: The standard deviation or gain of the input weights.
        input_spread: The units' input scales are log-spaced from 1 to this factor.
        non_setting_fields: The fields of a subclass that `from_settings` leaves at their defaults.
    """

    features: int
    input_init: str = "normal"
    input_scale: float = 0.5
    input_spread: float = 1.0

    non_setting_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_settings(cls, settings: Settings, horizon: int) -> Self:
        """Construct the cell, taking each field from the setting of the same name.

        Args:
            settings: The agent's settings. `features` comes from `settings.hidden`.
            horizon: The maximum length of an episode, for a cell that has this field.

        Raises:
            TypeError: If a field matches no setting and is not in `non_setting_fields`.
        """
        values: dict[str, Any] = vars(settings) | {"features": settings.hidden, "horizon": horizon}
        excluded = (*_FLAX_FIELDS, *cls.non_setting_fields)
        names = [field.name for field in dataclasses.fields(cls) if field.name not in excluded]
        if unmatched := [name for name in names if name not in values]:
            raise TypeError(
                f"fields {unmatched} of {cls.__name__} match no setting; expected each to be a "
                "field of Settings or to be listed in non_setting_fields"
            )
        return cls(**{name: values[name] for name in names})

    def step(self, carry: PyTree, inputs: Array) -> tuple[PyTree, Array, PyTree]:
        """Advance `carry` by one step of `inputs`.

        Returns:
            The carry and the output of `__call__`, and the activations that `unroll` can reuse.
        """
        carry, output = self(carry, inputs)
        return carry, output, ()

    def unroll(
        self,
        inputs: InputSequence,
        cached: tuple[PyTree, PyTree] | None = None,
        segment: SegmentContext | None = None,
    ) -> OutputSequence:
        """Compute the outputs at every step of a batch of sequences.

        Args:
            inputs: The inputs at every step.
            cached: The carries and activations of `step`, stacked over time, if the current weights
                computed them from `inputs`. The cell may then skip its forward pass.
            segment: The context of segments. If None, each sequence is one whole episode.
        """
        raise NotImplementedError

    @property
    def num_feature_axes(self) -> int:
        return 1

    @nn.nowrap
    def init_input_weights(self, key: PRNGKeyArray, input_size: int, block_count: int = 1) -> Array:
        """Draw the weights from `input_size` inputs to `block_count` blocks of `features` units.

        Returns:
            Shape (input_size + 1, block_count × features). The last row is the bias.
        """
        unit_count = block_count * self.features
        if self.input_init == "normal":
            weights = jax.random.normal(key, (input_size + 1, unit_count))
        else:
            kernel = nn.initializers.orthogonal()(key, (input_size, unit_count))
            weights = jnp.vstack([kernel, jnp.zeros(unit_count)])
        # Units with a range of gains encode a scalar reward both finely and over a wide range.
        gains = self.input_spread ** jnp.tile(jnp.linspace(0, 1, self.features), block_count)
        return weights * (self.input_scale * gains)

    @nn.nowrap
    def embed_inputs(self, inputs: Array) -> Array:
        """Return tanh(`inputs` U + b). Call this from a compact method, as it creates U and b."""
        weights = self.param("embedding", self.init_input_weights, inputs.shape[-1])
        return jnp.tanh(matmul(inputs, weights[:-1]) + weights[-1])
