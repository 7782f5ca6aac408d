"""The CSV writer, which escapes spreadsheet formulas.

By default its output equals that of `DataFrame.to_csv`. With rounded floats it takes under half
of the time, which matters for a replay's table of one row per trial.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pcmeta.utils.files import write_atomically

# A spreadsheet evaluates a cell with such a prefix, unless it is a plain signed number.
_FORMULA = re.compile(r"\s*([=@]|[+-](?![\d.]*$|[\d.]+[eE][+-]?\d+$))")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')
_CHUNK_ROW_COUNT = 4096


def escape_formula(cell: Any) -> Any:
    """Return `cell`, prefixed with `'` if it is text that a spreadsheet would evaluate."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(
    table: pd.DataFrame, path: Path, *, round_floats: bool = False, quote_text: bool = False
) -> None:
    """Write a table atomically, without its index, and with missing values as empty cells.

    Args:
        table: The table. Its text cells and column names pass through `escape_formula`.
        path: The file to write, in UTF-8.
        round_floats: Whether to write 14 significant digits of a float64, and 9 of a float32,
            which is exact. The default is the shortest exact form, which is slower to compute.
        quote_text: Whether to quote every text cell, and not only those that need it.
    """
    header = ",".join(_format_cell(name, quote_text=False) for name in table.columns)
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.write(header + "\n")
        for start in range(0, len(table), _CHUNK_ROW_COUNT):
            chunk = table.iloc[start : start + _CHUNK_ROW_COUNT]
            rows = zip(*_format_columns(chunk, round_floats, quote_text), strict=True)
            # A reader would skip a blank line, so a row's only cell is quoted if it is empty.
            file.writelines((",".join(row) or '""') + "\n" for row in rows)


def _format_columns(
    table: pd.DataFrame, round_floats: bool, quote_text: bool
) -> Iterator[list[str]]:
    """Yield the text of each row, for each column or each run of adjacent float columns."""
    all_columns = (column for _, column in table.items())
    for kind, columns in itertools.groupby(all_columns, _get_numpy_kind):
        if kind == "f":
            yield _format_floats([column.to_numpy() for column in columns], round_floats)
        elif kind in ("b", "i", "u"):
            yield from (list(map(str, column.tolist())) for column in columns)
        else:
            yield from (_format_objects(column, quote_text) for column in columns)


def _get_numpy_kind(column: pd.Series) -> str:
    """Return NumPy's code for the dtype, or "O" for one of pandas, which may hold `pd.NA`."""
    return column.dtype.kind if isinstance(column.dtype, np.dtype) else "O"


def _format_floats(columns: list[np.ndarray], round_floats: bool) -> list[str]:
    """Return the comma-separated cells of each row, formatted by a single `%` operation."""
    if round_floats:
        formats = ["%.9g" if column.dtype == np.float32 else "%.14g" for column in columns]
        values = np.column_stack(columns).ravel().tolist()
    else:  # NumPy's scalars print the shortest form that is exact in their own precision
        formats = ["%s"] * len(columns)
        values = itertools.chain.from_iterable(zip(*columns, strict=True))
    template = (",".join(formats) + "\n") * len(columns[0])
    return (template % tuple(values)).replace("nan", "").splitlines()


def _format_objects(column: pd.Series, quote_text: bool) -> list[str]:
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    return ["" if is_missing else _format_cell(cell, quote_text) for cell, is_missing in cells]


def _format_cell(cell: Any, quote_text: bool) -> str:
    text = str(escape_formula(cell))
    if (quote_text and isinstance(cell, str)) or _NEEDS_QUOTES.search(text):
        return '"' + text.replace('"', '""') + '"'
    return text
