"""Argument errors and help of the command line, and the output of `pcmeta solve`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import MAZE_POMDP

from pcmeta.cli import COMMANDS
from pcmeta.config.settings import SETTING_FIELDS
from pcmeta.pomdp.search import ReturnBounds

# Runs each argument as a command, in one process in which importing JAX fails.
RUN_COMMANDS_WITHOUT_JAX = """
import sys
sys.modules["jax"] = None
from pcmeta.cli import main
for command in sys.argv[1:]:
    try:
        main(command.split())
    except SystemExit as stop:
        assert stop.code == 0, command
"""


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("--tasks bernouli", "unknown task 'bernouli'"),
        ("--tasks bernoulli:horizon=0", "horizon must be an integer from 1 to 1,000"),
        ("--tasks bernoulli:gamma=nan", "gamma must be a number from 0 to 1"),
        ("--tasks oracle:arms=3", "unknown option 'arms'"),
        ("--tasks oracle oracle:horizon=6", "listed twice"),
        ("--tasks dynamic:variant=x", "must be one of symmetric"),
        ("--tasks gymnax:CartPole", "CartPole-v1"),
        ("--tasks python:nowhere.Env", "No module named 'nowhere'"),
        ("--tasks missing.POMDP:horizon=3", "missing.POMDP"),
        ("--agents ppo", "unknown agent 'ppo'"),
        ("--preset slow", "unknown preset 'slow'"),
        ("--seeds 0", "seeds must be"),
        ("--seeds many", "--seeds"),
        ("--sedes 3", "--sedes"),
        ("--steps -5", "steps must be"),
        ("--hidden 2.5", "hidden must be an integer"),
        ("--learning-rate inf", "learning_rate must be"),
        ("--cell mamba", "lstm, linear, attention, hybrid, python:MODULE.CLASS, not 'mamba'"),
        ("--agents rl2 rl2", "listed twice"),
        ("--tasks rocks.pomdpx", "POMDPX files cannot be read"),
        ("--config absent.toml", "cannot read absent.toml"),
        ("--hidden many", "--hidden must be a number, not 'many'"),
        ("--episodes 1e9", "episodes must be"),
        ("--grid hidden", "NAME=V1,V2"),
        ("--grid hidden=8, 16", "NAME=V1,V2 with no spaces"),
        ("--grid hidden=8,", "hidden must be an integer"),
        ("--grid hiden=8", "unknown setting 'hiden'"),
        ("--grid hidden=8,8.0", "hidden=8 is in the grid twice"),
        ("--grid hidden=8 --grid hidden=4", "hidden is in the grid twice"),
        ("--grid hidden=8,4 --hidden 3", "both alone and in the grid"),
        ("--grid hidden=8,1e6", "GB of memory"),
        ("--tasks cart --objective successor", "needs discrete actions"),
        ("--processes 2", "together"),
        ("--coordinator node1 --processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator node1:99 --processes 2 --process-id 2", "process_id must be"),
        ("--hidden 1e6", "GB of memory"),
        ("--seeds 1000000000", "GB of memory"),
    ],
)
def test_invalid_sweep_prints_one_line_and_creates_no_directory(
    get_cli_error, tmp_path, args, expected
):
    assert expected in get_cli_error("sweep", "--out", tmp_path / "run", *args.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "name", [name for name, field in SETTING_FIELDS.items() if "choices" in field.metadata]
)
def test_invalid_choice_lists_the_valid_choices(get_cli_error, name):
    message = get_cli_error("sweep", f"--{name.replace('_', '-')}", "wrong")
    assert all(choice in message for choice in SETTING_FIELDS[name].metadata["choices"])
    assert "None" not in message


@pytest.mark.parametrize(
    ("command", "args", "expected"),
    [
        ("sweep", "--sedes", "unknown option --sedes; did you mean --seeds?"),
        ("sweep", "--xyzzy=3", "unknown option --xyzzy"),
        ("solve", "--jsn", "unknown option --jsn; did you mean --json?"),
        ("solve", "oracle tiger", "unexpected arguments: tiger"),
        ("sweep", "--seeds", "--seeds needs a value"),
        ("sweep", "--no-normalize --first_seed=x", "--first-seed must be an integer, not 'x'"),
        ("evaluate", "", "missing RUN and --task"),
        ("replay", "--out out.csv run", "missing TRIALS"),
        ("replay", "run trials.csv --seed 1", "missing --out"),
        ("figures", "--mapper slow run", "--mapper must be one of fast, paper, not 'slow'"),
        (
            "abstraction transfer",
            "--families grid wrong",
            "--families must be one of column, random, grid, grid_walls, not 'grid wrong'",
        ),
    ],
)
def test_usage_error_is_plain_text_even_on_a_terminal(
    get_cli_error, monkeypatch, command, args, expected
):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    message = get_cli_error(*command.split(), *args.split())
    assert message == f"pcmeta: error: {expected} (see pcmeta {command} --help)"


def test_unknown_command_gets_a_suggestion(get_cli_error):
    assert get_cli_error("swep") == "pcmeta: error: unknown command 'swep'; did you mean 'sweep'?"


def test_help_and_task_list_do_not_import_jax():
    names = [*COMMANDS, "abstraction features", "abstraction transfer"]
    commands = ["--help", "tasks", *(f"{name} --help" for name in names)]
    process = subprocess.run(
        [sys.executable, "-c", RUN_COMMANDS_WITHOUT_JAX, *commands],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        encoding="utf-8",
    )
    assert (process.returncode, process.stderr) == (0, "")
    for expected in ["pcmeta COMMAND", "horizon=40", *(f"usage: pcmeta {name}" for name in names)]:
        assert expected in process.stdout


def test_solve_prints_json_or_a_table(run_cli):
    assert json.loads(run_cli("solve", "oracle:horizon=2", "--json"))["value"] == pytest.approx(5.3)
    assert "| greedy        | 10.789955736 | 0.9695 |" in run_cli("solve", "bernoulli")


def test_solve_uses_an_infinite_horizon_for_a_file_by_default(run_cli, get_cli_error, tmp_path):
    path = tmp_path / "maze.POMDP"
    path.write_text(MAZE_POMDP)
    infinite = json.loads(run_cli("solve", path, "--json"))
    # The optimal policy alternates between peeking and a move that earns 1.
    expected_value = 0.9 / (1 - 0.9**2)
    assert [infinite["value"], infinite["upper"]] == pytest.approx([expected_value] * 2, abs=1e-4)
    assert (infinite["horizon"], infinite["sees_rewards"]) == (None, False)
    finite = json.loads(run_cli("solve", f"{path}:horizon=2", "--json"))
    assert finite["value"] == pytest.approx(0.9)
    assert "seeing rewards too" in run_cli("solve", path)
    path.write_text(MAZE_POMDP.replace("0.9", "1"))
    assert "needs a horizon" in get_cli_error("solve", path)


def test_solve_reports_whether_the_blind_return_is_exact(run_cli, monkeypatch):
    always_listen_return = -(1 + 0.95 + 0.95**2)
    solution = json.loads(run_cli("solve", "tiger:horizon=3", "--json"))
    assert [solution["blind"], solution["blind_upper"]] == pytest.approx([always_listen_return] * 2)
    assert "best blind, exact" in run_cli("solve", "tiger:horizon=3")
    assert "blind" not in run_cli("solve", "oracle:horizon=2")
    monkeypatch.setattr("pcmeta.bayes.finite.blind_return", lambda *_: ReturnBounds(-4.0, 99.0))
    assert "best blind, at least" in run_cli("solve", "tiger:horizon=4")
    solution = json.loads(run_cli("solve", "tiger:horizon=4", "--json"))
    assert solution["blind_upper"] == solution["upper"]


def test_figures_rejects_a_path_that_is_not_a_run(get_cli_error, tmp_path):
    assert "is not a run" in get_cli_error("figures", tmp_path / "nothing")
