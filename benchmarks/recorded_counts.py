"""Compare the output of `benchmarks.gpu_plan` with recorded counts."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.thunks import OperationCounts
from pcmeta.errors import check_input, wrap_user_errors

PlanRow = dict[str, Any]
CASE_FIELDS = ("card", "task", "agent", "preset")
_PROGRAM_PARTS = ("block", "evaluation", "mapper")


def read_recorded_counts(path: Path) -> list[PlanRow]:
    """Return the rows that `benchmarks.gpu_plan --json` wrote to `path`."""
    message = f"{path} is not the output of --json"
    with wrap_user_errors(message):
        recorded = json.loads(path.read_bytes())
        # This reads every field, so a bad file fails before minutes of compilation.
        list(find_regressions(recorded, recorded))
    check_input(recorded, message)
    return recorded


def find_regressions(rows: Sequence[PlanRow], recorded: Sequence[PlanRow]) -> Iterator[str]:
    """Yield a message for each count of `rows` that is missing from `recorded`, or above it."""
    recorded_by_case = {_format_case(row): row for row in recorded}
    for row in rows:
        case = _format_case(row)
        if (record := recorded_by_case.get(case)) is None:
            yield f"{case} has no record"
            continue
        for part, name in itertools.product(("update", *_PROGRAM_PARTS), OperationCounts._fields):
            actual, limit = (
                each[name] if part == "update" else each[part][name] for each in (row, record)
            )
            if actual > limit:
                yield f"{case}: {part} {name} went from {limit} to {actual}"


def _format_case(row: PlanRow) -> str:
    return ", ".join(row[name] for name in CASE_FIELDS)
