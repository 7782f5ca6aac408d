"""Split delimited text into a header and rows, without losing a row or shifting a column.

`pandas.read_csv` reports neither a row's line number nor its field count, which the checks need.
"""

import contextlib
import csv
import io
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import pandas as pd
from jaxtyping import Int

from pcmeta.errors import PcmetaError, check_input

_WHITESPACE = " "  # as a separator, it stands for any sequence of spaces and tabs
_NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d+)?")


class DelimitedHeader(NamedTuple):
    """The header line of a delimited file.

    Attributes:
        separator: The field separator: a comma, a semicolon, a tab or a space.
        line_index: The zero-based index of the line in the file.
        action_pattern: Matches the name of the action column.
    """

    separator: str
    line_index: int
    action_pattern: re.Pattern[str]

    @classmethod
    def from_text(cls, text: str, action_name: str | None) -> Self | None:
        """Find the first line of `text` with a field `action_name`, by default "action".

        Returns:
            The header, or None if no line has that field.
        """
        name = re.escape(action_name) if action_name else "action(?:_0)?"
        between_separators = rf'(^|[,;\t])[ "]*{name}[ "]*([,;\t]|$)'
        between_spaces = rf'^(?:[^,;\t\n]* )?"?{name}"?(?: [^,;\t\n]*)?$'
        if match := re.search(between_separators, text, re.IGNORECASE | re.MULTILINE):
            separator = match[2] or match[1] or ","
        elif match := re.search(between_spaces, text, re.IGNORECASE | re.MULTILINE):
            separator = _WHITESPACE
        else:
            return None
        return cls(separator, text.count("\n", 0, match.start()), re.compile(name, re.IGNORECASE))


def read_rows(
    source: str, text: str, header: DelimitedHeader
) -> tuple[pd.DataFrame, Int[np.ndarray, " rows"]]:
    """Parse the non-blank rows below a header.

    Args:
        source: The name of the file in error messages.
        text: The contents of the file.
        header: The header line of `text`.

    Returns:
        The cells as strings, and the one-based line number of each row.

    Raises:
        PcmetaError: If a quote or a separator is misplaced.
    """
    lines = text.split("\n")[header.line_index :]
    if header.separator == _WHITESPACE:
        lines = [line.replace("\t", _WHITESPACE).strip(_WHITESPACE) for line in lines]
    parser = _DelimitedParser(source, header, lines)
    names, records = parser.parse_records()
    if parser.has_row_names(names, records):
        names = ["", *names]  # the name that R's write.csv gives that column
    parser.check_quotes(names, records)
    parser.check_field_counts(names, records)
    cells = pd.DataFrame(records.fields, dtype=object).reindex(columns=range(len(names)))
    if len(cells) and records.field_counts.min() < len(names):
        cells = cells.astype(object).fillna("")
    return cells.set_axis(names, axis=1), header.line_index + records.starts + 1


class _CsvRecords(NamedTuple):
    """Parsed records. Record i spans the lines with the indices `starts[i]` to `stops[i] - 1`."""

    fields: list[tuple[str, ...]]
    field_counts: Int[np.ndarray, " records"]
    starts: Int[np.ndarray, " records"]
    stops: Int[np.ndarray, " records"]


@dataclass(frozen=True)
class _DelimitedParser:
    source: str
    header: DelimitedHeader
    lines: list[str]  # the header line and all below it

    def parse_records(self) -> tuple[list[str], _CsvRecords]:
        """Return the column names and the non-blank records."""
        # The appended blank line parses as an empty record, unless it is inside an unclosed quote.
        reader = self._make_reader(self._escape_literal_quotes() + "\n\n")
        fields, boundaries = [], [0]
        with contextlib.suppress(csv.Error):  # a field exceeds the csv module's size limit
            for record in reader:
                fields.append(tuple(record))  # unlike lists, the garbage collector skips these
                boundaries.append(reader.line_num)
        is_input_consumed = boundaries[-1] > len(self.lines)
        if not is_input_consumed or fields[-1]:
            start = boundaries[-2] if is_input_consumed else boundaries[-1]
            self._raise_line_error(start, "a quote is never closed; remove it")

        non_blank = [index for index, record in enumerate(fields) if "".join(record).strip()]
        rows, indices = [fields[index] for index in non_blank[1:]], np.array(non_blank[1:], int)
        records = _CsvRecords(
            fields=rows,
            field_counts=np.fromiter(map(len, rows), int, len(rows)),
            starts=np.take(boundaries, indices),
            stops=np.take(boundaries, indices + 1),
        )
        return [name.strip() for name in fields[0]], records

    def has_row_names(self, names: list[str], records: _CsvRecords) -> bool:
        """Return whether each row starts with a name that has no header, as R's write.table does.

        Unquoted row names must be integers. They are not accepted with commas, where a decimal
        comma also adds a field to each row.
        """
        rows = records.fields
        if np.any(records.field_counts != len(names) + 1) or not any(row[-1] for row in rows):
            return False
        if len({row[0] for row in rows}) < len(rows):
            return False
        is_quoted = all(self.lines[start].startswith('"') for start in records.starts)
        return is_quoted or (self.header.separator != "," and all(row[0].isdigit() for row in rows))

    def check_quotes(self, names: list[str], records: _CsvRecords) -> None:
        """Reject a pair of quotes that joins several trials, or several cells of one trial."""
        is_action = [bool(self.header.action_pattern.fullmatch(name)) for name in names]
        check_input(any(is_action), f"{self.source} has a stray quote in its header")
        column = is_action.index(True)
        multiline = np.flatnonzero(records.stops - records.starts > 1)
        actions = {row[column] for row in records.fields if row[column:]} if multiline.size else ()

        def is_trial(line: str) -> bool:
            cell = "".join(self._split_ignoring_quotes(line)[column : column + 1]).strip(' "')
            return bool(cell) and (cell in actions or bool(_NUMBER_PATTERN.fullmatch(cell)))

        for start, stop in zip(records.starts[multiline], records.stops[multiline], strict=True):
            if sum(map(is_trial, self.lines[start:stop])) > 1:
                last_line = self.header.line_index + stop
                self._raise_line_error(
                    start,
                    f"a stray quote joins the trials up to line {last_line} into one cell; "
                    "remove the quotes at both ends",
                )
        for start in records.starts[records.field_counts < len(names)]:
            if len(self._split_ignoring_quotes(self.lines[start])) == len(names):
                self._raise_line_error(
                    start, "a stray quote joins several cells into one; remove it"
                )

    def check_field_counts(self, names: list[str], records: _CsvRecords) -> None:
        """Reject a row with more fields than the header, or with fewer if spaces separate them."""
        for index in np.flatnonzero(records.field_counts != len(names)):
            row, start = records.fields[index], records.starts[index]
            counts = f"the row has {len(row)} fields, but the header has {len(names)}"
            if "".join(row[len(names) :]).strip():
                self._raise_line_error(
                    start,
                    f"{counts}; name every column, and quote any cell that contains "
                    f"{self.header.separator!r}",
                )
            if self.header.separator == _WHITESPACE and len(row) < len(names):
                self._raise_line_error(
                    start, f"{counts}; in a space-separated file, write NA in an empty cell"
                )

    def _escape_literal_quotes(self) -> str:
        """Return the text, with unclosed quotes escaped if they are data, such as ditto marks.

        They are data if every line has the header's field count when quotes are ignored.
        """
        text = "\n".join(self.lines)
        if '"' not in text:
            return text
        field_count = len(next(self._make_reader(self.lines[0])))
        counts = (len(self._split_ignoring_quotes(line)) for line in self.lines[1:] if line.strip())
        if any(count != field_count for count in counts):
            return text
        delimiters = re.escape(self.header.separator) + r"\n"
        unclosed_cell = rf'(?<![^{delimiters}]) *+("(?:[^"{delimiters}]|"")*+)(?![^{delimiters}])'
        header_line, _, body = text.partition("\n")
        escaped = re.sub(unclosed_cell, lambda cell: '"' + cell[1].replace('"', '""') + '"', body)
        return f"{header_line}\n{escaped}"

    def _split_ignoring_quotes(self, line: str) -> list[str]:
        separator = self.header.separator
        return line.split(None if separator == _WHITESPACE else separator)

    def _make_reader(self, text: str) -> Any:
        return csv.reader(io.StringIO(text), delimiter=self.header.separator, skipinitialspace=True)

    def _raise_line_error(self, line_index: int, message: str) -> NoReturn:
        line_number = self.header.line_index + line_index + 1
        raise PcmetaError(f"{self.source}, line {line_number}: {message}")
