"""The command `pcmeta replay`, and the CSV file that it writes."""

import csv
import functools
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pcmeta
from tests.choices.helpers import TIGER_HEADER, TIGER_ROWS, TIGER_RUN_PATH, make_trials

pytestmark = pytest.mark.filterwarnings("ignore:.*is unfinished")


def test_output_preserves_labels_and_numbers(run_cli, tiger_run, tmp_path):
    names = ["007", "7", "1e3", "NA", "nan", "-1", 'é, "b"', "=1+1", "-A1", "@x"]
    trials_path, output_path = tmp_path / "trials.csv", tmp_path / "new" / "out.csv"
    rows = [(name, 0, -1, index % 2) for index, name in enumerate(names)]
    make_trials(*rows).to_csv(trials_path, index=False)
    stdout = run_cli(
        "replay", TIGER_RUN_PATH, trials_path, "--out", output_path, "--stage", "untrained"
    )
    assert "episodes: 10" in stdout
    with output_path.open(encoding="utf-8") as file:
        written_names = [row["episode"] for row in csv.DictReader(file)]
    assert written_names == [*names[:7], "'=1+1", "'-A1", "'@x"]
    expected = pcmeta.replay(tiger_run, trials_path, stage="untrained")
    assert expected.episode.tolist() == names
    written_numbers = pd.read_csv(output_path)[expected.columns[1:]]
    np.testing.assert_allclose(written_numbers, expected.iloc[:, 1:], rtol=1e-8)


def test_subjects_may_share_an_episode_name(run_cli, write_file, tmp_path):
    text = "subject,episode,trial,action,reward,observation\n"
    text += "=m,1,8,-1,-1,0\n007,1,1,-1,-1,1\n=m,1,7,-1,-1,0\n007,1,2,1,10,\n"
    output_path = tmp_path / "out.csv"
    options = "--out", output_path, "--actions", -1, 1, 2
    assert "episodes: 2" in run_cli("replay", TIGER_RUN_PATH, write_file(text), *options)
    result = pd.read_csv(output_path, converters={"subject": str})
    assert result.iloc[:, :5].to_dict("list") == {
        "subject": ["'=m", "007", "'=m", "007"],
        "episode": [1] * 4,
        "trial": [8, 1, 7, 2],
        "step": [1, 0, 0, 1],
        "action": [0, 0, 0, 1],
    }
    np.testing.assert_allclose(result.belief_0, [0.8, 0.5, 0.5, 0.2])


def test_output_keeps_missed_trials_and_extra_columns(run_cli, tiger_run, write_file, tmp_path):
    text = "Rat;Day;Block;Side;Got;Heard;RT;regret\n"
    text += "a7;1;1;wait;small;L;0,40;=1\na7;1;1;9;;;;x\na7;1;1;wait;small;l;007;\n"
    text += "a7;2;1;NA;;;;\na7;2;1;wait;small;late;;\na7;2;1;Right;big;;1;\n"
    options = shlex.split(
        "--columns subject=rat episode=day+block action=side reward=got observation=heard "
        "--actions wait left right --rewards bad small big --observations L R - --missed 9 late"
    )
    output_path = tmp_path / "out.csv"
    stdout = run_cli("replay", TIGER_RUN_PATH, write_file(text), "--out", output_path, *options)
    assert "trials: 6, episodes: 2, missed: 3" in stdout
    cells = pd.read_csv(output_path, dtype=str, keep_default_na=False)
    assert cells.episode.tolist() == ["1/1"] * 3 + ["2/1"] * 3
    assert cells.iloc[:3, -2:].to_dict("list") == {
        "RT": ["0,40", "", "007"],
        "file_regret": ["'=1", "x", ""],
    }

    result = pd.read_csv(output_path)
    values = result.loc[:, "action":].iloc[:, :-2]
    assert result.step.tolist() == [0, 1, 2] * 2 and values.loc[[1, 3, 4]].isna().all(axis=None)
    answered_trials = make_trials(("a", 0, -1, 0), ("a", 0, -1, 0), ("b", 2, 10, 2))
    expected = pcmeta.replay(tiger_run, answered_trials)
    np.testing.assert_allclose(values.dropna(), expected[values.columns], rtol=1e-7)


def test_failed_command_changes_no_file(get_cli_error, write_file, tmp_path):
    trials_path = write_file(TIGER_HEADER + TIGER_ROWS)
    output_path = write_file("previous", "out.csv")
    (tmp_path / "link.csv").symlink_to(trials_path)
    get_error = functools.partial(get_cli_error, "replay", TIGER_RUN_PATH)
    assert "is the file of trials" in get_error(trials_path, "--out", tmp_path / "link.csv")
    assert "--out must name a file" in get_error(trials_path, "--out", tmp_path)
    assert "cannot write" in get_error(trials_path, "--out", output_path / "child.csv")
    assert "has no seed 5" in get_error(trials_path, "--out", output_path, "--seed", 5)
    assert "cannot read" in get_error(tmp_path / "absent.csv", "--out", output_path)
    assert trials_path.read_text() == TIGER_HEADER + TIGER_ROWS
    assert output_path.read_text() == "previous"
    assert len(list(tmp_path.iterdir())) == 3


def test_help_imports_neither_jax_nor_pandas():
    command = [sys.executable, "-X", "importtime", "-m", "pcmeta", "replay", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split()[-1] for line in process.stderr.splitlines()}
    assert "--stage" in process.stdout and not {"jax", "pandas"} & imported_modules
