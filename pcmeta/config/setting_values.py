"""Parsing, validation and serialization of the values of settings.

`cell` and `optimizer` may be custom Python objects, of which a manifest stores only a name.
"""

import contextlib
import re
import sys
from collections.abc import Mapping
from typing import Any

from pcmeta.config.settings import SETTING_FIELDS
from pcmeta.config.suggestions import format_unknown_name
from pcmeta.config.validation import validate_choice, validate_number
from pcmeta.errors import PcmetaError, check_input

PYTHON_PREFIX = "python:"  # precedes an import path
OBJECT_PREFIX = "object:"  # precedes the name of an object that has no import path
CODE_SETTINGS = ("cell", "optimizer")  # the settings whose values may be custom code


def parse_setting_value(text: str) -> Any:
    """Convert `text`, from an agent spec or a grid axis, to a float or a bool if it spells one."""
    with contextlib.suppress(ValueError):
        return float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def validate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validate settings by name.

    Args:
        settings: Values for any of the fields of `Settings`.

    Returns:
        The same settings, with each value converted to its field's type.

    Raises:
        PcmetaError: If a name is unknown or a value is invalid.
    """
    return {name: _validate_setting(name, value) for name, value in settings.items()}


def is_custom_code(name: str, value: Any) -> bool:
    """Return whether the validated `value` of the setting `name` is, or names, custom code."""
    return name in CODE_SETTINGS and value not in SETTING_FIELDS[name].metadata["choices"]


def may_be_equal(name: str, old: Any, new: Any) -> bool:
    """Return whether the values `old` and `new` of the setting `name` may be equal.

    Two pieces of custom code always may be, because only their fingerprints can be compared.
    """
    return old == new or (is_custom_code(name, old) and is_custom_code(name, new))


def serialize_setting_value(value: Any) -> Any:
    """Convert `value` to JSON: an object becomes `python:MODULE.NAME`, or else `object:NAME`."""
    if isinstance(value, str | int | float):
        return value
    name = getattr(value, "__name__", type(value).__name__)
    module = getattr(value, "__module__", "")
    is_importable = getattr(sys.modules.get(module), name, None) is value
    return f"{PYTHON_PREFIX}{module}.{name}" if is_importable else f"{OBJECT_PREFIX}{name}"


def format_setting_value(value: Any) -> str:
    """Format `value` for a label or a message. An object is shown by its unqualified name."""
    if isinstance(value, str | int | float):
        return str(value)
    return re.split(r"[.:]", serialize_setting_value(value))[-1]


def _validate_setting(name: str, value: Any) -> Any:
    if name not in SETTING_FIELDS:
        raise PcmetaError(format_unknown_name("setting", name, SETTING_FIELDS))
    if name == "cell":
        return _validate_cell(value)
    if name == "optimizer":
        return _validate_optimizer(value)
    number_type: Any = SETTING_FIELDS[name].type
    metadata = SETTING_FIELDS[name].metadata
    if "choices" in metadata:
        return validate_choice(name, value, metadata["choices"])
    return validate_number(name, value, number_type, metadata["minimum"], metadata["maximum"])


def _validate_cell(value: Any) -> Any:
    is_cell_instance = hasattr(value, "initialize_carry") and not isinstance(value, type)
    check_input(
        not is_cell_instance, f"cell must be a class, not an instance of {type(value).__name__}"
    )
    if callable(value) or re.fullmatch(rf"{PYTHON_PREFIX}\w+([.:]\w+)+", str(value)):
        return value
    choices = [*SETTING_FIELDS["cell"].metadata["choices"], f"{PYTHON_PREFIX}MODULE.CLASS"]
    return validate_choice("cell", value, choices)


def _validate_optimizer(value: Any) -> Any:
    if hasattr(value, "init") and hasattr(value, "update"):
        return value
    if callable(value):
        name = format_setting_value(value)
        raise PcmetaError(
            f"optimizer must be an optax.GradientTransformation, not the function {name}; "
            f"call it, as in optax.{name}(1e-3)"
        )
    return validate_choice("optimizer", value, SETTING_FIELDS["optimizer"].metadata["choices"])
