"""A sweep's run directory, and resuming it after interruptions, failures and releases."""

import json
import logging
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import MAZE_POMDP, TINY_SETTINGS, Cue, format_flags, read_files

import pcmeta
from pcmeta import PcmetaError, Run
from pcmeta.backend.executors import ThreadExecutor, detect_executor
from pcmeta.config import presets
from pcmeta.runner import rounds
from pcmeta.runner.training_group import TrainingGroup

REPOSITORY = Path(__file__).parents[2]
DATA_DIRECTORY = REPOSITORY / "tests" / "data"
TASK = "tiger:horizon=4"
# SOAP, the replay buffer and lanes have the most state to carry over a restart.
OPTIONS = TINY_SETTINGS | {"tasks": TASK, "agents": "predictive", "seeds": 2, "steps": 12_800}
OPTIONS |= {"optimizer": "soap", "replay_capacity": 100, "segment": 4, "cell": "rnn"}
OPTIONS |= {"policy_units": 4, "decoder_units": 4, "latent": 2}
SAVE_EVERY_ROUND_SCRIPT = """
from pcmeta import cli
from pcmeta.runner import rounds

rounds.SAVE_INTERVAL_SECONDS = 0
cli.main()
"""


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return pcmeta.sweep(tmp_path_factory.mktemp("uninterrupted"), **OPTIONS)


def assert_runs_equal(actual, expected):
    for name in ("summary.csv", "curves.csv"):
        assert (actual.path / name).read_text() == (expected.path / name).read_text()
    (condition,) = actual.config.conditions
    for updates in expected.kept(condition.task, condition.agent):
        chex.assert_trees_all_equal(
            actual.load_weights(condition, updates), expected.load_weights(condition, updates)
        )


def resume_saved_run(run):
    """Repeat the sweep that began `run`."""
    config = run.config
    overrides = {name: getattr(config.conditions[0].settings, name) for name in config.overridden}
    options = {name: getattr(config, name) for name in ("seeds", "curve_points", "eval_steps")}
    return pcmeta.sweep(run.path, tasks=config.tasks, agents=config.agents, **options, **overrides)


def test_run_directory_has_a_manifest_checkpoints_and_results(uninterrupted_run):
    run = uninterrupted_run
    manifest = json.loads((run.path / "config.json").read_text())
    (saved_condition,) = manifest["config"]["conditions"]
    assert manifest["format_version"] == 5
    assert "jax" in manifest["versions"]
    assert saved_condition["settings"]["hidden"] == 8
    assert any(name.startswith("fast/common") for name in saved_condition["preset_tables"])
    assert (run.path / "curves.png").stat().st_size
    (block,) = run.get_seed_blocks(run.config.conditions[0])
    assert {path.name for path in block.checkpoints.path.iterdir()} == {"0", "200"}

    summary, solution = pd.read_csv(run.path / "summary.csv"), pcmeta.solve(TASK)
    assert summary.seed.tolist() == [0, 1]
    assert summary.env_steps.tolist() == [12_800] * 2
    np.testing.assert_allclose(summary["return"] + summary.regret, solution["value"])
    np.testing.assert_allclose(
        summary.score, 1 - summary.regret / (solution["value"] - solution["random"])
    )


def test_saved_agent_has_the_return_in_the_summary(uninterrupted_run):
    agent = Run(uninterrupted_run.path).agent(TASK, "predictive", seed=1)
    metrics = pcmeta.evaluate(uninterrupted_run.task(TASK), agent, steps=1, seed=1)
    assert metrics["return"] == pytest.approx(uninterrupted_run.summary()["return"][1], rel=1e-6)


def test_resuming_after_interruptions_is_exact(uninterrupted_run, tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "SAVE_INTERVAL_SECONDS", 0)
    for stop_fraction in (1e-9, 0.008, 0.05):

        def interrupt_when_due(progress, stop_fraction=stop_fraction):
            if progress.fraction > stop_fraction:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            pcmeta.sweep(tmp_path, on_progress=interrupt_when_due, **OPTIONS)
        assert Run(tmp_path).unfinished_conditions
    assert_runs_equal(pcmeta.sweep(tmp_path, **OPTIONS), uninterrupted_run)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_signal_during_a_save_loses_nothing_and_a_live_run_is_locked(
    uninterrupted_run, tmp_path, get_cli_error
):
    def list_checkpoint_directories():
        return set(tmp_path.glob("checkpoints/*/*/[1-9]*"))

    args = ["sweep", *format_flags(**OPTIONS, out=tmp_path)]
    command = [sys.executable, "-c", SAVE_EVERY_ROUND_SCRIPT, *args]
    for signal_number in (signal.SIGTERM, signal.SIGKILL):  # SIGINT has SIGTERM's handler
        old_directories = list_checkpoint_directories()
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, cwd=REPOSITORY
        ) as process:
            # Two new directories exist only during a save.
            while len(list_checkpoint_directories() - old_directories) < 2:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.002)
            process.send_signal(signal.SIGSTOP)
            try:
                assert "another process" in get_cli_error(*args)
            finally:
                process.send_signal(signal_number)
                process.send_signal(signal.SIGCONT)
            assert "Traceback" not in process.communicate()[1]
            assert process.returncode in (128 + signal_number, -signal_number)
    assert_runs_equal(pcmeta.sweep(tmp_path, **OPTIONS), uninterrupted_run)


def test_result_of_a_seed_is_independent_of_other_seeds_and_cores(uninterrupted_run, tmp_path):
    options = OPTIONS | {"seeds": 1, "first_seed": 1}
    single_seed_run = pcmeta.sweep(tmp_path, executor=ThreadExecutor(1), **options)
    if not detect_executor().batched:
        assert single_seed_run.summary().iloc[0].equals(uninterrupted_run.summary().iloc[1])
    assert uninterrupted_run.summary()["return"].nunique() == 2


def test_finished_run_is_only_reported(uninterrupted_run, run_cli):
    expected_files = read_files(uninterrupted_run.path)
    equivalent_options = OPTIONS | {"tasks": "tiger:gamma=0.95,horizon=4"}
    output = run_cli("sweep", *format_flags(**equivalent_options, out=uninterrupted_run.path))
    assert "| tiger:horizon=4 | predictive | 4       | 0.95     | 2 " in output
    assert read_files(uninterrupted_run.path) == expected_files


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"seeds": 1}, "seeds is 2, not 1"),
        ({"agents": "rl2"}, "has the agent predictive, not just rl2"),
        ({"keep": 2}, "keep is 8, not 2"),
        ({"kl_weight": 0.5}, "kl_weight is"),
        ({"tasks": "tiger:horizon=5"}, "horizon=4.* not .*horizon=5"),
    ],
)
def test_different_config_is_rejected(uninterrupted_run, change, expected_message):
    expected_files = read_files(uninterrupted_run.path)
    with pytest.raises(PcmetaError, match=expected_message):
        pcmeta.sweep(uninterrupted_run.path, **OPTIONS | change)
    assert read_files(uninterrupted_run.path) == expected_files


@pytest.mark.parametrize("name", ["thesis.tex", "config.json"])
def test_directory_that_is_not_a_run_is_left_unchanged(tmp_path, name):
    (tmp_path / name).write_text("[]")
    with pytest.raises(PcmetaError, match="not a run"):
        pcmeta.sweep(tmp_path, **OPTIONS)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_failed_save_stops_the_sweep_and_keeps_the_last_checkpoint(
    uninterrupted_run, tmp_path, monkeypatch, caplog
):
    def raise_disk_full(*args):
        logging.getLogger("absl").error("a traceback from one of Orbax's threads")
        raise ValueError("Failed writing: 'x' [OS error 28: ENOSPC No space left on device] [more]")

    def fill_disk_after_first_round(progress):
        if progress.fraction > 0:
            monkeypatch.setattr(ocp.Checkpointer, "save", raise_disk_full)

    monkeypatch.setattr(rounds, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(PcmetaError, match=r"could not save .*/\d+: No space left on device$"):
        pcmeta.sweep(tmp_path, on_progress=fill_disk_after_first_round, **OPTIONS)
    monkeypatch.undo()
    assert not caplog.records
    assert Run(tmp_path).get_saved_updates(uninterrupted_run.config.conditions[0]) == 1


def test_diverged_seed_is_reported_and_does_not_affect_the_others(
    uninterrupted_run, tmp_path, monkeypatch, run_cli
):
    start_training = TrainingGroup.start_training

    def start_with_nan_in_first_seed(group):
        start_training(group)
        soap_state = group.state.opt_state.inner_states["head"].inner_state[1]
        soap_state.statistics[0].first_moment[0] = np.nan

    monkeypatch.setattr(TrainingGroup, "start_training", start_with_nan_in_first_seed)
    output = run_cli("sweep", *format_flags(**OPTIONS, out=tmp_path))
    assert "seeds [0] of predictive on tiger:horizon=4, which diverged" in output
    summary = Run(tmp_path).summary()
    assert summary.status.tolist() == ["diverged", "ok"]
    assert np.isnan(summary.score[0])
    assert summary.iloc[1].equals(uninterrupted_run.summary().iloc[1])


def test_damaged_checkpoint_is_reported_in_one_line(uninterrupted_run, tmp_path):
    directory = shutil.copytree(uninterrupted_run.path, tmp_path / "run")
    for path in directory.glob("checkpoints/*/*/200/params.*/0*"):
        path.write_bytes(path.read_bytes()[:10])
    command = [sys.executable, "-m", "experiments.figures", directory]
    process = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 2
    assert "200 is missing or damaged" in line


def test_run_keeps_a_copy_of_its_model_file_and_detects_an_edit(tmp_path):
    model_path, directory = tmp_path / "my maze.POMDP", tmp_path / "run"
    model_path.write_text(MAZE_POMDP)
    task = f"{model_path}:horizon=3"
    options = TINY_SETTINGS | {"tasks": task, "agents": "rl2", "seeds": 1, "steps": 1}
    pcmeta.sweep(directory, **options)
    model_path.write_text(MAZE_POMDP.replace("-1", "-2"))
    with pytest.raises(PcmetaError, match=r"has been edited; the run's copy is .*model.POMDP"):
        pcmeta.sweep(directory, **options)
    model_path.unlink()
    assert Run(directory).task(task).bayes.value == pytest.approx(0.9)


def test_task_object_without_a_reference_trains_and_gets_state_plots(tmp_path):
    task = pcmeta.custom_task(Cue(), name="<cue> $^$")
    pcmeta.sweep(tmp_path, **TINY_SETTINGS, tasks=task, agents="rl2", seeds=1, steps=1)
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert summary["return"].notna().all()
    assert summary[["score", "regret"]].isna().all(axis=None)
    with pytest.raises(PcmetaError, match="made in Python"):
        pcmeta.make_figures(tmp_path)
    with pytest.raises(PcmetaError, match="not the task"):
        Run(tmp_path, tasks=[pcmeta.custom_task(Cue(prize=2))])
    results = pcmeta.make_figures(Run(tmp_path, tasks=[pcmeta.custom_task(Cue())]))
    assert [path.name for path in results.figures] == ["fig2.png", "diagnostics.png"]
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;cue&gt; $^$, which has no Bayes reference" in report


def test_format_1_run_opens_and_resumes(tmp_path):
    """The run was stopped just after its first evaluation during training."""
    run = Run(shutil.copytree(DATA_DIRECTORY / "run-v1", tmp_path / "run"))
    summary, task = run.summary().set_index("agent"), run.task("tiger:horizon=3")
    assert run.unfinished_conditions
    for agent in ("rl2", "predictive"):
        expected = summary.loc[agent]
        metrics = pcmeta.evaluate(task, run.agent(task.name, agent, seed=0), steps=1)
        assert metrics["return"] == pytest.approx(expected["return"], abs=6 * expected["sem"])
    manifest = (run.path / "config.json").read_bytes()
    assert not resume_saved_run(run).unfinished_conditions
    assert (run.path / "config.json").read_bytes() == manifest


@pytest.mark.parametrize(
    ("run_name", "seed_count", "weight_updates"),
    [
        ("run-v3", 2, [0, 12, 45, 74]),  # between two refreshes of SOAP, with a replay buffer
        ("run-v4", 3, [0, 60]),  # on two hosts, of which one had two seeds
        ("run-v5", 2, [0, 50, 60]),  # with OPTIONS and keep=2
    ],
)
def test_interrupted_run_of_a_later_format_opens_and_resumes(
    tmp_path, run_name, seed_count, weight_updates
):
    run = Run(shutil.copytree(DATA_DIRECTORY / run_name, tmp_path / "run"))
    (condition,), saved_curves = run.config.conditions, run.curves()
    saved_returns = saved_curves.groupby("seed")["return"].last()
    initial_weights = run.load_weights(condition, 0)
    assert run.kept(condition.task, condition.agent) == weight_updates
    assert saved_returns.nunique() == seed_count

    resume_saved_run(run)

    # The first checkpoint is still in the old format, and the latest is in the current one.
    resumed_run = Run(run.path)
    curves = resumed_run.curves()
    earlier_curves = curves[curves.updates <= weight_updates[-1]].reset_index(drop=True)
    pd.testing.assert_frame_equal(earlier_curves, saved_curves)
    assert (curves.groupby("seed")["return"].last() > saved_returns).all()
    chex.assert_trees_all_equal(resumed_run.load_weights(condition, 0), initial_weights)


def test_run_keeps_its_settings_when_the_preset_is_retuned(uninterrupted_run, monkeypatch):
    monkeypatch.setitem(presets.load_preset_file("fast/common")["settings"], "refresh", 3)
    assert pcmeta.preset_settings("tiger", "predictive").refresh == 3
    assert pcmeta.sweep(uninterrupted_run.path, **OPTIONS).config == uninterrupted_run.config


def test_results_are_the_same_in_x64_mode(tmp_path):
    tasks, maze = ["python:support.Cue", "cart:horizon=2"], "gymnax:MetaMaze-misc:horizon=3"
    options = TINY_SETTINGS | {"tasks": tasks, "agents": "rl2", "seeds": 1, "steps": 1}
    with jax.enable_x64():
        x64_summary = pcmeta.sweep(tmp_path / "x64", **options).summary()
        x64_identity = pcmeta.make_task(maze).identity  # a digest of its traced program
    assert x64_identity == pcmeta.make_task(maze).identity
    assert x64_summary.equals(pcmeta.sweep(tmp_path / "x32", **options).summary())
