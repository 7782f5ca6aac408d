"""Write the result of `replay` as a CSV file."""

import collections
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from pcmeta.errors import check_input
from pcmeta.utils.csv_files import escape_formula, write_csv


def write_replay_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to `path`, with its text quoted so that a label such as 007 stays text."""
    require_unique_columns(map(escape_formula, table.columns))
    write_csv(table, path, round_floats=True, quote_text=True)


def require_unique_columns(columns: Iterable[str]) -> None:
    """Reject duplicates in `columns`, which agent names can cause, since they are prefixes."""
    for column, count in collections.Counter(columns).items():
        check_input(count == 1, f"two columns would be called {column}; give an agent another name")
