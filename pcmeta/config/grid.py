"""Expansion of a hyperparameter grid into its points."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pcmeta.config.setting_values import (
    format_setting_value,
    parse_setting_value,
    validate_settings,
)
from pcmeta.errors import check_input

# A mapping from each setting to one value or a list of values, or a list of such mappings.
GridAxes = Mapping[str, Any] | Sequence[Mapping[str, Any]]
MAX_GRID_POINTS = 200  # each point's run keeps a lock file open
BASE_LABEL = "base"  # the label of the point that overrides no setting


def parse_grid_axes(arguments: Sequence[str]) -> dict[str, list[Any]]:
    """Parse command-line `arguments` such as `learning-rate=0.01,0.02` into values by setting."""
    return parse_value_lists(arguments, "the grid", "a grid axis must be NAME=V1,V2")


def parse_value_lists(
    arguments: Sequence[str], option_name: str, syntax_rule: str
) -> dict[str, list[Any]]:
    """Parse `arguments` of the form NAME=V1,V2. The other parameters are for error messages."""
    values_by_name: dict[str, list[Any]] = {}
    for argument in arguments:
        name, separator, values = argument.partition("=")
        name = name.strip().replace("-", "_")
        check_input(separator, f"{syntax_rule} with no spaces, not {argument!r}")
        check_input(name not in values_by_name, f"{name} is in {option_name} twice")
        values_by_name[name] = [parse_setting_value(value.strip()) for value in values.split(",")]
    return values_by_name


def expand_grid(grid: GridAxes, fixed_settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Compute the points of a grid.

    Args:
        grid: A mapping, whose points are the Cartesian product of its values; or a list of
            mappings, whose points are concatenated.
        fixed_settings: The settings that are given outside the grid. None may also be an axis.

    Returns:
        The validated settings of each point, by a label such as `hidden=16,learning_rate=0.01`.

    Raises:
        PcmetaError: If the grid is empty or too large, or has a duplicate or an invalid value.
    """
    points: dict[str, dict[str, Any]] = {}
    subgrids: Sequence[Any] = grid if isinstance(grid, list | tuple) else [grid]
    for subgrid in subgrids:
        axes = _validate_axes(subgrid, fixed_settings)
        point_count = len(points) + math.prod(map(len, axes.values()))
        check_input(
            point_count <= MAX_GRID_POINTS,
            f"a grid has at most {MAX_GRID_POINTS} settings, not {point_count:,}",
        )
        for values in itertools.product(*axes.values()):
            point = validate_settings(dict(zip(axes, values, strict=True)))
            label = _format_label(point)
            check_input(label not in points, f"{label} is in the grid twice")
            points[label] = point
    check_input(points, f"grid must have at least one point, not {grid!r}")
    return points


def _validate_axes(subgrid: Any, fixed_settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the list of values of each axis, sorted by the axis name."""
    check_input(
        isinstance(subgrid, Mapping), f"a grid maps settings to their values, not {subgrid!r}"
    )
    axes = {name: _to_value_list(subgrid[name]) for name in sorted(subgrid)}
    for name, values in axes.items():
        check_input(name not in fixed_settings, f"{name} is given both alone and in the grid")
        check_input(values, f"the grid has no values for {name}; expected at least one")
    return axes


def _to_value_list(values: Any) -> list[Any]:
    # A string and an optax optimizer, which is a NamedTuple, are iterable but are single values.
    is_single_value = isinstance(values, str) or hasattr(values, "init")
    return list(values) if isinstance(values, Iterable) and not is_single_value else [values]


def _format_label(point: Mapping[str, Any]) -> str:
    pairs = [f"{name}={format_setting_value(value)}" for name, value in point.items()]
    return ",".join(pairs) or BASE_LABEL
