"""The column names and cell codes of a user's table of trials.

A role is the meaning of a column, such as `action` or `subject`, whatever its header says.
"""

import re
import reprlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from pcmeta.errors import check_input

_LABEL_ROLES = ("subject", "episode", "trial")
_ROLES = (*_LABEL_ROLES, "action", "reward", "observation", "first_observation")
_VECTOR_COMPONENT_ROLE = re.compile(r"(action|observation|first_observation)_\d+")
_MAX_CODE_COUNT = 1_000_000

Codes = tuple[str, ...]
# The `missed` argument of the public functions: codes and `COLUMN=VALUE`, or {column: value}.
MissedArgument = Sequence[str | float] | Mapping[str, str | float] | None


class MissedMarker(NamedTuple):
    """A cell value that marks a trial as missed when it appears in `column`."""

    column: str
    value: str


@dataclass(frozen=True)
class TableSchema:
    """How a table names its columns and encodes its values.

    Codes are in the task's order. They are None if the table uses the task's own values.

    Attributes:
        columns: The column name for each role that the user declared. An empty name declares that
            the table has no column for that label.
        actions: The code of each action.
        observations: The code of each discrete observation.
        rewards: The code of each reward, in ascending order of reward.
        missed_codes: Codes that mark a missed trial in the action or in an outcome.
        missed_markers: Values that mark a missed trial in one specific column.
    """

    columns: Mapping[str, str]
    actions: Codes | None
    observations: Codes | None
    rewards: Codes | None
    missed_codes: Codes
    missed_markers: tuple[MissedMarker, ...]

    @classmethod
    def from_arguments(
        cls,
        columns: Any = None,
        actions: Any = None,
        observations: Any = None,
        rewards: Any = None,
        missed: Any = None,
    ) -> Self:
        """Validate the arguments of these names of `replay`, `fit` and `compare_neurons`."""
        return cls(
            _parse_columns({} if columns is None else columns),
            _parse_codes("actions", actions),
            _parse_codes("observations", observations),
            _parse_codes("rewards", rewards),
            *_parse_missed(missed),
        )


def is_role(name: str) -> bool:
    """Return whether a column called `name` is read on at least one task."""
    return name in _ROLES or bool(_VECTOR_COMPONENT_ROLE.fullmatch(name))


def _parse_columns(argument: Any) -> dict[str, str]:
    check_input(
        isinstance(argument, Mapping),
        "columns must map roles to column names, such as {'action': 'choice'}, "
        f"not {reprlib.repr(argument)}",
    )
    columns = {
        str(role): "" if name is None else str(name).strip() for role, name in argument.items()
    }
    for role, name in columns.items():
        check_input(
            is_role(role),
            f"--columns has the unknown role {role!r}; expected ROLE=NAME, where ROLE is one of "
            + ", ".join(_ROLES),
        )
        check_input(name or role in _LABEL_ROLES, f"--columns {role}= needs a column name")
    return columns


def _parse_missed(argument: Any) -> tuple[Codes, tuple[MissedMarker, ...]]:
    """Split `missed` into plain codes and the markers that have the form `COLUMN=VALUE`."""
    if isinstance(argument, Mapping):
        argument = [f"{column}={value}" for column, value in argument.items()]
    elif isinstance(argument, str | Real):
        argument = [argument]
    codes, markers = [], []
    for code in _parse_codes("missed", argument) or ():
        column, equals_sign, value = code.partition("=")
        if equals_sign and column.strip():
            markers.append(MissedMarker(column.strip(), value))
        else:
            codes.append(code)
    return tuple(codes), tuple(markers)


def _parse_codes(parameter: str, argument: Any) -> Codes | None:
    if argument is None:
        return None
    message = f"{parameter} must list the table's codes, such as [1, 2], not "
    message += reprlib.repr(argument)
    is_text_or_unordered = isinstance(argument, str | bytes | Set | Mapping)
    check_input(np.iterable(argument) and not is_text_or_unordered, message)
    codes = list(argument)
    check_input(all(isinstance(code, str | Real | np.bool_) for code in codes), message)
    return _expand_range(parameter, tuple(map(str, codes)))


def _expand_range(parameter: str, codes: Codes) -> Codes:
    """Expand `1 ... 20` to the twenty integers, and return any other `codes` unchanged."""
    match = re.fullmatch(r"(-?\d{1,9}) \.\.\. (-?\d{1,9})", " ".join(codes))
    if match is None:
        return codes
    numbers = range(int(match[1]), int(match[2]) + 1)
    check_input(
        len(numbers) <= _MAX_CODE_COUNT,
        f"{parameter} {match[0]} has {len(numbers):,} codes; expected at most {_MAX_CODE_COUNT:,}",
    )
    return tuple(map(str, numbers))
