"""The file formats that `replay` accepts, and the rows that it rejects."""

import numpy as np
import pandas as pd
import pytest

import pcmeta
from pcmeta import PcmetaError
from tests.choices.helpers import TIGER_HEADER, TIGER_ROWS

pytestmark = pytest.mark.filterwarnings("ignore:.*is unfinished")

PLAIN_CSV = TIGER_HEADER + TIGER_ROWS


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        "\n\n" + (TIGER_HEADER.upper() + TIGER_ROWS).replace("\n", "\n \n,,,\n"),
        PLAIN_CSV.replace(",", ";"),
        "Mouse 4, day 2\n" + PLAIN_CSV.replace(",", "\t"),
        PLAIN_CSV.replace(",", " , "),
        PLAIN_CSV.replace(",", "  ").replace("-", "−"),
        'Observation,note,reward,episode,action\n0,"x,\ny",-1,a,0\nheard-left,,-1.0,a,listen\n'
        ",,1e1,a,open-right\nnothing,,-100,b,1.0",
    ],
    ids=["bom-crlf", "blank-lines", "semicolons", "preamble", "padding", "spaces", "names"],
)
def test_file_format_does_not_change_the_result(tiger_run, write_file, text):
    expected = pcmeta.replay(tiger_run, write_file(PLAIN_CSV))
    result = pcmeta.replay(tiger_run, write_file(text))
    pd.testing.assert_frame_equal(result[expected.columns], expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column named action.*--columns action=NAME"),
        ("episode,action,reward\na,0,-1\n", "no column named observation"),
        ("episode,action,Action\na,0,0\n", "2 columns named action"),
        ("\n" + TIGER_HEADER + '\n"a\nb",0,-1,0\n\nc,0,,0\n', "line 7: the reward is missing"),
        ("action;reward\n0;-1,0\n0;1.000\n", "line 3: the reward '1.000' is ambiguous"),
        ("action reward observation\n0 0\n", "line 2: the row has 2 fields.* write NA"),
    ],
)
def test_malformed_file_is_rejected(tiger_run, write_file, text, message):
    with pytest.raises(PcmetaError, match=message):
        pcmeta.replay(tiger_run, write_file(text))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "has no trials"),
        ("a,0,-1,0\na,0,-1,0,0\n", "line 3: the row has 5 fields, but the header has 4"),
        (TIGER_ROWS + ",0,-1,0\n", "line 6: the episode is missing"),
        ("a,0,-1\n", "line 2: the observation is missing"),
        ("a,0,NA,0\n", "line 2: the reward must be a number.* not 'NA'"),
        ("a,0,1e99,0\n", "line 2: the reward must be a number"),
        ("a,wait,-1,0\n", "line 2: the action must be a number or listen"),
        ("a,0.5,-1,0\n", "line 2: the action 0.5 is out of range"),
        ("a,1,-1,0\na,3,10,2\n", "line 3: the action 3 is out of range.*--actions 1 2 3"),
        ("a,1,-1,0\n", "no action is 0"),
        ("a,0,-1,1\na,0,-1,3\n", "line 3: the observation 3 is out.*--observations 1 2 3"),
        (TIGER_ROWS + "c,0,-1,2\n", "line 6: impossible outcome"),
        (TIGER_ROWS + "b,0,-1,0\n", "line 6: episode 'b' ended"),
        ("a,0,-2,0\n", "line 2: impossible outcome.*--rewards"),
        ("a,NA,,\na,0,10,0\n", "line 3: impossible outcome"),
        ("a,,,\n", "only missed trials"),
    ],
)
def test_invalid_row_is_rejected_with_its_line_number(tiger_run, write_file, rows, message):
    with pytest.raises(PcmetaError, match=message):
        pcmeta.replay(tiger_run, write_file(TIGER_HEADER + rows))


def test_end_of_an_episode_is_determined_by_trial_number(tiger_run, write_file):
    header = "trial," + TIGER_HEADER
    result = pcmeta.replay(tiger_run, write_file(header + "2,a,2,10,2\n1,a,0,-1,0\n"))
    np.testing.assert_allclose(result.belief_0, [0.8, 0.5])
    with pytest.raises(PcmetaError, match="line 3: episode 'a' ended"):
        pcmeta.replay(tiger_run, write_file(header + "3,a,0,-1,0\n2,a,0,-1,0\n1,a,2,10,2\n"))
