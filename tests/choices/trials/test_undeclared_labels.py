"""Columns that appear to identify subjects, episodes or trials, but are not declared."""

import pandas as pd
import pytest

import pcmeta
from pcmeta import PcmetaError
from pcmeta.choices.trials.episodes import EpisodeStructure
from pcmeta.choices.trials.undeclared_labels import require_no_undeclared_labels
from tests.choices.helpers import BANDIT_TASK, get_cached_run, make_trials


def replay_bandit(trials, **options):
    return pcmeta.replay(get_cached_run(BANDIT_TASK), trials, stage="untrained", **options)


@pytest.mark.parametrize(
    ("cells", "suggestion", "columns", "expected_steps"),
    [
        (
            {"Animal ID": "mnmn", "episode": "aaaa"},
            "subject=Animal ID",
            {"subject": "animal id"},
            "0011",
        ),
        ({"Tier": "mmnn"}, "subject=Tier or --columns episode=Tier", {"subject": "Tier"}, "0101"),
        ({"phase": "mmnn"}, "subject= episode=$", {"subject": "", "episode": None}, "0123"),
        ({"subject": "mmnn", "session": "1211"}, "episode=session", {"episode": "session"}, "0001"),
        ({"TrialNo": "2143"}, "trial=TrialNo", {"trial": "TrialNo"}, "1032"),
        (
            {"subject": "mmmm", "episode": "aaba", "day": "1112"},
            r"episode=day\+episode",
            {"episode": "day+episode"},
            "0100",
        ),
    ],
)
def test_undeclared_label_is_rejected_until_declared(cells, suggestion, columns, expected_steps):
    trials = pd.DataFrame({name: list(characters) for name, characters in cells.items()})
    trials = trials.assign(action=0, reward=1)
    with pytest.raises(PcmetaError, match=f"--columns {suggestion}"):
        replay_bandit(trials)
    result = replay_bandit(trials, columns=columns, horizon=4)
    assert result.step.tolist() == list(map(int, expected_steps))


def test_constant_recurring_and_unique_columns_are_not_labels():
    trials = make_trials(*[(episode, 0, 1) for episode in "aaaabbbb"])
    extra_columns = {"mouse": list("mmmmnnnn"), "good": [0, 0, 1, 1, 0, 1, 1, 0], "id": range(8)}
    result = replay_bandit(trials.assign(**extra_columns))
    pd.testing.assert_frame_equal(result.iloc[:, -3:], pd.DataFrame(extra_columns))


def test_marker_column_is_not_a_label(read_table):
    table = read_table("action,late\n0,0\n0,0\n0,1\n0,1\n")
    episodes = EpisodeStructure.from_table(table)
    require_no_undeclared_labels(table, episodes, by_subject=True, marker_columns=["Late"])
    with pytest.raises(PcmetaError, match="the column 'late' changes here"):
        require_no_undeclared_labels(table, episodes, by_subject=True, marker_columns=[])
