"""Opening a run imports only the code that this user has typed or has chosen to trust."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import TINY_SETTINGS, format_flags, read_files

import pcmeta
from pcmeta import PcmetaError, Run
from pcmeta.storage.models import save_model

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
SAVED_TASK = "tiger:horizon=4"
MODULE = "untrusted_module"
UNTRUSTED_TASK, UNTRUSTED_CELL = f"python:{MODULE}.make_task", f"python:{MODULE}.Cell"
CUSTOM_TASK, CUSTOM_AGENT = "python:support.Cue:prize=2", "rl2:cell=python:support.Leaky"
CUSTOM_OPTIONS = TINY_SETTINGS | {
    "tasks": CUSTOM_TASK,
    "agents": CUSTOM_AGENT,
    "seeds": 1,
    "steps": 1,
}
FORGERIES = {
    "task": {"task": UNTRUSTED_TASK, "family": "python:MODULE.NAME"},
    "cell": {"cell": UNTRUSTED_CELL},
    "cell without prefix": {"cell": f"{MODULE}.Cell"},
    "agent": {"agent": f"python:{MODULE}.agent", "cell": "object:Cell"},
}
COMMANDS = {
    "evaluate": ["evaluate", "run", "--task", SAVED_TASK],
    "figures": ["figures", "run"],
    "machines": ["machines", "run"],
    "replay": ["replay", "run", "trials.csv", "--out", "out.csv"],
    "fit": ["fit", "trials.csv", "--run", "run", "--out", "out.csv"],
    "config": ["sweep", "--config", "run/config.json", "--out", "new"],
    "config copy": ["sweep", "--config", "copy.json", "--out", "new"],
}


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    """A user with no records, in a directory with a module whose import creates `imported`."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path(f"{MODULE}.py").write_text("open('imported', 'w').close()")
    Path("trials.csv").write_text("episode,action,reward,observation\na,0,-1,0\n")
    yield
    sys.modules.pop(MODULE, None)


def forge_run(**changes):
    """Copy a saved run to `run`, with `changes` in the fields and settings of its condition."""
    shutil.copytree(DATA_DIRECTORY / "run-v4", "run")
    (old_block,) = Run("run").get_seed_blocks(Run("run").config.conditions[0])
    manifest = json.loads(Path("run/config.json").read_text())
    (condition,) = manifest["config"]["conditions"]
    for name, value in changes.items():
        (condition if name in condition else condition["settings"])[name] = value
    for path in ("run/config.json", "copy.json"):
        Path(path).write_text(json.dumps(manifest))
    if "kind" not in changes:
        (new_block,) = Run("run").get_seed_blocks(Run("run").config.conditions[0])
        os.renames(old_block.checkpoints.path, new_block.checkpoints.path)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("forgery", FORGERIES)
def test_no_command_imports_a_saved_spec_without_the_flag(get_cli_error, forgery, command):
    forge_run(**FORGERIES[forgery])
    message = get_cli_error(*COMMANDS[command])
    assert MODULE in message
    assert not Path("imported").exists() and not Path("new").exists()
    if "must be one of" not in message:  # a cell with no prefix is not a valid option
        assert "--trust-code" in message
        assert "could not load" in get_cli_error(*COMMANDS[command], "--trust-code")
        assert Path("imported").exists()


@pytest.mark.parametrize(
    "call",
    [
        lambda run: Run(run).agent(UNTRUSTED_TASK, "rl2"),
        lambda run: pcmeta.evaluate_run(run, SAVED_TASK),
        lambda run: pcmeta.replay(run, "trials.csv"),
        lambda run: pcmeta.fit("trials.csv", None, run=run),
        lambda run: pcmeta.compare_neurons(np.zeros((1, 2)), "trials.csv", None, run=run),
        pcmeta.make_figures,
        pcmeta.make_machines,
        pcmeta.compare_run,
        pcmeta.collect_states,
    ],
)
def test_no_function_imports_a_saved_spec(call):
    forge_run(**FORGERIES["task"])
    with pytest.raises(PcmetaError, match="trust_code=True"):
        call("run")
    assert not Path("imported").exists()
    assert len(Run("run").summary()) == 3


def test_grid_passes_trust_code_to_its_runs():
    forge_run(**FORGERIES["task"])
    Path("grid.json").write_text('{"format_version": 4, "points": {"run": {}}}')
    with pytest.raises(PcmetaError, match="trust_code=True"):
        pcmeta.Grid(".").runs["run"].task(UNTRUSTED_TASK)
    with pytest.raises(PcmetaError, match="could not load"):
        pcmeta.Grid(".", trust_code=True).runs["run"].task(UNTRUSTED_TASK)
    with pytest.raises(PcmetaError, match="trust_code must be True or False, not 'no'"):
        pcmeta.Grid(".", trust_code="no")


def test_grid_has_no_run_outside_its_directory():
    Path("grid.json").write_text('{"format_version": 4, "points": {"../run": {}}}')
    with pytest.raises(PcmetaError, match="not the name of a subdirectory"):
        pcmeta.Grid(".")


def test_agent_kind_is_not_imported(get_cli_error):
    forge_run(kind=f"{MODULE}.agent")
    assert "expected one of rl2, predictive" in get_cli_error(*COMMANDS["config"])
    assert not Path("imported").exists()


def test_cell_of_a_resumed_or_warm_start_run_is_not_imported(get_cli_error):
    forge_run(cell=UNTRUSTED_CELL, steps=60 * 64, segment=0, episodes=16)  # finished at 60 updates
    config = Run("run").config
    assert not Run("run").unfinished_conditions
    options = {"tasks": SAVED_TASK, "agents": "rl2", "seeds": config.seeds}
    assert "--trust-code" in get_cli_error(
        "sweep", *format_flags(**options, init_from="run", out="new")
    )

    manifest = json.loads(Path("run/config.json").read_text())
    manifest["config"]["overridden"] = []
    Path("run/config.json").write_text(json.dumps(manifest))
    immutable_options = {name: getattr(config, name) for name in ("curve_points", "eval_steps")}
    assert "--trust-code" in get_cli_error(
        "sweep", *format_flags(**options, **immutable_options, out="run")
    )
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("directory", "expected"), [(".", True), ("run", False), ("run/checkpoints", False)]
)
def test_run_directory_is_not_added_to_the_import_path(run_cli, monkeypatch, directory, expected):
    forge_run()
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    run_cli("tasks")
    assert ("" in sys.path) == expected


def test_pickle_in_a_run_is_not_loaded():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("imported",)

    forge_run()
    directory = Run("run").get_task_directory("models", SAVED_TASK)
    directory.mkdir(parents=True)
    np.savez(directory / "model.npz", discount=np.array(Payload()))
    with pytest.raises(PcmetaError, match=r"model\.npz is damaged"):
        Run("run").task(SAVED_TASK)
    assert not Path("imported").exists()


@pytest.mark.parametrize("family", ["python:MODULE.NAME", "tiger"])
def test_repeating_a_run_that_needs_no_import_records_no_trust(monkeypatch, family):
    forge_run(task=UNTRUSTED_TASK, family=family)
    model = pcmeta.make_task(SAVED_TASK).env.model
    save_model(pcmeta.pomdp_task(model, 4), Run("run").get_task_directory("models", UNTRUSTED_TASK))
    # Exit right after planning, which is when specs are recorded.
    monkeypatch.setattr("pcmeta.runner.sweeps.check_memory_available", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        pcmeta.sweep("new", config="run/config.json")
    assert not Path("state").exists()


def test_run_opens_for_its_author_and_for_a_user_who_types_its_specs(monkeypatch, tmp_path):
    pcmeta.sweep("run", **CUSTOM_OPTIONS)
    Path("run").rename("moved")
    Run("moved").agent(CUSTOM_TASK, CUSTOM_AGENT)
    expected_files = read_files(Path("moved"))

    # Other arguments to a trusted function are not trusted.
    forge_run(task="python:support.Cue:prize=3")
    with pytest.raises(PcmetaError, match="--trust-code"):
        Run("run").task("python:support.Cue:prize=3")

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-user"))
    with pytest.raises(PcmetaError, match="names the task"):
        pcmeta.collect_states("moved")
    for call_with_typed_task in (
        lambda: pcmeta.collect_states("moved", CUSTOM_TASK),
        lambda: pcmeta.evaluate_run("moved", [f"{CUSTOM_TASK},gamma=0.5"]),
        lambda: pcmeta.fit("trials.csv", CUSTOM_TASK, run="moved"),
    ):
        with pytest.raises(PcmetaError, match="names the cell"):
            call_with_typed_task()
    Run("moved", trust_code=True).agent(CUSTOM_TASK, CUSTOM_AGENT)
    assert not Path("other-user").exists()

    pcmeta.sweep("moved", **CUSTOM_OPTIONS)  # as for a run of an earlier release
    Run("moved").agent(CUSTOM_TASK, CUSTOM_AGENT)
    assert read_files(Path("moved")) == expected_files

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "trials.csv"))
    with pytest.warns(UserWarning, match="will need --trust-code"):
        pcmeta.sweep("moved", **CUSTOM_OPTIONS).agent(CUSTOM_TASK, CUSTOM_AGENT)
