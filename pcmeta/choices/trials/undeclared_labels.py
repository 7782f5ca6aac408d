"""Detect a column that identifies subjects or episodes, or orders trials, but is not declared.

Ignoring such a column would silently merge two subjects' trials, or misorder an episode.
"""

import re
from collections.abc import Collection
from typing import NoReturn

import numpy as np
import pandas as pd
from jaxtyping import Bool

from pcmeta.choices.trials.episodes import EpisodeStructure
from pcmeta.choices.trials.table import TrialTable

_SUFFIX_PATTERN = "(id|n|no|nr|num|number|name|code|idx|index|count)?"
_NAME_PATTERNS = {
    "subject": "(sub|subj|subject|participant|ppt|person|patient|player|worker|animal|mouse|rat|"
    f"monkey){_SUFFIX_PATTERN}|[ps]?id|name",
    "episode": f"(episode|session|sess|block|day|date|run|game|round){_SUFFIX_PATTERN}",
    "trial": f"(trials?|trl){_SUFFIX_PATTERN}",
}


def require_no_undeclared_labels(
    table: TrialTable, episodes: EpisodeStructure, by_subject: bool, marker_columns: Collection[str]
) -> None:
    """Reject a table with an extra column that appears to be a subject, episode or trial label.

    Args:
        table: The table, including its missed trials.
        episodes: The grouping of its rows by the declared labels.
        by_subject: Whether to reject an undeclared subject column even if it splits no episode.
        marker_columns: The columns that mark missed trials. They are tested only if their names
            suggest a label.

    Raises:
        PcmetaError: If there is such a column. The message gives the `--columns` that resolves it.
    """
    marker_names = {name.lower() for name in marker_columns}
    for name, cells in table.get_extra_columns().items():
        role = _infer_role(name)
        if role is None and str(name).strip().lower() in marker_names:
            continue
        if role == "trial" and not table.is_role_resolved("trial"):
            _require_increasing(table, episodes, name, cells)
        else:
            _require_no_grouping(table, episodes, name, cells, by_subject)


def _infer_role(column_name: object) -> str | None:
    """Return the label role that `column_name` conventionally denotes, if any."""
    letters = re.sub("[^a-z]", "", str(column_name).lower())
    roles = (role for role, pattern in _NAME_PATTERNS.items() if re.fullmatch(pattern, letters))
    return next(roles, None)


def _require_increasing(
    table: TrialTable, episodes: EpisodeStructure, name: object, cells: pd.Series
) -> None:
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    table.reject_rows(
        numbers <= episodes.get_previous_values(numbers, np.nan),
        lambda row: (
            f"the column {name!r} does not increase here, within one episode; if it orders the "
            f"trials, pass --columns trial={name}, and otherwise pass --columns trial="
        ),
    )


def _require_no_grouping(
    table: TrialTable, episodes: EpisodeStructure, name: object, cells: pd.Series, by_subject: bool
) -> None:
    """Reject the column `name` if its `cells` appear to identify subjects or episodes."""
    values, _ = pd.factorize(cells)
    if not 0 < values.max() < len(values) - 1:  # the column is constant, or unique in every row
        return
    role = _infer_role(name)
    unresolved = [label for label in ("subject", "episode") if not table.is_role_resolved(label)]
    if role == "subject" and role in unresolved and by_subject:
        _raise_undeclared_label(table, values != values[0], name, [role])

    is_change = values != episodes.get_previous_values(values, values)  # within an episode
    if not is_change.any():
        return
    if role in unresolved:
        _raise_undeclared_label(table, is_change, name, [role])
    if table.has_column("trial"):  # merged episodes would have been rejected for duplicate trials
        return
    if unresolved and _has_contiguous_groups(episodes, cells, is_change):
        _raise_undeclared_label(table, is_change, name, unresolved)
    if role in ("subject", "episode") and np.array_equal(is_change, _find_resumed_rows(episodes)):
        table.raise_row_error(
            int(is_change.argmax()),
            f"an episode's name recurs with another value of {name!r}; if this is a new episode, "
            f"pass --columns episode={name}+{table.get_column_name('episode')}, and otherwise add "
            "a column named trial that numbers the trials",
        )


def _has_contiguous_groups(
    episodes: EpisodeStructure, cells: pd.Series, is_change: Bool[np.ndarray, " rows"]
) -> bool:
    """Return whether, in each episode, each value covers one block of two or more trials."""
    if cells.isna().any() or cells.isin([""]).any():
        return False
    groups = pd.DataFrame({"episode": episodes.episode_index, "value": cells.to_numpy()})
    group_sizes = groups.value_counts(sort=False)
    block_count = np.sum(is_change | (episodes.step == 0))
    return bool(len(group_sizes) == block_count and group_sizes.min() > 1)


def _find_resumed_rows(episodes: EpisodeStructure) -> Bool[np.ndarray, " rows"]:
    """Return the rows at which an episode continues after rows of other episodes."""
    rows = np.arange(len(episodes.step))
    return (episodes.step > 0) & (episodes.previous_row != rows - 1)


def _raise_undeclared_label(
    table: TrialTable, is_change: Bool[np.ndarray, " rows"], name: object, roles: list[str]
) -> NoReturn:
    declare_options = " or ".join(f"--columns {role}={name}" for role in roles)
    ignore_option = "--columns " + " ".join(f"{role}=" for role in roles)
    table.raise_row_error(
        int(is_change.argmax()),
        f"the column {name!r} changes here, so it may identify the {' or the '.join(roles)}; if it "
        f"does, pass {declare_options}, and otherwise pass {ignore_option}",
    )
