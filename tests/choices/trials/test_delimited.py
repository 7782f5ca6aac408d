"""Quotes and row names in delimited files."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

from pcmeta import PcmetaError
from pcmeta.choices.trials.episodes import EpisodeStructure


@pytest.mark.parametrize("separator", ["\t", ",", ";", " "])
def test_unclosed_quotes_are_data_and_drop_no_trial(read_table, separator):
    rng = np.random.default_rng(0)
    for _ in range(30):
        notes = rng.choice(["ok", "ok", '"', '"slow', '5"'], (2, 12))
        expected = pd.DataFrame({"before": notes[0], "action": rng.integers(2, size=12)})
        expected = expected.assign(reward=1, after=notes[1]).astype(str)
        lines = [expected.columns, *expected.to_numpy()]
        table = read_table("\n".join(map(separator.join, lines)))
        assert table.cells.to_dict("list") == expected.to_dict("list")


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_correctly_quoted_cells_are_preserved(read_table, separator, quoting):
    notes = ['"', f"a{separator}b", f"slow\nthen{separator} fast", 'a "b"', ""]
    rows = [[note, "0", "1", other] for note in notes for other in notes]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
    writer.writerows([["before", "action", "reward", "after"], *rows])
    assert read_table(text.getvalue()).cells.to_numpy().tolist() == rows


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('0,1\n0,1,"\n1,0\n1,1,"\n', "line 3: a stray quote joins the trials up to line 5"),
        ('L,1\nR,1,"\nL,0\nR,1,"\n', "line 3: a stray quote joins the trials up to line 5"),
        ('0,1\n0,1,"', "line 3: a quote is never closed"),
        ('0,1\n0,1,"\n' + "0,1\n" * 40_000, "line 3: a quote is never closed"),
        ('0,1\n",",x\n', "line 3: a stray quote joins several cells"),
        ("0,0,5,x\n1,0,5,x\n", "line 2: the row has 4 fields, but the header has 3"),
    ],
    ids=lambda value: value[:24],
)
def test_ambiguous_row_is_rejected_with_its_line_number(read_table, rows, message):
    with pytest.raises(PcmetaError, match=message):
        read_table("action,reward,notes\n" + rows)


def test_ditto_mark_is_not_a_subject(read_table):
    with pytest.raises(PcmetaError, match="line 3: the subject is a ditto mark"):
        EpisodeStructure.from_table(read_table('subject,action\nm,0\n",1\n",0\n'))


@pytest.mark.parametrize(
    "text",
    [
        '"mouse" "action" "reward"\n"1" "m 7" 0 1\n"5" "m 7" 1 NA\n',
        '"mouse","action","reward"\n"first","m 7",0,1\n"second","m 7",1,NA\n',
        "mouse\taction\treward\n1\tm 7\t0\t1\n2\tm 7\t1\tNA\n",
        '"";"mouse";"action";"reward"\n"1";"m 7";0;1\n"2";"m 7";1;NA\n',
        "mouse,action,reward\nm 7,0,1,\nm 7,1,NA,\n",
    ],
)
def test_row_names_and_trailing_separators_shift_no_column(read_table, text):
    cells = read_table(text).cells[["mouse", "action", "reward"]]
    assert cells.to_numpy().tolist() == [["m 7", "0", "1"], ["m 7", "1", "NA"]]
