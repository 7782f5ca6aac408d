"""Group the rows of a table into episodes, and order them by trial number."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from pcmeta.choices.trials.table import TrialTable, describe_missing_cell
from pcmeta.errors import check_input

_MAX_TRIAL_DIGITS = 14  # the precision of a replay's CSV file


@dataclass(frozen=True)
class EpisodeStructure:
    """The episode and the step of each row of a table. Every array is in the table's row order.

    Attributes:
        labels: The values of those of the columns `subject`, `episode` and `trial` that exist.
        episode_index: The row's episode, numbered from 0 in order of first appearance.
        step: The row's zero-based position in its episode.
        previous_row: The row of the episode's previous trial, or −1 at step 0.
    """

    labels: dict[str, np.ndarray]
    episode_index: Int[np.ndarray, " rows"]
    step: Int[np.ndarray, " rows"]
    previous_row: Int[np.ndarray, " rows"]

    @classmethod
    def from_table(cls, table: TrialTable) -> Self:
        """Group and order the rows of `table`.

        Raises:
            PcmetaError: If a label is missing or spelled inconsistently, or a trial number is
                repeated or skipped.
        """
        row_count = len(table.cells)
        check_input(row_count, f"{table.source} has no trials")
        labels = {
            role: _parse_labels(table, role)
            for role in ("subject", "episode")
            if table.has_column(role)
        }
        episode_index = np.zeros(row_count, int)
        if labels:
            label_frame = pd.DataFrame(labels)
            _require_consistent_spelling(table, label_frame.drop_duplicates())
            episode_index = label_frame.groupby(list(labels), sort=False).ngroup().to_numpy()
        if not table.has_column("trial"):
            return cls._from_sort_keys(labels, episode_index, np.arange(row_count))

        labels["trial"] = _parse_trial_numbers(table)
        episodes = cls._from_sort_keys(labels, episode_index, labels["trial"])
        _require_no_duplicate_trials(table, episodes)
        _require_no_skipped_trials(table, episodes)
        return episodes

    @classmethod
    def _from_sort_keys(
        cls, labels: dict[str, np.ndarray], episode_index: np.ndarray, sort_keys: np.ndarray
    ) -> Self:
        rows = pd.Series(np.arange(len(episode_index))).iloc[np.argsort(sort_keys, kind="stable")]
        rows_by_episode = rows.groupby(episode_index[rows])
        step = rows_by_episode.cumcount().sort_index().to_numpy()
        previous_row = rows_by_episode.shift(fill_value=-1).sort_index().to_numpy()
        return cls(labels, episode_index, step, previous_row)

    @property
    def lengths(self) -> Int[np.ndarray, " rows"]:
        """The number of rows in each row's episode."""
        return np.bincount(self.episode_index)[self.episode_index]

    def select_rows(self, is_selected: Bool[np.ndarray, " rows"]) -> Self:
        """Return the rows where `is_selected` is true, with episodes and steps renumbered."""
        if is_selected.all():
            return self
        labels = {role: values[is_selected] for role, values in self.labels.items()}
        episode_index, _ = pd.factorize(self.episode_index[is_selected])
        return self._from_sort_keys(labels, episode_index, self.step[is_selected])

    def get_previous_values(self, values: np.ndarray, fill_value: ArrayLike) -> np.ndarray:
        """Return each row's entry of `values` at the previous trial, or `fill_value` at step 0."""
        return np.where(self.step == 0, fill_value, values[self.previous_row])

    def mask_first_per_episode(self, mask: Bool[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        """Return `mask` with only the earliest true entry of each episode left true."""
        steps = pd.Series(self.step).where(mask)
        return (steps == steps.groupby(self.episode_index).transform("min")).to_numpy()


def describe_episode(table: TrialTable, row: int) -> str:
    """Return the name of the episode of `row` for a message, as in "episode 'a' of subject 'm'"."""
    labels = [
        f"{role} {table.format_cell(role, row)}"
        for role in ("episode", "subject")
        if table.has_column(role)
    ]
    return " of ".join(labels) or "the table's only episode"


def _parse_labels(table: TrialTable, role: str) -> np.ndarray:
    labels = table.get_text(role).to_numpy(object)
    table.reject_rows(labels == "", lambda row: describe_missing_cell(role))
    table.reject_rows(labels == '"', lambda row: f"the {role} is a ditto mark; write its name")
    return labels


def _require_consistent_spelling(table: TrialTable, labels: pd.DataFrame) -> None:
    """Reject labels such as `Ann` and `ann`, or `1.0` and `1`, which would split an episode."""
    normalized = labels.map(_normalize_label)
    # An episode's label is compared only with those of the same subject.
    for column_count, role in enumerate(labels.columns, 1):
        is_new_spelling = ~labels.iloc[:, :column_count].duplicated()
        is_known_label = normalized.iloc[:, :column_count].duplicated()
        rows = labels.index[is_new_spelling & is_known_label]
        if len(rows):
            table.raise_row_error(
                rows[0],
                f"the {role} {table.format_cell(role, rows[0])} differs from an earlier one only "
                "in letter case, a trailing .0 or Unicode normalization; use one spelling, or "
                "more distinct names",
            )


def _normalize_label(label: str) -> str:
    return re.sub(r"^(\d+)\.0$", r"\1", unicodedata.normalize("NFKC", label).casefold())


def _parse_trial_numbers(table: TrialTable) -> Int[np.ndarray, " rows"]:
    trial = table.parse_numbers("trial", {})
    table.reject_rows(
        (trial % 1 != 0) | (np.abs(trial) >= 10**_MAX_TRIAL_DIGITS),
        lambda row: (
            f"the trial must be an integer of at most {_MAX_TRIAL_DIGITS} digits, "
            f"not {table.format_cell('trial', row)}"
        ),
    )
    return trial.astype(np.int64)


def _require_no_duplicate_trials(table: TrialTable, episodes: EpisodeStructure) -> None:
    trial = episodes.labels["trial"]
    table.reject_rows(
        trial == episodes.get_previous_values(trial, np.nan),
        lambda row: (
            f"{describe_episode(table, row)} has trial {trial[row]} twice, here and in "
            f"{table.describe_row(episodes.previous_row[row])}; remove one, or name the column "
            "that distinguishes them with --columns subject=NAME or episode=NAME"
        ),
    )


def _require_no_skipped_trials(table: TrialTable, episodes: EpisodeStructure) -> None:
    """Reject a gap in the trial numbers, which would invalidate the episode's later beliefs."""
    trial, is_first = episodes.labels["trial"], episodes.step == 0
    subject, _ = pd.factorize(episodes.labels.get("subject", np.zeros(len(trial))))
    keys = pd.MultiIndex.from_arrays([subject, trial])
    predecessor_keys = pd.MultiIndex.from_arrays([subject, trial - 1])
    has_counter_reset = np.isin(subject, subject[keys.duplicated()])

    # With one counter for all episodes of a subject, the episodes may be interleaved.
    is_valid_without_reset = is_first | predecessor_keys.isin(keys)

    # Otherwise an episode resets the counter, or continues it from the end of another episode.
    is_reset = trial == pd.Series(trial).groupby(subject).transform("min").to_numpy()
    is_last = ~np.isin(np.arange(len(trial)), episodes.previous_row)
    is_valid_start = is_reset | predecessor_keys.isin(keys[is_last])
    is_consecutive = trial - 1 == episodes.get_previous_values(trial, np.nan)
    is_valid_with_reset = np.where(is_first, is_valid_start, is_consecutive)

    table.reject_rows(
        ~np.where(has_counter_reset, is_valid_with_reset, is_valid_without_reset),
        lambda row: (
            f"{describe_episode(table, row)} has trial {trial[row]} but no trial {trial[row] - 1}; "
            "add the missing trials or, if nothing was chosen or observed in them, pass "
            "--columns trial= to use the row order"
        ),
    )
