"""Runs that gain seeds, agents and tasks, start from other runs, and come from config files."""

import dataclasses
import os
import re
import shutil
from pathlib import Path

import chex
import numpy as np
import optax
import pandas as pd
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import TINY_SETTINGS, Cue, format_flags, read_files

import pcmeta
from pcmeta import PcmetaError, Run
from pcmeta.config import presets
from pcmeta.runner import rounds, writing
from pcmeta.runner.request import SweepRequest
from pcmeta.storage.locks import lock_file
from pcmeta.utils.pytrees import index_tree

TASK, OTHER_TASK = "oracle:horizon=3", "oracle:horizon=2"
BASE_OPTIONS = TINY_SETTINGS | {
    "tasks": TASK,
    "agents": "rl2",
    "seeds": 2,
    "steps": 4800,
    "latent": 2,
}
GROWN_OPTIONS = BASE_OPTIONS | {
    "tasks": [OTHER_TASK, TASK],
    "agents": ["rl2", "rl2:learning_rate=0.001"],
    "seeds": 3,
}


@pytest.fixture(scope="module")
def base_run(tmp_path_factory):
    return pcmeta.sweep(tmp_path_factory.mktemp("base"), **BASE_OPTIONS)


@pytest.fixture
def run_copy(base_run, tmp_path):
    return shutil.copytree(base_run.path, tmp_path / "copy")


def interrupt_after_first_round(progress):
    if progress.fraction:
        raise KeyboardInterrupt


def test_grown_run_equals_a_single_sweep_and_trains_only_the_additions(run_copy, tmp_path):
    expected_run, chunks = pcmeta.sweep(tmp_path / "expected", **GROWN_OPTIONS), []
    with pytest.raises(KeyboardInterrupt):
        pcmeta.sweep(run_copy, on_progress=interrupt_after_first_round, **GROWN_OPTIONS)
    assert Run(run_copy).get_updates_per_seed(TASK, "rl2").tolist() == [100, 100]

    grown_run = pcmeta.sweep(run_copy, on_chunk=chunks.append, **GROWN_OPTIONS)
    trained = set(pd.concat(chunks).groupby(["task", "agent", "seed"]).groups)
    assert len(trained) == 10 and (TASK, "rl2", 1) not in trained
    for name in ("summary.csv", "curves.csv"):
        assert (run_copy / name).read_text() == (expected_run.path / name).read_text()
    for updates in grown_run.kept(TASK, "rl2"):
        agents = (run.agent(TASK, "rl2", updates=updates) for run in (Run(run_copy), expected_run))
        chex.assert_trees_all_equal(*agents)


def list_paths(directory):
    return sorted(path.relative_to(directory) for path in directory.rglob("*"))


def interrupt_growth(directory, **options):
    with pytest.raises(KeyboardInterrupt):
        pcmeta.sweep(directory, on_progress=interrupt_after_first_round, **BASE_OPTIONS | options)


def raise_disk_full(*args):
    raise OSError("No space left on device")


@pytest.mark.parametrize(
    "growth",
    [{"seeds": 3}, {"agents": GROWN_OPTIONS["agents"]}, {"tasks": GROWN_OPTIONS["tasks"]}],
    ids=str,
)
def test_interrupted_growth_leaves_the_run_intact_and_the_old_command_rolls_it_back(
    base_run, run_copy, run_cli, growth
):
    interrupt_growth(run_copy, **growth)
    assert read_files(base_run.path).items() < read_files(run_copy).items()
    assert not Run(run_copy).unfinished_conditions and Run(run_copy).curves().equals(
        base_run.curves()
    )

    interrupted = read_files(run_copy)
    with lock_file(run_copy / ".lock", "busy"):  # as while the growth is still training
        assert pcmeta.sweep(run_copy, **BASE_OPTIONS).summary().equals(base_run.summary())
    assert read_files(run_copy) == interrupted

    assert "unfinished growth" in run_cli("sweep", *format_flags(**BASE_OPTIONS, out=run_copy))
    assert read_files(run_copy) == read_files(base_run.path)
    assert list_paths(run_copy) == list_paths(base_run.path)


def test_growth_that_fails_to_write_its_results_is_not_committed(base_run, run_copy, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(writing, "draw_curves", raise_disk_full)
        pcmeta.sweep(run_copy, **BASE_OPTIONS | {"seeds": 3})
    assert read_files(base_run.path).items() < read_files(run_copy).items()
    pcmeta.sweep(run_copy, **BASE_OPTIONS)
    assert list_paths(run_copy) == list_paths(base_run.path)
    assert (run_copy / "summary.csv").read_bytes() == (base_run.path / "summary.csv").read_bytes()


def test_results_are_rewritten_after_a_failure_that_follows_the_commit(run_copy, monkeypatch):
    private_paths = [run_copy / "summary.csv", run_copy / "config.json"]
    for path in private_paths:
        path.chmod(0o600)
    with monkeypatch.context() as patch, pytest.raises(PcmetaError, match="No space"):
        patch.setattr(writing.shutil, "move", raise_disk_full)
        pcmeta.sweep(run_copy, **BASE_OPTIONS | {"seeds": 3})
    pcmeta.sweep(run_copy, **BASE_OPTIONS | {"seeds": 3})
    assert pd.read_csv(run_copy / "summary.csv").seed.tolist() == [0, 1, 2]
    if os.name == "posix":
        assert {path.stat().st_mode & 0o777 for path in private_paths} == {0o600}


def test_another_growth_resumes_the_blocks_that_it_shares_and_deletes_the_rest(
    run_copy, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "SAVE_INTERVAL_SECONDS", 0)
        interrupt_growth(run_copy, **GROWN_OPTIONS)
    notes = Run(run_copy).get_task_directory("checkpoints", OTHER_TASK) / "rl2" / "notes.txt"
    notes.write_text("user content")
    chunks = []
    grown_run = pcmeta.sweep(run_copy, on_chunk=chunks.append, **BASE_OPTIONS | {"seeds": 4})
    first_updates = pd.concat(chunks).groupby("seed").updates.min()
    assert first_updates[2] > 0 and first_updates[3] == 0
    assert (
        Run(run_copy).config.conditions[0].blocks == (2, 1, 1)
        and not grown_run.unfinished_conditions
    )
    assert list(notes.parents[1].rglob("*")) == [notes.parent, notes]
    assert [path.name for path in grown_run.get_task_directory("checkpoints", TASK).iterdir()] == [
        "rl2"
    ]


@pytest.mark.parametrize(
    ("change", "expected_resumed"),
    [
        ("seeds", []),
        ("setting", [(OTHER_TASK, "rl2")]),
        ("code", [(OTHER_TASK, "rl2")]),
        ("task", [(TASK, "new")]),
        ("deleted manifest", []),
    ],
)
def test_growth_does_not_resume_checkpoints_of_other_options(
    run_copy, monkeypatch, change, expected_resumed
):
    def get_options(value):
        settings = {"setting": {"clip": value}, "code": {"optimizer": optax.sgd(value)}}
        agent = pcmeta.make_agent(name="new", **settings.get(change, {}))
        task = pcmeta.custom_task(Cue(prize=value)) if change == "task" else OTHER_TASK
        seed_count = 4 - value if change == "seeds" else 2
        return BASE_OPTIONS | {"agents": ["rl2", agent], "tasks": [TASK, task], "seeds": seed_count}

    def save_and_interrupt(jobs, *args):
        """Record which blocks have checkpoints, and give each a copy of one."""
        for job in jobs:
            resumed[job.condition.task, job.condition.agent] = job.saved_updates is not None
            shutil.copytree(first_checkpoint, job.block.checkpoints.path / "0", dirs_exist_ok=True)
        raise KeyboardInterrupt

    (first_checkpoint,), resumed = run_copy.glob("checkpoints/*/rl2/0"), {}
    monkeypatch.setattr(rounds, "train_in_rounds", save_and_interrupt)
    interrupt_growth(run_copy, **get_options(1))
    if change == "deleted manifest":
        (run_copy / "growth.json").unlink()
    resumed.clear()
    interrupt_growth(run_copy, **get_options(2))
    assert [key for key in resumed if resumed[key]] == expected_resumed
    interrupt_growth(run_copy, **get_options(2))
    assert all(resumed.values())


@pytest.mark.parametrize(
    "growth",
    [{"seeds": 2}, {"agents": GROWN_OPTIONS["agents"]}, {"tasks": GROWN_OPTIONS["tasks"]}],
    ids=str,
)
def test_growth_without_its_warm_start_run_is_rejected_before_any_write(run_copy, tmp_path, growth):
    options, directory = BASE_OPTIONS | {"seeds": 1, "init_from": run_copy}, tmp_path / "run"
    summary = pcmeta.sweep(directory, **options).summary()
    expected_files = read_files(directory)
    shutil.rmtree(run_copy)
    with pytest.raises(PcmetaError, match="does not exist"):
        pcmeta.sweep(directory, **options | growth)
    assert read_files(directory) == expected_files
    assert pcmeta.sweep(directory, **options).summary().equals(summary)


def test_format_2_run_grows_and_its_new_seeds_get_its_settings(tmp_path):
    grid = shutil.copytree(Path(__file__).parents[1] / "data" / "grid-v2", tmp_path / "grid")
    run = Run(grid / "siblings=2")
    (condition,), saved_summary = run.config.conditions, run.summary()
    grown_run = pcmeta.sweep(run.path, config=run.path / "config.json", seeds=2)
    assert Run(run.path).config.conditions == (dataclasses.replace(condition, blocks=(1, 1)),)
    assert grown_run.summary().regret[0] == saved_summary.regret[0]
    assert grown_run.summary().entropy.notna().tolist() == [False, True]


def test_weight_snapshots_belong_to_their_update_count(base_run, tmp_path, monkeypatch):
    assert base_run.kept(TASK, "rl2") == [0, 2, 7, 15, 25, 40, 57, 77, 100]
    monkeypatch.setattr(rounds, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        pcmeta.sweep(tmp_path, on_progress=interrupt_after_first_round, keep=16, **BASE_OPTIONS)
    agent_after_one_update = Run(tmp_path).agent(TASK, "rl2", 1)
    resumed_run = pcmeta.sweep(tmp_path, **BASE_OPTIONS)
    assert resumed_run.kept(TASK, "rl2")[:2] == [0, 1] and len(resumed_run.kept(TASK, "rl2")) == 17
    chex.assert_trees_all_equal(
        resumed_run.agent(TASK, "rl2", 1, updates=1), agent_after_one_update
    )
    chex.assert_trees_all_equal(
        *(run.agent(TASK, "rl2", updates=25) for run in (base_run, resumed_run))
    )
    with pytest.raises(PcmetaError, match=r"after 0, 2, 7, .* updates, not after 3"):
        base_run.agent(TASK, "rl2", updates=3)


def test_warm_started_run_resumes_without_its_source_run(base_run, run_copy, tmp_path):
    options = {name: value for name, value in BASE_OPTIONS.items() if name != "hidden"}
    options |= {"tasks": OTHER_TASK, "seeds": 1, "first_seed": 1, "init_from": run_copy}
    with pytest.raises(KeyboardInterrupt):
        pcmeta.sweep(tmp_path / "run", on_progress=interrupt_after_first_round, **options)
    shutil.rmtree(run_copy)
    run = pcmeta.sweep(tmp_path / "run", **options)
    initial_params = run.agent(OTHER_TASK, "rl2", stage="untrained").params
    chex.assert_trees_all_equal(
        initial_params, index_tree(base_run.agent(TASK, "rl2").params, slice(1, 2))
    )
    assert run.config.conditions[0].origin[:3] == (TASK, "rl2", 100)
    assert run.config.preset_description.endswith("from trained weights")
    with pytest.raises(PcmetaError, match="init_from is"):
        pcmeta.sweep(run.path, **options | {"init_from": None, "hidden": 8})


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"seeds": 3}, "only the seeds 0 to 1"),
        ({"hidden": 9}, "need hidden=8, not 9"),
        ({"tasks": "bernoulli"}, "do not fit bernoulli, which needs the same actions"),
        ({"agents": "predictive"}, "no agent predictive to start from"),
        ({"init_from": "nowhere"}, "nowhere is not a run"),
    ],
)
def test_incompatible_warm_start_is_rejected(base_run, tmp_path, change, expected_message):
    with pytest.raises(PcmetaError, match=expected_message):
        pcmeta.sweep(tmp_path / "run", **BASE_OPTIONS | {"init_from": base_run.path} | change)
    assert not (tmp_path / "run").exists()


def test_saved_config_reproduces_a_run_after_the_preset_has_changed(
    base_run, tmp_path, run_cli, monkeypatch
):
    monkeypatch.setitem(presets.load_preset_file("fast/common")["settings"], "clip", 0.01)
    assert pcmeta.preset_settings(TASK, "rl2").clip == 0.01
    run_cli("sweep", *format_flags(config=base_run.path / "config.json", out=tmp_path, seeds=1))
    assert Run(tmp_path).summary().equals(base_run.summary()[:1])


def test_flags_override_a_toml_file(tmp_path):
    lines = ['tasks = "tiger"', "seeds = 4", "learning-rate = 0.5", "steps = 2e7", "[grid]"]
    text = "\r\n".join([*lines, "clip = [1, 2]"])
    path = tmp_path / "study.toml"
    path.write_text(text, encoding="utf-8-sig")
    request = SweepRequest.from_options(config=path, seeds=6)
    assert (request.seeds, request.tasks[0].name) == (6, "tiger")
    assert request.settings == {"learning_rate": 0.5, "steps": 20_000_000}
    assert list(request.grid_points) == ["clip=1.0", "clip=2.0"]
    assert SweepRequest.from_options(config=path, clip=3).grid_points is None
    grid_request = SweepRequest.from_options(config=path, grid={"learning_rate": [1, 2]})
    assert "learning_rate" not in grid_request.settings


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("seeds = many", "is not TOML.*line 1"),
        ("sedes = 3", "unknown setting 'sedes'"),
        ('seeds = "3"', "seeds must be an integer"),
        ("tasks = [3]", "a task is a spec"),
        ("preset = [1]", "unknown preset"),
        ("grid = 3", "a grid maps settings"),
    ],
)
def test_invalid_config_file_is_reported_in_one_line(
    tmp_path, get_cli_error, text, expected_message
):
    (tmp_path / "study.toml").write_text(text)
    message = get_cli_error("sweep", "--config", tmp_path / "study.toml", "--out", tmp_path / "run")
    assert re.search(expected_message, message)


def test_run_on_a_pomdp_task_saves_its_arrays(tmp_path, run_cli):
    def make_task(prize):
        arrays = np.stack([np.eye(2)] * 2), np.ones((2, 2, 1)), prize * np.eye(2)[:, :, None, None]
        return pcmeta.pomdp_task(pcmeta.POMDP(*arrays, start=[0.5, 0.5]), horizon=2, name="=prize")

    options = BASE_OPTIONS | {"seeds": 1, "steps": 1}
    pcmeta.sweep(tmp_path / "run", **options | {"tasks": make_task(3.0)})
    assert Run(tmp_path / "run").task("=prize").bayes.value == pytest.approx(3 * (0.5 + 0.95))
    assert pd.read_csv(tmp_path / "run" / "summary.csv").task[0] == "'=prize"
    assert Run(tmp_path / "run").find_task_name(make_task(np.nextafter(3.0, 4))) == "=prize"
    assert Run(tmp_path / "run").find_task_name(make_task(3.01)) is None
    (tmp_path / "trials.csv").write_text("episode,action,reward\na,0,3\n")
    assert "Wrote" in run_cli(
        "replay", tmp_path / "run", tmp_path / "trials.csv", "--out", tmp_path / "out.csv"
    )
