"""Validation of the tables that users pass to the drawing functions."""

from collections.abc import Iterable

import pandas as pd
from pandas.api.types import is_numeric_dtype

from pcmeta.errors import check_input


def check_columns(
    table: pd.DataFrame,
    function_name: str,
    label_columns: Iterable[str] = (),
    numeric_columns: Iterable[str] = (),
) -> None:
    """Check that `table` is a non-empty DataFrame with the given columns.

    Args:
        table: The user's argument.
        function_name: The function that the user called, for error messages.
        label_columns: Columns that must have at least one value.
        numeric_columns: Columns that must have a numeric dtype.

    Raises:
        PcmetaError: If a check fails.
    """
    check_input(
        isinstance(table, pd.DataFrame),
        f"{function_name} takes a DataFrame, such as Run.curves() or Run.summary() returns, "
        f"not a {type(table).__name__}",
    )
    label_columns, numeric_columns = list(label_columns), list(numeric_columns)
    present = list(table.columns)  # a list, because a bad name may be unhashable
    missing = [repr(name) for name in label_columns + numeric_columns if name not in present]
    check_input(
        not missing,
        f"{function_name} needs the column{'s' * (len(missing) > 1)} {', '.join(missing)}; "
        f"the table has {', '.join(map(str, present)) or 'no columns'}",
    )
    check_input(len(table), f"{function_name} was given a table with no rows")
    for name in label_columns:
        check_input(
            table[name].count(),
            f"{function_name} needs values in the column {name!r}, but all are missing",
        )
    for name in numeric_columns:
        check_input(
            is_numeric_dtype(table[name]),
            f"{function_name} needs numbers in the column {name!r}, not {table[name].dtype}",
        )
