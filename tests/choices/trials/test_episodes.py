"""How `subject`, `episode` and `trial` group and order a table's rows."""

import pandas as pd
import pytest

from pcmeta import PcmetaError
from pcmeta.choices.trials.episodes import EpisodeStructure
from pcmeta.choices.trials.table import TrialTable


def make_label_table(rows):
    """Return a table of labels from a string such as `m,a,1 m,a,2`."""
    cells = [row.split(",") for row in rows.split()]
    return pd.DataFrame(cells, columns=["subject", "episode", "trial"])


@pytest.mark.parametrize(
    ("rows", "expected_episodes", "expected_steps"),
    [
        ("m,a,1 m,a,2 n,a,1 n,a,2", [0, 0, 1, 1], [0, 1, 0, 1]),
        ("m,a,1 n,A,1", [0, 1], [0, 0]),
        ("1,11,1 11,1,1", [0, 1], [0, 0]),
        ("m,a,10 m,a,8 m,a,9.0", [0, 0, 0], [2, 0, 1]),
        ("m,a,0 m,a,1 n,a,2 n,a,1", [0, 0, 1, 1], [0, 1, 1, 0]),
        ("m,a,1 m,a,2 m,b,3 m,b,4 m,c,11", [0, 0, 1, 1, 2], [0, 1, 0, 1, 0]),
        ("m,a,1 m,b,2 m,a,3 m,b,4", [0, 1, 0, 1], [0, 0, 1, 1]),
        ("m,a,1 m,a,2 m,b,3 m,c,1 m,c,2 m,d,3", [0, 0, 1, 2, 2, 3], [0, 1, 0, 0, 1, 0]),
    ],
)
def test_rows_are_grouped_and_ordered(rows, expected_episodes, expected_steps):
    for frame in (make_label_table(rows), make_label_table(rows).set_index(["subject", "trial"])):
        episodes = EpisodeStructure.from_table(TrialTable.from_source(frame, {}))
        assert episodes.episode_index.tolist() == expected_episodes
        assert episodes.step.tolist() == expected_steps


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("m,a,1 m,a,2 m,a,1", "row 2: episode 'a' of subject 'm' has trial 1 twice, .* in row 0"),
        ("ann,a,1 ann,a,2 Ann,a,3", "row 2: the subject 'Ann' differs from an earlier one only"),
        ("m,1,1 m,1.0,2", "row 1: the episode '1.0' differs"),
        ("\u00e9,a,1 e\u0301,a,2", "row 1: the subject .* differs"),
        ("m,a,1 m,a,", "row 1: the trial is missing"),
        ("m,a,1 ,a,2", "row 1: the subject is missing"),
        ("m,a,1 m,a,T2", "row 1: the trial must be a number, not 'T2'"),
        ("m,a,1 m,a,1.001", "row 1: the trial must be an integer"),
        ("m,a,1e30", "row 0: the trial must be an integer"),
        ("m,a,1 m,a,3", "row 1: .* has trial 3 but no trial 2"),
        ("m,a,1 m,a,3 n,a,2", "row 1: .* no trial 2"),
        ("m,a,1 m,a,3 m,b,1 m,b,2", "row 1: .* no trial 2"),
        ("m,a,1 m,a,2 m,b,2", "row 2: episode 'b' .* no trial 1"),
    ],
)
def test_ambiguous_labels_are_rejected(rows, message):
    with pytest.raises(PcmetaError, match=message):
        EpisodeStructure.from_table(TrialTable.from_source(make_label_table(rows), {}))
