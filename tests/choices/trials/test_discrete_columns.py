"""A table's own codes for actions, observations, rewards and missed trials."""

import numpy as np
import pandas as pd
import pytest

import pcmeta
from pcmeta import PcmetaError
from pcmeta.choices.trials.parsing import find_missed_trials
from pcmeta.choices.trials.table_schema import TableSchema
from tests.choices.helpers import (
    BANDIT_TASK,
    TIGER_HEADER,
    get_cached_run,
    get_vector_columns,
    make_trials,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is unfinished")

TWO_STEP_CSV = """\
action,stage,reward,Too_Slow,rt
1,2,1,FALSE,310
2,0,0,FALSE,NA
0,0,0,FALSE,
1,3,-1,TRUE,290
2,3,none,TRUE,450
"""


@pytest.mark.parametrize(
    ("codes", "cells"),
    [
        ([1, 2], [1, 1.0, 2]),
        (np.array([2, 1]), ["2", "2.0", "1"]),
        (("left", "RIGHT"), ["Left", "left ", "right"]),
        (range(-1, 2, 2), [-1, -1, 1]),
    ],
)
def test_action_codes_are_decoded(codes, cells):
    trials = pd.DataFrame({"episode": ["a", "a", "b"], "action": cells, "reward": 1})
    result = pcmeta.replay(get_cached_run(BANDIT_TASK), trials, actions=codes)
    assert result.action.tolist() == [0, 0, 1]
    assert get_vector_columns(result, "belief")[1].tolist() == [1, 1, 0, 0]


def test_reward_codes_are_required_and_decoded():
    run, trials = get_cached_run(BANDIT_TASK), make_trials(("a", 0, 1), ("a", 0, -1))
    with pytest.raises(PcmetaError, match=r"row 1: .* no reward '-1'.* for 0, 1 with --rewards"):
        pcmeta.replay(run, trials)
    assert pcmeta.replay(run, trials, rewards=[-1, 1]).reward.tolist() == [1, 0]


def test_actions_without_a_zero_require_codes():
    run, trials = get_cached_run(BANDIT_TASK), make_trials(("a", 1, 1), ("a", 1, 1))
    with pytest.raises(PcmetaError, match=r"from 1, pass --actions 1 2, .* 0, pass --actions 0 1$"):
        pcmeta.replay(run, trials)
    for codes, expected_belief in [([1, 2], [1, 1, 0, 0]), ([0, 1], [0, 0, 1, 1])]:
        result = pcmeta.replay(run, trials, actions=codes)
        assert get_vector_columns(result, "belief")[1].tolist() == expected_belief


def test_action_names_need_no_codes_but_do_not_disambiguate_numbers(tiger_run, write_file):
    result = pcmeta.replay(tiger_run, write_file(TIGER_HEADER + "a,open-left,10,\n"))
    assert result.action.tolist() == [1]
    with pytest.raises(PcmetaError, match="no action is 0"):
        pcmeta.replay(tiger_run, write_file(TIGER_HEADER + "a,listen,-1,0\na,1,10,\n"))


def test_observations_without_a_zero_require_codes(tiger_run, write_file):
    path = write_file(TIGER_HEADER + "a,0,-1,1\n")
    with pytest.raises(PcmetaError, match=r"no observation is 0.*--observations 1 2 3.* 0 1 2$"):
        pcmeta.replay(tiger_run, path)
    for codes, expected in [([1, 2, 3], 0), ([0, "...", 2], 1)]:
        assert pcmeta.replay(tiger_run, path, observations=codes).observation.tolist() == [expected]
    # This is unambiguous: numbered from 1, the observation after opening a door would be 3.
    path = write_file(TIGER_HEADER + "a,0,-1,1\na,1,10,2\nb,0,-1,heard-right\n")
    assert pcmeta.replay(tiger_run, path).observation.tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("arguments", "expected_rows"),
    [
        ({"missed": "too_slow=1"}, [3, 4]),
        ({"missed": {"too_slow": True}}, [3, 4]),
        ({"missed": ["rt=NA", "reward=-1.0"]}, [1, 2, 3]),
        ({"missed": "stage=0"}, [1, 2]),
        ({"missed": "observation=0"}, [1, 2]),
        ({"missed": 0, "observations": [2, 3]}, [1, 2]),
        ({"missed": 0, "rewards": [0, 1]}, [2]),
        ({"missed": -1}, []),
        ({"missed": "none"}, [4]),
        ({"missed": "none", "rewards": ["none", 1]}, []),
    ],
)
def test_missed_marks_exactly_the_expected_rows(read_table, arguments, expected_rows):
    table = read_table(TWO_STEP_CSV, observation="stage")
    schema = TableSchema.from_arguments(actions=[1, 2], **arguments)
    is_missed = find_missed_trials(table, pcmeta.make_task("two_step"), schema)
    assert np.flatnonzero(is_missed).tolist() == expected_rows


def test_marker_column_must_exist(read_table):
    table, schema = read_table(TWO_STEP_CSV), TableSchema.from_arguments(missed="late=1")
    with pytest.raises(PcmetaError, match="no column named late, only 'action', 'stage'"):
        find_missed_trials(table, pcmeta.make_task("reversal"), schema)
