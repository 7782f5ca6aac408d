"""A model of choice: an agent with bounded free parameters.

The optimizer works in the unit cube. Each coordinate maps to its parameter's range through sinh.
"""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from pcmeta.config.validation import validate_number
from pcmeta.errors import check_input
from pcmeta.protocols import Agent

# The columns of the result of `fit` that precede the parameters.
FIT_COLUMNS = ("subject", "model", "trials", "log_likelihood", "bic", "held_out_log_likelihood")
AT_BOUND_COLUMN = "at_bound"  # the last column: the names of the parameters that are at a bound


class FreeParameter(NamedTuple):
    """A scalar parameter to fit.

    Attributes:
        name: The keyword under which the model's agent receives it.
        low: The lower bound.
        high: The upper bound.
        knee: The magnitude at which the search scale changes from linear to logarithmic.
    """

    name: str
    low: float
    high: float
    knee: float

    @classmethod
    def from_bounds(cls, name: Any, bounds: Any) -> Self:
        """Validate a parameter's `name` and its `bounds`, `(low, high)` or `(low, high, knee)`."""
        reserved_names = (*FIT_COLUMNS, AT_BOUND_COLUMN)
        check_input(
            isinstance(name, str) and name not in reserved_names,
            f"a parameter's name must be a string other than {', '.join(reserved_names)}, "
            f"not {name!r}",
        )
        check_input(
            isinstance(bounds, Sequence) and len(bounds) in (2, 3),
            f"the bounds of {name} must be (low, high) or (low, high, knee), "
            f"not {reprlib.repr(bounds)}",
        )
        low = validate_number(f"the lower bound of {name}", bounds[0], float, -math.inf)
        high = validate_number(
            f"the upper bound of {name}", bounds[1], float, low, exclusive_minimum=True
        )
        knee = bounds[2] if len(bounds) == 3 else max(abs(low), abs(high))
        knee = validate_number(f"the knee of {name}", knee, float, 0, exclusive_minimum=True)
        return cls(name, low, high, knee)

    def with_bounds(self, bounds: Any) -> Self:
        """Return the parameter with new `bounds`. It keeps its knee unless they include one."""
        parameter = self.from_bounds(self.name, bounds)
        return parameter if len(bounds) == 3 else parameter._replace(knee=self.knee)

    def from_unit_interval(self, coordinate: Float[Any, "..."]) -> Float[Any, "..."]:
        """Map a NumPy or JAX `coordinate` from [0, 1] to the parameter's range."""
        low, high = (math.asinh(bound / self.knee) for bound in (self.low, self.high))
        return self.knee * coordinate.__array_namespace__().sinh(low + coordinate * (high - low))

    def compute_estimates(
        self, coordinates: Float[np.ndarray, " count"]
    ) -> Float[np.ndarray, " count"]:
        """Map `coordinates` like `from_unit_interval`, but map 0 and 1 exactly to the bounds."""
        values = self.from_unit_interval(coordinates)
        return np.select([coordinates == 0, coordinates == 1], [self.low, self.high], values)


class Model:
    """A model of choice, for `fit` and `simulate`.

    Args:
        name: The model's name in tables.
        agent: A class or a function that takes the parameters as keywords and returns an agent,
            with the methods `initial_state`, `update` and `policy`. It is differentiated, so the
            parameters are JAX arrays.
        parameters: The bounds `(low, high)` of each parameter. With `(low, high, knee)`, the
            search is logarithmic for magnitudes above `knee`.
    """

    def __init__(
        self,
        name: str,
        agent: Callable[..., Agent],
        parameters: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        check_input(
            isinstance(name, str) and name,
            f"a model's name must be a non-empty string, not {reprlib.repr(name)}",
        )
        check_input(
            callable(agent),
            f"the agent of {name} must be a class or a function, not {reprlib.repr(agent)}",
        )
        bounds = {} if parameters is None else parameters
        check_input(
            isinstance(bounds, Mapping),
            f"the parameters of {name} must map names to bounds, not {reprlib.repr(bounds)}",
        )
        self.name = name
        # `Partial` is a pytree, so other values of its bound arguments need no recompilation.
        self.agent = agent if isinstance(agent, Partial) else Partial(agent)
        self.parameters = tuple(FreeParameter.from_bounds(*item) for item in bounds.items())


def compute_parameter_values(
    parameters: Sequence[FreeParameter], point: Float[Array, "*batch parameters"]
) -> dict[str, Float[Array, "*batch"]]:
    """Return the value of each of `parameters`, by name, at `point` in the unit cube."""
    return {
        parameter.name: parameter.from_unit_interval(point[..., index])
        for index, parameter in enumerate(parameters)
    }
