"""Changes of coordinates for state vectors: PCA, and an invertible non-linear scrambling."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pcmeta.backend.matmul import sum_outer_products
from pcmeta.nn.losses import StepArray
from pcmeta.protocols import Vector
from pcmeta.utils.pca import compute_pca_from_covariance

States = Float[Array, "time episodes size"]
EncodedVector = Float[Array, " coordinates"]


class StateMoments(NamedTuple):
    """The mean and the variance of each entry of a state vector."""

    mean: Vector
    variance: Vector

    @classmethod
    def from_states(cls, states: States, mask: StepArray) -> Self:
        """Compute the moments of `states` over the steps where `mask` is 1."""
        weights = mask / mask.sum()
        # Subtracting one state first gives a constant entry a variance of exactly zero.
        offsets = states - states[0, 0]
        mean_offset = jnp.tensordot(weights, offsets, 2, precision="highest")
        return cls(
            mean=states[0, 0] + mean_offset,
            variance=jnp.tensordot(weights, (offsets - mean_offset) ** 2, 2),
        )


class PrincipalCoordinates(NamedTuple):
    """A projection onto the leading principal axes. It is not invertible."""

    mean: Vector
    axes: Float[Array, "size components"]

    @classmethod
    def from_states(cls, states: States, mask: StepArray, component_count: int) -> Self:
        """Fit `component_count` principal axes to `states` at the steps where `mask` is 1."""
        mean = StateMoments.from_states(states, mask).mean
        centered = (states - mean) * mask[..., None]
        # The rounding of `centered.T @ centered` depends on the number of cores, and a mapper's
        # training amplifies that into a different fit.
        scatter = sum_outer_products(centered, centered)
        return cls(mean, compute_pca_from_covariance(scatter).axes[:, :component_count])

    def encode(self, vector: Vector) -> EncodedVector:
        """Return the principal components of `vector`."""
        return (vector - self.mean) @ self.axes

    def decode(self, vector: EncodedVector) -> Vector:
        """Return the least-squares reconstruction from the components in `vector`."""
        return self.mean + self.axes @ vector


class ScrambledCoordinates(NamedTuple):
    """An invertible non-linear map: standardise, rotate, apply arcsinh, and rotate again."""

    mean: Vector
    scale: Vector
    rotations: Float[Array, "2 size size"]

    @classmethod
    def from_states(cls, states: States, mask: StepArray, key: PRNGKeyArray) -> Self:
        """Standardise by `states` where `mask` is 1, and sample the rotations with `key`."""
        rotations = jax.random.orthogonal(key, states.shape[-1], (2,))
        mean, variance = StateMoments.from_states(states, mask)
        return cls(mean, jnp.sqrt(variance) + 1e-3, rotations)

    def encode(self, vector: Vector) -> Vector:
        """Scramble `vector`."""
        standardized = (vector - self.mean) / self.scale
        return jnp.arcsinh(standardized @ self.rotations[0]) @ self.rotations[1]

    def decode(self, vector: Vector) -> Vector:
        """Invert `encode` on `vector`."""
        standardized = jnp.sinh(vector @ self.rotations[1].T) @ self.rotations[0].T
        return standardized * self.scale + self.mean


Coordinates = PrincipalCoordinates | ScrambledCoordinates
