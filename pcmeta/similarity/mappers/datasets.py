"""The training data of a mapper."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pcmeta.nn.losses import StepArray


class StepDataset(NamedTuple):
    """A row for each step of each episode. `mask` is 0 for the steps after an episode's end."""

    inputs: Float[Array, "rows inputs"]
    outputs: Float[Array, "rows outputs"]
    mask: Float[Array, " rows"]

    def sample_indices(
        self, key: PRNGKeyArray, shape: tuple[int, int]
    ) -> Int[Array, "batches batch"]:
        """Sample an array of `shape` from the indices of unmasked rows, with replacement."""
        (valid_indices,) = jnp.nonzero(self.mask, size=len(self.mask))
        return valid_indices[jax.random.randint(key, shape, 0, jnp.count_nonzero(self.mask))]


class EpisodeDataset(NamedTuple):
    """Standardised and zero-padded states.

    Attributes:
        inputs: The source states.
        outputs: The target states.
        mask: 1 until an episode's end.
        input_size: The size of a source state without padding.
        output_size: The size of a target state without padding.
    """

    inputs: Float[Array, "time episodes inputs"]
    outputs: Float[Array, "time episodes outputs"]
    mask: StepArray
    input_size: int
    output_size: int

    def flatten_steps(self, episodes: slice = slice(None)) -> StepDataset:
        """Select `episodes`, and merge the time and episode axes."""
        arrays = self.inputs, self.outputs, self.mask
        return StepDataset(*(jax.lax.collapse(array[:, episodes], 0, 2) for array in arrays))
