"""Recurrent cells. Each built-in one has a module here, and an entry in `config.registry.CELLS`."""

import pkgutil

import flax.linen as nn

from pcmeta.backend.matmul import is_small_matmul
from pcmeta.config.registry import CELLS
from pcmeta.config.setting_values import (
    OBJECT_PREFIX,
    PYTHON_PREFIX,
    format_setting_value,
    is_custom_code,
)
from pcmeta.config.settings import Settings
from pcmeta.errors import check_input, wrap_user_errors
from pcmeta.nn.cells.gated import GatedCell


def make_cell(settings: Settings, horizon: int) -> nn.RNNCellBase:
    """Construct the built-in or user-defined cell that `settings.cell` names.

    Args:
        settings: The agent's settings. A user's cell receives only `settings.hidden`.
        horizon: The maximum length of an episode.

    Raises:
        PcmetaError: If a user's cell cannot be imported or constructed, or is not a Flax cell.
    """
    if not is_custom_code("cell", settings.cell):
        return pkgutil.resolve_name(CELLS[settings.cell]).from_settings(settings, horizon)
    name = format_setting_value(settings.cell)
    check_input(
        not name.startswith(OBJECT_PREFIX),
        f"the cell {name.removeprefix(OBJECT_PREFIX)} was made in Python and cannot be imported; "
        f"expected the class itself or {PYTHON_PREFIX}MODULE.CLASS",
    )
    with wrap_user_errors(f"could not load the cell {name}"):
        constructor = settings.cell
        if isinstance(constructor, str):
            constructor = pkgutil.resolve_name(name.removeprefix(PYTHON_PREFIX))
        cell = constructor(settings.hidden)
    check_input(
        isinstance(cell, nn.RNNCellBase),
        f"the cell {name} has type {type(cell).__name__}; expected a flax.linen.RNNCellBase",
    )
    return cell


def has_small_matmuls(settings: Settings, batch_size: int) -> bool:
    """Return whether training consists mostly of scans over small matmuls.

    Args:
        settings: The agent's settings.
        batch_size: The number of episodes that one scan processes.

    Returns:
        The value for `CompileOptions.small_matmuls`.
    """
    if is_custom_code("cell", settings.cell):
        return False
    is_gated = issubclass(pkgutil.resolve_name(CELLS[settings.cell]), GatedCell)
    return is_gated and is_small_matmul(batch_size, settings.hidden, settings.precision)
