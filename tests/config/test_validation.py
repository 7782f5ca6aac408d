"""Validation of numbers, and the config package's independence of JAX."""

import math
import subprocess
import sys

import numpy as np
import pytest

from pcmeta import PcmetaError
from pcmeta.config.validation import validate_number


@pytest.mark.parametrize(
    ("bounds", "description", "valid_values", "invalid_values"),
    [
        ({}, "of at least 0", [0, 1e300], [-1e-9, math.inf]),
        ({"maximum": 1}, "from 0 to 1", [0, 1], [1.1]),
        ({"exclusive_minimum": True}, "above 0", [1e-300], [0]),
        ({"maximum": 1, "exclusive_minimum": True}, "above 0 and at most 1", [1], [0]),
        ({"maximum": 1, "exclusive_maximum": True}, "of at least 0 and below 1", [0], [1]),
    ],
)
def test_bounds_are_inclusive_by_default(bounds, description, valid_values, invalid_values):
    for value in valid_values:
        assert validate_number("x", value, float, 0, **bounds) == value
    for value in [*invalid_values, math.nan, None, "0.5", np.str_("0.5"), np.full(1, 0.5)]:
        with pytest.raises(PcmetaError, match=f"x must be a number {description}, not"):
            validate_number("x", value, float, 0, **bounds)


def test_float_converts_to_int_only_if_exact():
    assert repr(validate_number("steps", 2e3, int, 1)) == "2000"
    with pytest.raises(PcmetaError, match=r"^steps must be an integer of at least 1, not 2\.5$"):
        validate_number("steps", 2.5, int, 1)


def test_bool_accepts_only_zero_and_one():
    assert validate_number("normalize", 1.0, bool, 0, 1) is True
    with pytest.raises(PcmetaError, match=r"^normalize must be true or false, not 0\.5$"):
        validate_number("normalize", 0.5, bool, 0, 1)


def test_config_and_pomdp_modules_import_without_jax():
    modules = "pcmeta.pomdp.planning, pcmeta.pomdp.reader, pcmeta.config.run_config"
    code = f"import sys; sys.modules['jax'] = None; import {modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
