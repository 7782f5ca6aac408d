"""The fingerprint of a user's code, which a run saves in order to detect a later change.

It has two parts. The signature of the traced program reveals any change, however rarely that has an
effect, but another JAX version may trace the same code differently. Statistics of the outputs on
random inputs are comparable across versions.
"""

import functools
import importlib.metadata
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import scipy.stats
from jaxtyping import Float, PRNGKeyArray, PyTree

from pcmeta.tasks.signatures import JaxprSignature, make_projection_weights
from pcmeta.version import __version__

# The probability that a different PRNG stream alone makes one statistic look changed.
_SIGNIFICANCE_LEVEL = 1e-8
_RELATIVE_TOLERANCE = 1e-4
_SAMPLE_COUNT = 16
_TRACING_LIBRARIES = ("jax", "gymnax", "flax", "optax")


class Fingerprint(NamedTuple):
    """Identifies what a function computes.

    Attributes:
        tracer: The versions of the libraries that determine how code is traced.
        signature: The signature of the traced program.
        statistics: Weighted sums of the outputs, with a row for each independent sample.
    """

    tracer: str
    signature: JaxprSignature
    statistics: Float[np.ndarray, "samples statistics"]

    @classmethod
    def from_statistics(cls, signature: JaxprSignature, statistics: np.ndarray) -> Self:
        """Return the fingerprint with `signature` and `statistics` under the installed versions."""
        return cls(_describe_tracer(), signature, statistics)

    @classmethod
    @jax.enable_x64(False)
    def from_function(cls, function: Callable[[PRNGKeyArray], PyTree]) -> Self:
        """Fingerprint `function`, which samples its own inputs from a PRNG key."""
        keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), _SAMPLE_COUNT)
        leaves = jax.tree.leaves(jax.jit(lambda keys: jax.lax.map(function, keys))(keys))
        outputs = np.hstack([np.reshape(leaf, (_SAMPLE_COUNT, -1)) for leaf in leaves], dtype=float)
        outputs = np.where(np.isfinite(outputs), outputs, 0)
        statistics = np.stack([outputs, outputs**2], 1) @ make_projection_weights(outputs.shape[1])
        return cls.from_statistics(JaxprSignature.from_function(function, keys[0]), statistics)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        signature = JaxprSignature(saved["operations"], saved["constants"])
        return cls(saved["tracer"], signature, np.array(saved["sums"], float))

    def add_library(self, library: str) -> Self:
        """Return a copy whose `tracer` also has the installed version of `library`."""
        return self._replace(tracer=f"{self.tracer}, {_describe_version(library)}")

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that a run saves."""
        operations, constants = self.signature
        return {
            "tracer": self.tracer,
            "operations": operations,
            "constants": constants,
            "sums": self.statistics.tolist(),
        }

    def is_equivalent_to(self, other: Self) -> bool:
        """Return whether `other` is of the same code. Other versions may trace that differently."""
        if self.signature.operations != other.signature.operations:
            return self.tracer != other.tracer and self.has_same_behavior(other)
        return self.signature.has_same_constants(other.signature) and self.has_same_behavior(other)

    def has_same_behavior(self, other: Self) -> bool:
        """Return whether a paired t-test finds no difference from the statistics of `other`.

        The test is sensitive if both used the same random numbers, and remains valid if not.
        """
        if self.statistics.shape != other.statistics.shape:
            return False
        differences = self.statistics - other.statistics
        critical_value = scipy.stats.t.isf(_SIGNIFICANCE_LEVEL, len(differences) - 1)
        sampling_margin = critical_value * scipy.stats.sem(differences)
        rounding_margin = _RELATIVE_TOLERANCE * np.abs(self.statistics).max(0)
        return bool(np.all(np.abs(differences.mean(0)) <= sampling_margin + rounding_margin))


@functools.cache
def _describe_tracer() -> str:
    return ", ".join([f"pcmeta {__version__}", *map(_describe_version, _TRACING_LIBRARIES)])


def _describe_version(library: str) -> str:
    return f"{library} {importlib.metadata.version(library)}"
