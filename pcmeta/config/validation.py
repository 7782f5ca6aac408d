"""Validation of the numbers and choices that users supply."""

import math
from collections.abc import Collection
from typing import Any

from pcmeta.errors import PcmetaError, check_input

INT32_MAX = 2**31 - 1


def validate_number(
    name: str,
    value: Any,
    number_type: type,
    minimum: Any,
    maximum: Any = math.inf,
    *,
    exclusive_minimum: bool = False,
    exclusive_maximum: bool = False,
) -> Any:
    """Check that `value` is a finite scalar within bounds, and convert it to `number_type`.

    Args:
        name: The parameter's name, for the error message.
        value: A Python, NumPy or JAX scalar.
        number_type: `int`, `float` or `bool`. The conversion must be exact, so 2e3 is a valid
            `int` and 2.5 is not.
        minimum: The lower bound.
        maximum: The upper bound.
        exclusive_minimum: Whether `minimum` itself is invalid.
        exclusive_maximum: Whether `maximum` itself is invalid.

    Returns:
        `number_type(value)`.

    Raises:
        PcmetaError: If `value` has the wrong type or is out of bounds.
    """
    is_valid = (
        _is_real_scalar(value)
        and (value > minimum if exclusive_minimum else value >= minimum)
        and (value < maximum if exclusive_maximum else value <= maximum)
        and abs(value) != math.inf
        and number_type(value) == value
    )
    if is_valid:
        return number_type(value)
    bounds = _format_bounds(minimum, maximum, exclusive_minimum, exclusive_maximum)
    expected = {int: f"an integer {bounds}", float: f"a number {bounds}", bool: "true or false"}
    raise PcmetaError(f"{name} must be {expected[number_type]}, not {value!r}")


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`, or raise `PcmetaError` for the parameter `name` if it is not in `choices`."""
    is_valid = isinstance(value, str) and value in choices
    check_input(is_valid, f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def _is_real_scalar(value: Any) -> bool:
    # NumPy's string and complex scalars have `__float__` too.
    is_scalar = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
    return is_scalar and not isinstance(value, str | bytes | complex)


def _format_bounds(
    minimum: Any, maximum: Any, exclusive_minimum: bool, exclusive_maximum: bool
) -> str:
    lower_bound = f"above {minimum:,}" if exclusive_minimum else f"of at least {minimum:,}"
    if maximum == math.inf:
        return lower_bound
    if exclusive_minimum or exclusive_maximum:
        return f"{lower_bound} and {'below' if exclusive_maximum else 'at most'} {maximum:,}"
    return f"from {minimum:,} to {maximum:,}"
