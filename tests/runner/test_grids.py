"""Sweeps over a hyperparameter grid."""

import sys
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import TINY_SETTINGS, Cue, format_flags, read_files

import pcmeta
from pcmeta import PcmetaError
from pcmeta.backend.executors import DeviceExecutor
from pcmeta.backend.sharding import GroupedArray
from pcmeta.config.grid import expand_grid, parse_grid_axes
from pcmeta.runner import rounds, writing
from pcmeta.runner.training_group import TrainingJob, group_by_program
from pcmeta.storage.checkpoints import CheckpointStore

OPTIONS = TINY_SETTINGS | {
    "tasks": "oracle:horizon=3",
    "agents": "rl2",
    "seeds": 2,
    "steps": 4800,
    "latent": 2,
}
AXES = {"value_weight": [0.01, 0.05], "entropy_weight": [0.1, 1]}
LAST_LABEL = "entropy_weight=1.0,value_weight=0.05"


@pytest.fixture(scope="module")
def chunks():
    """The tables that the sweep of `grid` passed to `on_chunk`."""
    return []


@pytest.fixture(scope="module")
def grid(tmp_path_factory, chunks):
    directory = tmp_path_factory.mktemp("grid")
    return pcmeta.sweep(directory, grid=AXES, on_chunk=chunks.append, **OPTIONS)


def test_grid_point_equals_a_separate_sweep(grid, tmp_path):
    separate_run = pcmeta.sweep(tmp_path, value_weight=0.05, entropy_weight=1, **OPTIONS)
    assert grid.runs[LAST_LABEL].curves().equals(separate_run.curves())
    summary = pd.read_csv(grid.path / "summary.csv")
    assert summary.regret.nunique() == 8
    last_point = summary.query("value_weight == 0.05 and entropy_weight == 1")
    assert last_point.regret.tolist() == pytest.approx(separate_run.summary().regret.tolist())


def test_traced_settings_share_a_program_and_static_ones_do_not(grid, tmp_path):
    def get_group_sizes(grid):
        jobs = [
            TrainingJob(run, condition, *run.get_seed_blocks(condition))
            for run in grid.runs.values()
            for condition in run.config.conditions
        ]
        return sorted(map(len, group_by_program(jobs)))

    assert get_group_sizes(grid) == [4]
    mixed_axes = [{"clip": [1, 2]}, {"refresh": 7}]
    assert get_group_sizes(pcmeta.sweep(tmp_path, grid=mixed_axes, **OPTIONS)) == [1, 2]


def test_small_groups_are_spread_over_the_devices(tmp_path, monkeypatch):
    def record_first_device(jobs, executor):
        first_devices.append(executor.workers[0])
        return SimpleNamespace(lower_programs=sys.exit)

    first_devices, devices = [], jax.devices("cpu")[:4]
    monkeypatch.setattr(rounds, "TrainingGroup", record_first_device)
    options = OPTIONS | {"seeds": 1, "grid": {"refresh": [1, 2, 3, 4]}}
    with pytest.raises(SystemExit):
        pcmeta.sweep(tmp_path, executor=DeviceExecutor(tuple(devices)), **options)
    assert first_devices == devices and len(devices) == 4


def test_batched_grid_matches_a_sequential_one_and_keeps_its_state_on_the_device(
    tmp_path, monkeypatch
):
    def record_states(progress, groups):
        states.extend(group.state for group in groups)

    def train_and_record(jobs, executor, on_round):
        train_in_rounds(jobs, executor, record_states)

    states, train_in_rounds = [], rounds.train_in_rounds
    options = OPTIONS | {"steps": 480, "grid": AXES}
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "train_in_rounds", train_and_record)
        executor = DeviceExecutor(tuple(jax.devices()[:1]))
        batched = pcmeta.sweep(tmp_path / "batched", executor=executor, **options)
    leaves = jax.tree.leaves([(state.params, state.opt_state) for state in states])
    assert {type(leaf) for leaf in leaves} == {GroupedArray}
    sequential = pcmeta.sweep(tmp_path / "sequential", **options)
    np.testing.assert_allclose(batched.summary().regret, sequential.summary().regret, rtol=1e-3)


def test_on_chunk_receives_each_row_of_the_curves_once(grid, chunks):
    keys = ["setting", "seed", "updates"]
    received = pd.concat(chunks).sort_values(keys, ignore_index=True)
    assert len(chunks) > 1
    assert received.equals(grid.curves().sort_values(keys, ignore_index=True)[received.columns])


def test_grid_resumes_when_only_some_points_were_saved(grid, tmp_path, monkeypatch):
    save, saved_paths = CheckpointStore.save, []

    def interrupt_after_six_saves(store, *args):
        save(store, *args)
        saved_paths.append(store.path)
        if len(saved_paths) == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(rounds, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(CheckpointStore, "save", interrupt_after_six_saves)
    with pytest.raises(KeyboardInterrupt):
        pcmeta.sweep(tmp_path, grid=AXES, **OPTIONS)
    assert set(pcmeta.Grid(tmp_path).summary().updates) == {0}
    assert pcmeta.sweep(tmp_path, grid=AXES, **OPTIONS).curves().equals(grid.curves())


def test_commands_group_their_results_by_setting(grid, run_cli):
    axes = ["entropy-weight=1,.1", "value_weight=1e-2,0.05"]
    output = run_cli("sweep", *format_flags(**OPTIONS, grid=axes, out=grid.path))
    assert f"| rl2   | {LAST_LABEL} | 3 " in output
    # Fig. 4 is not drawn for this task, so the command computes only the tables of Fig. 3.
    assert LAST_LABEL in run_cli("figures", grid.path, "--fig", 4)
    joined = pd.read_csv(grid.path / "dissimilarity.csv")
    expected = pd.read_csv(grid.path / LAST_LABEL / "dissimilarity.csv")
    assert joined.d_s[joined.setting == LAST_LABEL].tolist() == pytest.approx(expected.d_s.tolist())
    assert (grid.path / "figures" / "settings.png").exists()


def test_grid_is_not_mistaken_for_another_grid_or_for_a_run(grid):
    expected_paths = sorted(grid.path.rglob("*"))
    with pytest.raises(PcmetaError, match="different grid, which has"):
        pcmeta.sweep(grid.path, grid=AXES | {"value_weight": 0.01}, **OPTIONS)
    with pytest.raises(PcmetaError, match="seeds is 2, not 1"):
        pcmeta.sweep(grid.path, grid=AXES, **OPTIONS | {"seeds": 1})
    with pytest.raises(PcmetaError, match="not a run"):
        pcmeta.sweep(grid.path, **OPTIONS)
    with pytest.raises(PcmetaError, match="not a grid"):
        pcmeta.sweep(grid.runs[LAST_LABEL].path, grid=AXES, **OPTIONS)
    with pytest.raises(PcmetaError, match="is a grid; name the run"):
        pcmeta.Run(grid.path)
    assert sorted(grid.path.rglob("*")) == expected_paths


def test_axes_expand_to_a_limited_number_of_labelled_points():
    axes = parse_grid_axes(["cell=rnn,gru", "end-to-end=TRUE"])
    assert expand_grid([{}, axes], {}) == {
        "base": {},
        "cell=rnn,end_to_end=True": {"cell": "rnn", "end_to_end": True},
        "cell=gru,end_to_end=True": {"cell": "gru", "end_to_end": True},
    }
    with pytest.raises(PcmetaError, match="at most 200 settings, not 1,000,000"):
        expand_grid({"hidden": range(1, 1001), "latent": range(1, 1001)}, {})


def test_grid_on_a_task_without_a_reference_is_plotted_by_return(tmp_path):
    options = OPTIONS | {"tasks": pcmeta.custom_task(Cue()), "seeds": 1, "steps": 1}
    grid = pcmeta.sweep(tmp_path, grid={"clip": [1, 2]}, **options)
    assert grid.table(pcmeta.compare_run).equals(grid.summary())
    assert [path.name for path in pcmeta.make_figures(grid, []).figures] == ["settings.png"]


def test_grid_gains_points_and_lists_them_only_when_they_are_trained(grid, tmp_path, monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    old_grid = pcmeta.sweep(tmp_path, grid=AXES | {"value_weight": 0.05}, **OPTIONS)
    summary, old_files = old_grid.summary(), read_files(tmp_path / LAST_LABEL)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing, "finalize_sweep", raise_interrupt)
        pcmeta.sweep(tmp_path, grid=AXES, **OPTIONS)
    assert pcmeta.Grid(tmp_path).summary().equals(summary)

    pcmeta.sweep(tmp_path, grid=AXES, **OPTIONS)
    assert pcmeta.Grid(tmp_path).summary().equals(grid.summary())
    assert (tmp_path / "curves.csv").read_text() == (grid.path / "curves.csv").read_text()
    assert read_files(tmp_path / LAST_LABEL) == old_files


def test_grid_grows_and_the_old_command_rolls_back_an_unfinished_growth(grid, tmp_path):
    def interrupt_after_first_round(progress):
        if progress.fraction:
            raise KeyboardInterrupt

    summary = pcmeta.sweep(tmp_path, grid=AXES, **OPTIONS | {"seeds": 1}).summary()
    original_files = read_files(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        pcmeta.sweep(tmp_path, grid=AXES, on_progress=interrupt_after_first_round, **OPTIONS)
    assert original_files.items() < read_files(tmp_path).items()
    assert pcmeta.Grid(tmp_path).summary().equals(summary)
    pcmeta.sweep(tmp_path, grid=AXES, **OPTIONS | {"seeds": 1})
    assert read_files(tmp_path) == original_files
    pcmeta.sweep(tmp_path, grid=AXES, **OPTIONS)
    assert (tmp_path / "curves.csv").read_text() == (grid.path / "curves.csv").read_text()
