"""Signatures of traced functions, which identify a user's environment and detect changes to it.

Saved runs store these signatures, so their values must not change between releases.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from pcmeta.envs.gymnax_adapter import GymnaxAdapter, cast_action

# How much another processor's rounding may change a constant, relative to the constant's norm.
_CONSTANT_TOLERANCE = 1e-5


class JaxprSignature(NamedTuple):
    """A summary of a jaxpr that does not depend on the names in the traced code.

    Attributes:
        operations: A hash of the primitives, their data flow and all constants except finite
            floats. It may differ between versions of JAX.
        constants: The norm and one projection of each floating-point constant. They are not
            hashed, so that they can be compared with a tolerance.
    """

    operations: str
    constants: list[list[float]]

    @classmethod
    def from_function(cls, function: Callable[..., PyTree], *examples: PyTree) -> Self:
        """Trace `function` on the arguments `examples`, and return the signature of its jaxpr."""
        hasher, constants = hashlib.sha256(), []
        for item in _serialize_jaxpr(jax.make_jaxpr(function)(*examples)):
            if isinstance(item, str):
                hasher.update(item.encode())
            elif jnp.issubdtype(item.dtype, np.floating):
                is_finite = np.isfinite(item)
                hasher.update(np.float32(item[~is_finite]).tobytes())
                constants.append(_summarize_constant(np.where(is_finite, item, 0).astype(float)))
            else:
                hasher.update(item.tobytes())
        return cls(hasher.hexdigest()[:16], constants)

    @property
    def digest(self) -> str:
        """A hash of `operations`, and of `constants` rounded to five significant digits."""
        constants = "".join(f"{number:.5g}," for summary in self.constants for number in summary)
        return hashlib.sha256((self.operations + constants).encode()).hexdigest()[:16]

    def has_same_constants(self, other: Self) -> bool:
        """Return whether the constants of `other` equal these, up to rounding error."""
        expected, actual = np.reshape(self.constants, (-1, 2)), np.reshape(other.constants, (-1, 2))
        if expected.shape != actual.shape:
            return False
        norms = expected[:, :1]
        return bool(np.all(np.abs(expected - actual) <= _CONSTANT_TOLERANCE * norms))


@jax.enable_x64(False)
def trace_environment_signature(env: GymnaxAdapter) -> JaxprSignature:
    """Return the signature of one reset and one step of `env`, and of its action encoding."""

    def reset_and_step(key: PRNGKeyArray, action: Array) -> tuple:
        observation, state = env.reset_fn(key)
        return observation, env.step_fn(key, state, action), env.actions.encode_action(action)

    key = jax.random.key(0, impl="threefry2x32")
    action = cast_action(env.actions, env.actions.example_action)
    return JaxprSignature.from_function(reset_and_step, key, action)


def make_projection_weights(size: int) -> Float[np.ndarray, " size"]:
    """Return `size` quasi-random weights in [1, 2): the golden-ratio sequence, plus 1."""
    return 1 + np.arange(size) * (5**0.5 - 1) / 2 % 1


def _summarize_constant(values: np.ndarray) -> list[float]:
    """Return the norm of `values`, and their projection on a fixed direction."""
    values = np.ravel(values)
    direction = 2 * make_projection_weights(len(values)) - 3
    return [float(np.linalg.norm(values)), float(values @ direction)]


def _serialize_jaxpr(jaxpr: Any) -> Iterator[str | np.ndarray]:
    """Yield the constants, primitives and variables of an open or a closed jaxpr, in order."""
    yield from map(_convert_to_numpy, getattr(jaxpr, "consts", ()))
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    variable_indices: dict[Any, int] = {}

    def serialize_variables(variables: list) -> Iterator[str | np.ndarray]:
        for variable in variables:
            if isinstance(variable, core.Literal):
                yield _convert_to_numpy(variable.val)
            else:
                index = variable_indices.setdefault(variable, len(variable_indices))
                yield f"{index}:{variable.aval.str_short()};"

    yield from serialize_variables([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from serialize_variables([*equation.invars, *equation.outvars])
        for name, parameter in sorted(equation.params.items()):
            for value in jax.tree.leaves(parameter):
                if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                    yield from _serialize_jaxpr(value)
                elif isinstance(value, int | float | np.number | np.dtype):
                    yield f"{name}={value};"
    yield from serialize_variables(jaxpr.outvars)


def _convert_to_numpy(value: Any) -> np.ndarray:
    is_key = jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)
