"""The raw cells of a table of trials, with error messages that locate the invalid row."""

import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from pcmeta.choices.trials.delimited import DelimitedHeader, read_rows
from pcmeta.choices.trials.table_schema import is_role
from pcmeta.errors import PcmetaError, check_input

# The rows in which a cell must not be empty. A bool applies to all rows.
RequiredMask = Bool[np.ndarray, " rows"] | bool

_THOUSANDS_SEPARATOR_PATTERN = r"[+-]?[1-9]\d{0,2}\.\d{3}"
_NAME_LIST_REPR = reprlib.Repr(maxlist=40)
_MAX_MAGNITUDE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class TrialTable:
    """The cells of a user's table, addressed by row position and by role, such as `action`.

    Attributes:
        source: The name of the table in error messages.
        cells: The data rows, without blank lines.
        columns: The declared column name of each role, as in `TableSchema`.
        describe_row: Maps a row position to its location in the source, such as "line 7".
        decimal_mark: The decimal separator of the numbers in `cells`.
    """

    source: str
    cells: pd.DataFrame
    columns: Mapping[str, str]
    describe_row: Callable[[int], str]
    decimal_mark: str = "."

    @classmethod
    def from_source(cls, trials: str | Path | pd.DataFrame, columns: Mapping[str, str]) -> Self:
        """Read `trials`, a DataFrame or a file's path, whose `columns` are named by role."""
        if isinstance(trials, pd.DataFrame):
            cells = _add_index_as_columns(trials)
            table = cls("the table", cells, columns, lambda row: f"row {trials.index[row]}")
        else:
            check_input(
                isinstance(trials, str | Path),
                f"trials must be a path or a DataFrame, not {type(trials).__name__}",
            )
            table = cls._from_file(Path(trials), columns)
        table._require_one_role_per_column()
        return table

    @classmethod
    def _from_file(cls, path: Path, columns: Mapping[str, str]) -> Self:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise PcmetaError(f"cannot read {path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise PcmetaError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
        action_name = columns.get("action") or columns.get("action_0")
        header = DelimitedHeader.from_text(text, action_name)
        if header is None:
            names = re.split("[,;\t]", text.lstrip().partition("\n")[0])
            raise _make_missing_column_error(str(path), action_name or "action", "action", names)
        cells, line_numbers = read_rows(str(path), text, header)
        decimal_mark = "," if header.separator == ";" else "."
        return cls(str(path), cells, columns, lambda row: f"line {line_numbers[row]}", decimal_mark)

    def select_rows(self, is_selected: Bool[np.ndarray, " rows"]) -> Self:
        """Return the rows where `is_selected` is true. They keep their locations in the source."""
        if is_selected.all():
            return self
        rows = np.flatnonzero(is_selected).tolist()
        return replace(
            self, cells=self.cells.iloc[rows], describe_row=lambda row: self.describe_row(rows[row])
        )

    def get_column_name(self, role: str) -> str:
        """Return the column name of `role`, or "" if its default name is declared for another."""
        is_name_taken = role in map(_normalize_name, self.columns.values())
        return self.columns.get(role, "" if is_name_taken else role)

    def has_column(self, role: str) -> bool:
        """Return whether a column is declared for `role`, or exists under its default name."""
        name = self.get_column_name(role)
        return bool(name) and (role in self.columns or name in self._normalized_names)

    def is_role_resolved(self, role: str) -> bool:
        """Return whether the table has a column for `role`, or is declared to have none."""
        return role in self.columns or self.has_column(role)

    def bind_column(self, name: str) -> Self:
        """Return the table with `name` as its only role. `name` is a header, or else a role."""
        normalized = _normalize_name(name)
        is_role_only = normalized not in self._normalized_names and self.has_column(normalized)
        header = self.get_column_name(normalized) if is_role_only else name
        check_input(
            _normalize_name(header) in self._normalized_names,
            f"{self.source} has no column named {name}, only {_format_names(self.cells.columns)}",
        )
        return replace(self, columns={name: header})

    def get_extra_columns(self, roles: Iterable[str] | None = None) -> pd.DataFrame:
        """Return the non-blank columns that hold none of `roles`, which defaults to all roles."""
        if roles is None:
            roles = filter(is_role, (*self.columns, *self._normalized_names))
        role_indices = {
            index for role in filter(self.has_column, roles) for index in self._find_columns(role)
        }
        extra_indices = [
            index
            for index, name in enumerate(self._normalized_names)
            if index not in role_indices and (name or (self.cells.iloc[:, index] != "").any())
        ]
        return self.cells.iloc[:, extra_indices]

    def get_text(self, role: str, rows: slice | np.ndarray = slice(None)) -> pd.Series:
        """Return the cells of `role` in `rows` as strings, with "" for a missing value.

        The cells of a composite column, such as `session+block`, are joined with "/".
        """
        parts = [_to_text(self.cells.iloc[rows, index]) for index in self._find_columns(role)]
        text = parts[0]
        for part in parts[1:]:
            text = (text + "/" + part).where((text != "") & (part != ""), "")
        return text

    def factorize_column(self, role: str) -> tuple[Int[np.ndarray, " rows"], pd.Series]:
        """Return `pandas.factorize` of the column of `role`, with the unique values as strings."""
        indices, unique_cells = pd.factorize(self._get_cells(role), use_na_sentinel=False)
        return indices, _to_text(pd.Series(unique_cells))

    def parse_numbers(
        self,
        role: str,
        named_values: Mapping[str, int],
        is_required: RequiredMask = True,
        hint: str = "",
    ) -> Float[np.ndarray, " rows"]:
        """Parse a column of numbers.

        Args:
            role: The role of the column.
            named_values: Strings that a cell may hold instead of a number, and their values.
            is_required: The rows in which the cell must not be empty.
            hint: Appended to the error message for a cell that is not a number.

        Returns:
            The value of each row, or NaN for an empty cell that is not required.

        Raises:
            PcmetaError: If a cell is not a number in the range of float32, or is empty and
                required.
        """
        values = np.array(pd.to_numeric(self._get_cells(role), errors="coerce"), float)
        unparsed_rows = np.flatnonzero(np.isnan(values))
        unparsed_text = self.get_text(role, unparsed_rows)
        values[unparsed_rows] = self._parse_text(unparsed_text, named_values)
        if self.decimal_mark != "." and unparsed_text.str.contains(self.decimal_mark).any():
            self._reject_thousands_separators(role)
        is_empty = np.zeros(len(values), bool)
        is_empty[unparsed_rows] = (unparsed_text == "").to_numpy(bool)

        def describe_error(row: int) -> str:
            if is_empty[row]:
                return describe_missing_cell(role)
            expected = " or ".join(["a number", *named_values])
            message = f"the {role} must be {expected}, not {self.format_cell(role, row)}"
            return f"{message}; {hint}" if hint else message

        is_valid = np.abs(values) <= _MAX_MAGNITUDE
        self.reject_rows(~is_valid & (is_required | ~is_empty), describe_error)
        return values

    def normalize_number(self, text: str) -> str:
        """Return `text` with the decimal mark and the minus sign that `float` accepts."""
        return text.replace(self.decimal_mark, ".").replace("−", "-")

    def format_cell(self, role: str, row: int) -> str:
        """Return the cell of `role` in `row`, quoted and truncated for an error message."""
        return reprlib.repr(self.get_text(role, slice(row, row + 1)).iloc[0])

    def reject_rows(
        self, is_invalid: Bool[np.ndarray, " rows"], describe_error: Callable[[int], str]
    ) -> None:
        """Raise `describe_error(row)` for the first row where `is_invalid` is true, if any."""
        if is_invalid.any():
            row = int(is_invalid.argmax())
            self.raise_row_error(row, describe_error(row))

    def raise_row_error(self, row: int, message: str) -> NoReturn:
        """Raise a `PcmetaError` with `message`, prefixed by the location of `row`."""
        raise PcmetaError(self.format_row_error(row, message))

    def format_row_error(self, row: int, message: str) -> str:
        """Return `message`, prefixed by the source and the location of `row`."""
        return f"{self.source}, {self.describe_row(row)}: {message}"

    @property
    def _normalized_names(self) -> list[str]:
        return [_normalize_name(name) for name in self.cells.columns]

    def _get_cells(self, role: str) -> pd.Series:
        return self.cells.iloc[:, self._find_columns(role)[0]].astype(object)

    def _find_columns(self, role: str) -> list[int]:
        """Return the index of the column of `role`, or several for a name like `session+block`."""
        name, names = _normalize_name(self.get_column_name(role)), self._normalized_names
        is_composite = role in ("subject", "episode") and name not in names
        parts = [part.strip() for part in name.split("+")] if is_composite else [name]
        for part in parts:
            if not part or part not in names:
                raise _make_missing_column_error(
                    self.source, part or role, role, self.cells.columns
                )
            count = names.count(part)
            check_input(count == 1, f"{self.source} has {count} columns named {part}")
        return [names.index(part) for part in parts]

    def _require_one_role_per_column(self) -> None:
        declared_roles = [role for role, name in self.columns.items() if name]
        indices = [index for role in declared_roles for index in self._find_columns(role)]
        for index in indices:
            check_input(
                indices.count(index) == 1,
                f"--columns assigns two roles to the column {self.cells.columns[index]!r}",
            )

    def _parse_text(
        self, text: pd.Series, named_values: Mapping[str, int]
    ) -> Float[np.ndarray, " cells"]:
        """Parse named values and numbers in the table's own format. Other cells give NaN."""
        # Letter case matters only between names that differ in nothing else.
        lowercase_values = {name.lower(): value for name, value in named_values.items()}
        by_name = [
            named_values.get(cell, lowercase_values.get(cell.lower(), np.nan)) for cell in text
        ]
        by_number = pd.to_numeric(text.map(self.normalize_number), errors="coerce")
        return np.fmax(np.array(by_name, float), np.array(by_number, float))

    def _reject_thousands_separators(self, role: str) -> None:
        self.reject_rows(
            self.get_text(role).str.fullmatch(_THOUSANDS_SEPARATOR_PATTERN).to_numpy(bool),
            lambda row: (
                f"the {role} {self.format_cell(role, row)} is ambiguous in a column with decimal "
                "commas; save the numbers without a thousands separator"
            ),
        )


def describe_missing_cell(role: str) -> str:
    """Return the error message for an empty cell in the column of `role`."""
    if role in ("reward", "observation"):
        return f"the {role} is missing; to count such trials as missed, pass --missed ''"
    return f"the {role} is missing"


def _make_missing_column_error(
    source: str, name: str, role: str, available_names: Iterable[object]
) -> PcmetaError:
    return PcmetaError(
        f"{source} has no column named {name}, only {_format_names(available_names)}; name the "
        f"one that holds the {role} with --columns {role}=NAME"
    )


def _format_names(names: Iterable[object]) -> str:
    return _NAME_LIST_REPR.repr([str(name).strip(' "') for name in names])[1:-1]


def _to_text(cells: pd.Series) -> pd.Series:
    cells = cells.astype(object)
    return cells.where(cells.notna(), "").map(lambda cell: str(cell).strip()).astype(object)


def _add_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Copy each named index level into a column, to undo a call like `set_index("subject")`."""
    column_names = set(map(_normalize_name, frame.columns))
    levels = {
        str(name): frame.index.get_level_values(level)
        for level, name in enumerate(frame.index.names)
        if name is not None and _normalize_name(name) not in column_names
    }
    return frame.assign(**levels) if levels else frame


def _normalize_name(name: object) -> str:
    return str(name).strip().lower()
