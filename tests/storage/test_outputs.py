"""No command overwrites its inputs or a run's files, through any path or link."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import MAZE_POMDP

from pcmeta import PcmetaError, Run
from pcmeta.storage.outputs import resolve_output_path
from pcmeta.utils.csv_files import write_csv

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
REPLAY_COMMAND = ("replay", "run", "trials.csv", "--out")
EVALUATE_COMMAND = ("evaluate", "run", "--task", "maze.POMDP:horizon=3", "--out")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A current directory with a run, a grid and input files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Run, "agent")  # a command must check its output before any slow work
    shutil.copytree(DATA_DIRECTORY / "run-v1", "run")
    shutil.copytree(DATA_DIRECTORY / "grid-v2", "grid")
    Path("trials.csv").write_text("episode,action,reward,observation\na,0,-1,0\n")
    Path("maze.POMDP").write_text(MAZE_POMDP)


@pytest.fixture
def get_error_without_writes(get_cli_error):
    """Like `get_cli_error`, but also asserts that the command changed no file or directory."""

    def read_tree():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def get_error(*args):
        expected_tree = read_tree()
        message = get_cli_error(*args)
        assert read_tree() == expected_tree
        return message

    return get_error


def make_aliases(name):
    """Create links to the existing file `name`, and return several paths that refer to it."""
    path = Path(name)
    Path("symlink.csv").symlink_to(path)
    Path("hardlink.csv").hardlink_to(path)
    Path("parent-link").symlink_to(path.parent.absolute())
    indirect_paths = [f"parent-link/{path.name}", f"grid/../{name}", f"absent/../{name}"]
    return [name, path.absolute(), "symlink.csv", "hardlink.csv", *indirect_paths]


@pytest.mark.parametrize(
    ("command", "name", "expected_message"),
    [
        (REPLAY_COMMAND, "trials.csv", "is the file of trials"),
        (EVALUATE_COMMAND, "maze.POMDP", "is a file of the task maze.POMDP:horizon=3"),
        (REPLAY_COMMAND, "run/config.json", "config.json of the run"),
        (EVALUATE_COMMAND, "run/config.json", "config.json of the run"),
        (
            REPLAY_COMMAND,
            "run/checkpoints/tiger-horizon-3-a29b3b57/rl2/0/_METADATA",
            "checkpoints of",
        ),
        (("replay", "grid/siblings=2", "trials.csv", "--out"), "grid/summary.csv", "summary.csv"),
    ],
)
def test_input_is_protected_under_any_path(
    get_error_without_writes, command, name, expected_message
):
    for out in make_aliases(name):
        assert expected_message in get_error_without_writes(*command, out), out


@pytest.mark.parametrize("directory", ["run", "grid", "grid/siblings=2", "grid-link"])
def test_run_files_are_protected_before_they_exist(directory):
    Path("grid-link").symlink_to("grid")
    names = """config.json grid.json summary.csv curves.csv curves.png curves.pdf report.html
        dissimilarity.csv dissimilarity_statistics.csv welch.csv floor.csv claims.csv .lock
        checkpoints/a/b.csv models/a/model.POMDP analysis/a.npz figures/fig2.png
        .draft-summary.csv welch.csv/inside.csv"""
    for index, name in enumerate(names.split()):
        link = Path(f"link-{index}")
        link.symlink_to(Path(directory, name))
        for out in (Path(directory, name), link):
            with pytest.raises(PcmetaError, match="of the run"):
                resolve_output_path(out)


def test_symlinked_checkpoint_directory_is_protected():
    Path("run/checkpoints").rename("scratch")
    Path("run/checkpoints").symlink_to("../scratch")
    for out, run in [("run/checkpoints/a.csv", None), ("scratch/a.csv", Run("run"))]:
        with pytest.raises(PcmetaError, match="checkpoints of the run"):
            resolve_output_path(Path(out), run=run)


def test_writing_to_a_hard_link_leaves_an_unrelated_run_unchanged():
    expected = Path("grid/summary.csv").read_bytes()
    os.link("grid/summary.csv", "output.csv")
    write_csv(pd.DataFrame({"a": [1]}), resolve_output_path(Path("output.csv")))
    assert Path("grid/summary.csv").read_bytes() == expected


def test_source_files_of_the_runs_tasks_are_protected(get_error_without_writes):
    manifest = Path("run/config.json")
    manifest.write_text(manifest.read_text().replace('"task": "tiger:', '"task": "maze.POMDP:'))
    for out in make_aliases("maze.POMDP"):
        assert "a file of the task maze.POMDP" in get_error_without_writes(*REPLAY_COMMAND, out)
    # From another directory, the run's relative spec no longer refers to the file.
    os.chdir("grid")
    message = get_error_without_writes("replay", "../run", "x", "--out", "../maze.POMDP")
    assert "source of a task" in message


def test_module_of_a_python_task_is_protected_without_importing_it(get_error_without_writes):
    Path("user_envs/nested").mkdir(parents=True)
    Path("user_envs/nested/coin.py").write_text("raise SystemExit(1)")
    command = ("evaluate", "run", "--task", "python:user_envs.nested.coin.Coin", "--out")
    for out in make_aliases("user_envs/nested/coin.py"):
        assert "a file of the task python:user_envs" in get_error_without_writes(*command, out)


def test_input_with_the_name_of_the_temporary_file_is_protected(get_error_without_writes):
    Path("trials.csv").rename(".draft-out.csv")
    message = get_error_without_writes("replay", "run", ".draft-out.csv", "--out", "out.csv")
    assert "first written as .draft-out.csv, which is the file of trials" in message


@pytest.mark.parametrize("study", ["features", "transfer"])
def test_abstraction_commands_check_their_outputs(get_error_without_writes, study):
    np.savez("mdps.npz", transitions=np.full((2, 2, 2, 2), 0.5), rewards=np.eye(2))
    command = ("abstraction", study, "--mdps", "mdps.npz", "--out")
    assert "figures of the run" in get_error_without_writes(*command, "run/figures")
    Path(f"{study}.pdf").symlink_to("mdps.npz")
    assert "is the file of --mdps" in get_error_without_writes(*command, ".")


@pytest.mark.parametrize("out", ["run/other.csv", "grid/user/summary.csv", "run/figures/../a.csv"])
def test_other_file_in_a_run_can_be_written_and_overwritten(out):
    for value in (1, 2):
        write_csv(pd.DataFrame({"a": [value]}), resolve_output_path(Path(out), run=Run("run")))
        assert Path(out).resolve().read_text() == f"a\n{value}\n"


@pytest.mark.parametrize("text", ["{}", "[1]", "// x", '{"format_version": 1, "versions": [2]}'])
def test_config_of_another_program_does_not_mark_a_run(text):
    Path("config.json").write_text(text)
    assert resolve_output_path(Path("summary.csv")) == Path("summary.csv").resolve()
