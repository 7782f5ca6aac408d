"""The options that describe a file of recorded trials, for `pcmeta replay` and `pcmeta fit`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from pcmeta.cli.parsing import RepeatedOption, flatten_values
from pcmeta.errors import check_input

TrialsPath = Annotated[
    tyro.conf.Positional[Path],
    tyro.conf.arg(
        help="A CSV file with the columns action, reward and, if the task has one, observation. "
        "Optional columns: subject, episode (session), and trial, which orders an episode's rows."
    ),
]
_Codes = Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="CODE [CODE ...]")]


@dataclass(frozen=True)
class TrialFileOptions:
    """The format of the file of trials."""

    columns: Annotated[RepeatedOption, tyro.conf.arg(metavar="ROLE=NAME [ROLE=NAME ...]")] = field(
        default_factory=list
    )
    """The file's column name for each role, such as subject=subjID action=choice."""
    actions: _Codes = None
    """The file's codes for the actions, in the task's order, such as 1 2. By default, the
    zero-based indices or the actions' names."""
    observations: _Codes = None
    """The file's codes for the discrete observations, in the task's order."""
    rewards: _Codes = None
    """The file's codes for the task's rewards, in ascending order of reward, such as -1 1."""
    missed: Annotated[RepeatedOption, tyro.conf.arg(metavar="CODE|COLUMN=VALUE [...]")] = field(
        default_factory=list
    )
    """Action codes that mark a missed trial, in addition to an empty or NA action. COLUMN=VALUE,
    such as too_slow=1, marks missed trials by another column."""
    horizon: int | None = None
    """The Bayes agent's planning horizon, in trials. By default, the length of each subject's
    longest episode, or of each episode if the file has no subjects."""
    allow_mismatch: bool = False
    """Accept trials whose transitions or rewards grossly contradict the task."""

    def to_keyword_arguments(self) -> dict[str, Any]:
        """Return these options as keyword arguments of `pcmeta.replay` and `pcmeta.fit`."""
        columns = parse_name_value_pairs("--columns", self.columns)
        return vars(self) | {"columns": columns, "missed": flatten_values(self.missed)}


def parse_name_value_pairs(flag: str, option: RepeatedOption) -> dict[str, str]:
    """Parse the values of an option, such as `action=choice`, into a dictionary.

    Args:
        flag: The option's flag, for error messages.
        option: The values of each use of the option.

    Returns:
        The text after each `=`, by the name before it.

    Raises:
        PcmetaError: If a value has no `=`, or a name is repeated.
    """
    values: dict[str, str] = {}
    for pair in flatten_values(option):
        name, separator, value = pair.partition("=")
        check_input(separator, f"{flag} takes pairs of the form NAME=VALUE, not {pair!r}")
        check_input(name not in values, f"{flag} names {name} twice")
        values[name] = value
    return values
