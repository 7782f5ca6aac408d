"""`make_figures` and `compare_run`, on a small trained run."""

import shutil

import numpy as np
import pandas as pd
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import TINY_SETTINGS

import pcmeta
from experiments.mean_states import evaluate_mean_states
from pcmeta import PcmetaError
from pcmeta.runner import rounds
from pcmeta.similarity import jobs
from pcmeta.similarity.mappers import MAPPERS
from pcmeta.similarity.mappers.paper import PaperMapper
from pcmeta.storage.outputs import RUN_ENTRIES

TASK = "oracle:horizon=3"
OPTIONS = TINY_SETTINGS | {"tasks": TASK, "seeds": 2, "steps": 4800, "latent": 2, "keep": 2}


@pytest.fixture(scope="module")
def reported_run(tmp_path_factory):
    """A trained run, and the result of `make_figures` on it."""
    run = pcmeta.sweep(tmp_path_factory.mktemp("run"), **OPTIONS)
    return run, pcmeta.make_figures(run.path)


@pytest.fixture
def skip_drawing(monkeypatch):
    monkeypatch.setattr("pcmeta.reports.figures.list_figure_jobs", lambda *args: [])


@pytest.fixture
def computed_candidates(monkeypatch):
    """The candidates whose comparison was computed, and not read from the cache."""
    compare_agents, candidates = jobs.compare_agents, []

    def record_candidates(task, new_candidates, *args):
        candidates.extend(new_candidates)
        return compare_agents(task, new_candidates, *args)

    monkeypatch.setattr(jobs, "compare_agents", record_candidates)
    return candidates


def test_table_has_every_comparison(reported_run):
    run, _ = reported_run
    table = pd.read_csv(run.path / "dissimilarity.csv")
    keys = ["agent", "state", "seed", "stage", "direction", "reference"]
    assert len(table) == len(table.groupby(keys)) == 2**6
    assert table[["d_s", "d_s_raw", "d_o", "d_q", "tv"]].notna().all(axis=None)
    has_d_t = table.groupby(["agent", "state"]).d_t.count() > 0
    assert set(has_d_t.index[has_d_t]) == {("rl2", "paper"), ("predictive", "hidden")}
    assert (table.test_overlap == 1).eq(table.reference == "bayes").all()


def test_report_embeds_its_figures_and_decides_no_claim_on_two_seeds(reported_run):
    run, report = reported_run
    expected_stems = ["fig2", "fig3", "fig3-controls", "fig5", "training", "diagnostics"]
    assert [path.stem for path in report.figures] == expected_stems
    assert all(path.with_suffix(".pdf").read_bytes().startswith(b"%PDF") for path in report.figures)
    page = (run.path / "report.html").read_text("utf-8")
    assert page.count("src=") == page.count('src="data:image/png') == 6
    assert "Left out: Fig. 4" in page
    assert set(report.tables["claims"].verdict) == {"unclear"}


@pytest.mark.usefixtures("skip_drawing")
def test_comparisons_are_computed_on_demand_and_cached_until_the_weights_change(
    reported_run, tmp_path, monkeypatch, run_cli, computed_candidates
):
    def interrupt_training(progress):
        if progress.fraction:
            raise KeyboardInterrupt

    monkeypatch.setattr(rounds, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        pcmeta.sweep(tmp_path, on_progress=interrupt_training, **OPTIONS)
    assert "1 of 100 updates are saved" in run_cli("figures", tmp_path, "--fig", "3")
    assert len(computed_candidates) == 5  # 2 agents at 2 stages, and the floor
    pcmeta.sweep(tmp_path, **OPTIONS)
    run_cli("figures", tmp_path, "--fig", "3", "5")
    assert len(computed_candidates) == 5 + 2  # the trained stage
    run_cli("figures", tmp_path, "--fig", "training")
    assert len(computed_candidates) == 7 + 6  # 3 checkpoints on exploring histories
    run_cli("figures", tmp_path, "--fig", "controls")
    tables = pcmeta.make_figures(tmp_path, [3]).tables
    assert len(computed_candidates) == 13 + 9  # the other states, and the other floor
    _, expected = reported_run
    for name, table in tables.items():
        pd.testing.assert_frame_equal(table, expected.tables[name])


@pytest.mark.usefixtures("skip_drawing")
def test_cache_files_of_another_mapper_or_version_are_ignored(reported_run, tmp_path, monkeypatch):
    run, report = reported_run
    shutil.copytree(run.path, tmp_path, dirs_exist_ok=True)
    (cache_directory,) = (tmp_path / "analysis").iterdir()
    old_version_path = cache_directory / "rl2-trained-paper-exploring.0123456789abcdef.npz"
    np.savez(old_version_path, table="seed,direction,d_s\n0,agent_to_bayes,7\n")
    monkeypatch.setitem(MAPPERS, "paper", PaperMapper(validation_interval=1, max_validations=1))
    paper_tables = pcmeta.make_figures(tmp_path, [3], mapper="paper").tables
    rows = pd.concat([paper_tables["dissimilarity"], paper_tables["floor"]])
    assert set(zip(rows.mapper, rows.mapper_batches, strict=True)) == {("paper", 1)}
    assert paper_tables["over_training"].empty
    fast_table = pcmeta.make_figures(tmp_path, [3]).tables["dissimilarity"]
    pd.testing.assert_frame_equal(fast_table, report.tables["dissimilarity"])


def test_checkpoint_table_joins_each_checkpoint_with_its_learning_curve(reported_run):
    run, report = reported_run
    table = report.tables["over_training"].query("agent == 'rl2' and seed == 1")
    table = table[table.direction == "bayes_to_agent"].set_index("updates")
    assert table.index.tolist() == run.kept(TASK, "rl2") == [0, 25, 100]
    assert table.env_steps.tolist() == [0, 1200, 4800]
    assert table.regret[100] == run.summary().query("agent == 'rl2' and seed == 1").regret.item()
    intermediate_agent = run.agent(TASK, "rl2", 1, updates=25)
    expected = pcmeta.compare_states(run.task(TASK), intermediate_agent, epsilon=0.3, seed=1)
    assert table.d_s[25] == pytest.approx(expected.d_s.iloc[-1])


def test_bayes_to_agent_mapper_matches_the_exact_mean_state_on_oracle(reported_run):
    run, report = reported_run
    expected = evaluate_mean_states(run, TASK).set_index(["agent", "seed"]).d_o
    rows = report.tables["dissimilarity"].query(
        "stage == 'trained' and state == 'paper' and reference == 'bayes'"
        " and direction == 'bayes_to_agent'"
    )
    actual = rows.set_index(["agent", "seed"]).d_o[expected.index]
    assert actual.tolist() == pytest.approx(expected.tolist(), rel=0.01)


def test_all_written_files_are_reserved_run_entries(reported_run):
    run, _ = reported_run
    assert {path.name for path in run.path.iterdir()} <= set(RUN_ENTRIES)


def test_compare_run_returns_the_same_values_with_a_row_per_seed(reported_run):
    run, report = reported_run
    wide = pcmeta.compare_run(run.path).set_index(["agent", "seed"])
    long = report.tables["dissimilarity"].query("stage == 'trained' and state == 'paper'")
    assert len(long) == 4 * len(wide) == 16
    for row in long.itertuples():
        assert wide[f"d_s_{row.direction}_{row.reference}"][row.agent, row.seed] == row.d_s
    assert wide.regret.tolist() == run.summary().regret.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"run": ["a", "b"]}, "run must be a Run, a Grid or the path of either, got list"),
        ({"run": None}, "run must be a Run"),
        ({"run": "a", "mapper": "adam"}, "mapper must be one of fast, paper, not 'adam'"),
        ({"run": "a", "figures": "b"}, "figures must be a list of some of"),
        ({"run": "a", "figures": 3}, "figures must be a list of some of"),
    ],
)
def test_make_figures_rejects_invalid_arguments(arguments, message):
    with pytest.raises(PcmetaError, match=message):
        pcmeta.make_figures(**arguments)
