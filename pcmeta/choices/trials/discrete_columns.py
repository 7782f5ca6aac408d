"""Decode columns of discrete values, which a table may give as indices, names or its own codes."""

import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from pcmeta.choices.trials.table import RequiredMask, TrialTable, describe_missing_cell
from pcmeta.choices.trials.table_schema import Codes, TableSchema
from pcmeta.errors import check_input

_MAX_LISTED_CODES = 12  # in an error message
_NA_CODES = ("", "na", "n/a", "#n/a", "nan", "null")
# A marker of one of these codes matches the others of its group.
_EQUIVALENT_CODES = ((1.0, "true"), (0.0, "false"), _NA_CODES)
# "none" means a missing action, but in another column it may be a category.
_NO_ACTION_CODES = (*_NA_CODES, "none")


def find_missed_rows(
    table: TrialTable, action_role: str, action_names: Mapping[str, int], schema: TableSchema
) -> Bool[np.ndarray, " rows"]:
    """Return which rows have no action, or have a code or a marker of a missed trial.

    Args:
        table: The table.
        action_role: The role of the action column, or of its first component.
        action_names: The index of each named action of the task.
        schema: The table's codes.
    """
    action_codes = set(map(_normalize_code, schema.actions or action_names))
    missed_codes = set(map(_normalize_code, schema.missed_codes))
    for code in schema.missed_codes:
        check_input(
            _normalize_code(code) not in action_codes,
            f"--missed has the code {code!r}, which is also the code of an action",
        )
    is_missed = _match_cells(
        table, action_role, missed_codes | (set(_NO_ACTION_CODES) - action_codes)
    )
    numeric_codes = {code for code in missed_codes if not isinstance(code, str)}
    for role, codes in [("reward", schema.rewards), ("observation", schema.observations)]:
        # Without declared codes, any number may be a valid outcome.
        outcome_codes = numeric_codes if codes is None else set(map(_normalize_code, codes))
        if missed_codes - outcome_codes and table.has_column(role):
            is_missed |= _match_cells(table, role, missed_codes - outcome_codes)
    for column, value in schema.missed_markers:
        is_missed |= _match_cells(table.bind_column(column), column, _get_equivalent_codes(value))
    return is_missed


def parse_indices(
    table: TrialTable,
    role: str,
    count: int,
    names: Mapping[str, int],
    codes: Codes | None,
    is_required: RequiredMask = True,
) -> Int[np.ndarray, " rows"]:
    """Parse a column of discrete values.

    Args:
        table: The table.
        role: The role of the column.
        count: The number of possible values.
        names: The index of each value that the task has a name for.
        codes: The table's code for each value. If None, cells are `names` or zero-based indices.
        is_required: The rows in which the cell must not be empty.

    Returns:
        Each row's index in `range(count)`, or −1 for an empty cell that is not required.
    """
    if codes is not None:
        return decode_column(table, role, count, codes, is_required)
    codes_hint = format_codes_hint(role)
    values = table.parse_numbers(role, names, is_required, codes_hint)

    def describe_error(row: int) -> str:
        hint = codes_hint
        if values[row] == count and 0 not in values:
            hint = f"if the table numbers them from 1, pass {_format_range_option(role, 1, count)}"
        return (
            f"the {role} {values[row]:.9g} is out of range: expected an integer from 0 to "
            f"{count - 1}; {hint}"
        )

    table.reject_rows(~np.isin(values, np.arange(count)) & ~np.isnan(values), describe_error)
    return np.nan_to_num(values, nan=-1).astype(np.int32)


def decode_column(
    table: TrialTable, role: str, count: int, codes: Codes, is_required: RequiredMask = True
) -> Int[np.ndarray, " rows"]:
    """Return each cell's index in `codes`. The arguments are those of `parse_indices`."""
    parameter = _get_codes_parameter(role)
    listed_codes = codes if len(codes) <= _MAX_LISTED_CODES else (*codes[:_MAX_LISTED_CODES], "...")
    option = " ".join([f"--{parameter}", *listed_codes])
    check_input(
        len(codes) == count, f"{option} must have a code for each of the task's {count} {parameter}"
    )
    index_by_code = {_normalize_code(code): index for index, code in enumerate(codes)}
    check_input(len(index_by_code) == count, f"{option} has a duplicate code")

    empty_index = count
    indices = _look_up_cells(table, role, {"": empty_index} | index_by_code)
    is_empty = indices == empty_index
    table.reject_rows(is_empty & is_required, lambda row: describe_missing_cell(role))
    table.reject_rows(
        indices < 0,
        lambda row: (
            f"the {role} {table.format_cell(role, row)} is not in {option}; if it marks a missed "
            f"trial, pass --missed {_format_marker(role, table.get_text(role).iloc[row])}"
        ),
    )
    return np.where(is_empty, np.int32(-1), indices)


def require_unambiguous_numbering(
    table: TrialTable, roles: Sequence[str], count: int, names: Mapping[str, int]
) -> None:
    """Reject columns of indices that contain no 0, since they may be numbered from 1.

    Args:
        table: The table.
        roles: The roles of the columns, which share one numbering.
        count: The number of possible values.
        names: The task's names for the values. Cells that hold a name are ignored.
    """
    ignored_names = dict.fromkeys(names, -1)
    values = np.concatenate(
        [table.parse_numbers(role, ignored_names, is_required=False) for role in roles]
    )
    one_based, zero_based = (_format_range_option(roles[0], start, count) for start in (1, 0))
    check_input(
        0 in values or not np.any(values > 0),
        f"{table.source}: no {roles[0]} is 0, so the numbering is ambiguous; if it starts from 1, "
        f"pass {one_based}, and if it starts from 0, pass {zero_based}",
    )


def format_codes_hint(role: str) -> str:
    """Return the hint for a cell in the column of `role` that may hold an undeclared code."""
    return (
        f"declare the table's codes with --{_get_codes_parameter(role)}, or the code of a missed "
        f"trial with --missed {_format_marker(role, 'CODE')}"
    )


def _match_cells(table: TrialTable, role: str, codes: Iterable[Any]) -> Bool[np.ndarray, " rows"]:
    """Return which cells of `role` are among the normalized `codes`."""
    return _look_up_cells(table, role, dict.fromkeys(codes, 0)) == 0


def _look_up_cells(
    table: TrialTable, role: str, index_by_code: Mapping[Any, int]
) -> Int[np.ndarray, " rows"]:
    """Return the entry of `index_by_code` for each normalized cell of `role`, or −1."""
    inverse, unique_cells = table.factorize_column(role)
    codes = (_normalize_code(cell, table.normalize_number) for cell in unique_cells)
    return np.array([index_by_code.get(code, -1) for code in codes], np.int32)[inverse]


def _normalize_code(code: str, normalize_number: Callable[[str], str] = str) -> float | str:
    """Return a key that is equal for `1` and `1.0`, and for `left` and `LEFT`."""
    try:
        number = float(normalize_number(code))
    except ValueError:
        number = np.nan
    return code.strip().lower() if np.isnan(number) else number


def _get_equivalent_codes(value: str) -> Collection[float | str]:
    """Return the normalized codes that match `value`: `1` matches `TRUE`, and `NA` matches ``."""
    code = _normalize_code(value)
    return next((group for group in _EQUIVALENT_CODES if code in group), (code,))


def _get_codes_parameter(role: str) -> str:
    """Return the name of the parameter that declares the codes of `role`, such as `actions`."""
    return role.removeprefix("first_") + "s"


def _format_marker(role: str, code: str) -> str:
    """Return the argument of `--missed` that marks `code` in the column of `role`."""
    return shlex.quote(code if role == "action" else f"{role}={code}")


def _format_range_option(role: str, start: int, count: int) -> str:
    """Return the option that declares `count` consecutive codes, as in `--actions 1 2`."""
    codes = [str(code) for code in range(start, start + count)]
    if count > _MAX_LISTED_CODES:
        codes = [codes[0], "...", codes[-1]]
    return " ".join([f"--{_get_codes_parameter(role)}", *codes])
