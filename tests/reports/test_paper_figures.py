"""Figures and the HTML report, on synthetic results with many agents and awkward names."""

import html
import itertools

import numpy as np
import pandas as pd
import pytest
from synthetic import AGENT_KINDS, DIAGNOSTICS, SPECIAL_CHARACTER_NAME, StubRun, get_first_kinds

from pcmeta import draw_curves, draw_diagnostics, draw_settings, make_figures
from pcmeta.plotting.agent_styles import format_agent_name
from pcmeta.reports.paper_figures import (
    write_dissimilarity_figure,
    write_learning_figure,
    write_mapping_figure,
    write_training_figure,
)
from pcmeta.similarity.onsets import tabulate_checkpoints

FIGURE_WRITERS = {
    "curves": lambda run: draw_curves(run.curves(), "unused"),
    "diagnostics": lambda run: draw_diagnostics(run.curves(), "unused", "entropy"),
    "settings": lambda run: draw_settings(run.summary(), "unused"),
    "fig2": lambda run: write_learning_figure(run, run.make_comparison_results(), None),
    "fig3": lambda run: write_dissimilarity_figure(run.make_comparison_results(), None),
}


def normalize_text(text):
    """Undo wrapping and escaping."""
    return text.replace("\n", "").replace(" ", "").replace(r"\$", "$")


def list_label_artists(figure):
    """Return the non-empty titles, legend entries and row labels of `figure`."""
    artists = []
    for container in (figure, *figure.subfigs):
        artists += container.texts
        artists += [text for legend in container.legends for text in legend.get_texts()]
    for axes in figure.axes:
        artists.append(axes.title)
        if axes.yaxis_inverted():
            artists += axes.get_yticklabels()
    return [artist for artist in artists if artist.get_text()]


@pytest.mark.parametrize("figure_name", FIGURE_WRITERS)
def test_ten_agent_names_are_complete_and_do_not_overlap(saved_figures, figure_name):
    FIGURE_WRITERS[figure_name](StubRun(None, AGENT_KINDS, seeds=2))
    (figure,) = saved_figures
    figure.draw_without_rendering()
    boxes = [(label.get_text(), label.get_window_extent()) for label in list_label_artists(figure)]
    for agent in AGENT_KINDS:
        expected = normalize_text(format_agent_name(agent))
        assert any(expected in normalize_text(text) for text, _ in boxes)
    for text, box in boxes:
        assert all(figure.bbox.contains(*corner) for corner in box.corners()), text
    for (text, box), (other_text, other_box) in itertools.combinations(boxes, 2):
        assert not box.overlaps(other_box), (text, other_text)


def test_mapping_rows_have_the_agent_in_their_heading(saved_figures):
    run = StubRun(None, {SPECIAL_CHARACTER_NAME: "rl2"}, seeds=1)
    write_mapping_figure(run, run.make_comparison_results(), "bernoulli", None)
    (figure,) = saved_figures
    figure.draw_without_rendering()
    assert [normalize_text(subfigure.get_suptitle()) for subfigure in figure.subfigs] == [
        normalize_text(f"{SPECIAL_CHARACTER_NAME}, {stage}, seed 0")
        for stage in ("trained", "untrained")
    ]


def test_d_q_replaces_an_uninformative_d_o_in_panels_and_caption(saved_figures):
    run = StubRun(None, get_first_kinds(2), ["plain", "$delayed$"], seeds=1)
    results = run.make_comparison_results()
    for table in (results.table, results.intermediate):
        table.loc[table.task == "$delayed$", "d_o_bound"] = 1e-7
    write_dissimilarity_figure(results, None)
    write_training_figure(tabulate_checkpoints(run, results), None)
    for figure in saved_figures:
        measures = [subfigure.axes[-1].get_ylabel()[:5] for subfigure in figure.subfigs]
        assert measures == ["$D_o$", "$D_q$"]
        assert normalize_text("is blind on $delayed$,") in normalize_text(figure.get_supxlabel())
    assert [axes.texts[-1].get_text() for axes in saved_figures[0].axes] == list("abcdefgh")


@pytest.fixture
def accept_stub_runs(monkeypatch):
    """Make `make_figures` accept a `StubRun`, and write an empty file for each figure."""

    def write_empty_figure(figure, stem):
        stem.parent.mkdir(exist_ok=True)
        stem.with_suffix(".png").touch()

    for module in ("diagnostics", "learning_overview", "state_mappings"):
        monkeypatch.setattr(f"pcmeta.plotting.{module}.save_figure", write_empty_figure)
    monkeypatch.setattr("pcmeta.reports.figures.open_run_or_grid", lambda run: run)
    monkeypatch.setattr("pcmeta.reports.omissions.needs_projection", lambda task, epsilon: False)
    monkeypatch.setattr(
        "pcmeta.reports.figures.compute_comparisons",
        lambda run, *args: run.make_comparison_results(),
    )


@pytest.mark.usefixtures("accept_stub_runs")
def test_report_embeds_the_diagnostics_and_escapes_names(tmp_path):
    run = StubRun(tmp_path, get_first_kinds(3), seeds=2, started_from="runs/first")
    report = make_figures(run, [2, "diagnostics"])
    assert [path.name for path in report.figures] == ["fig2.png", "diagnostics.png"]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<b>" not in page
    assert html.escape(f"{SPECIAL_CHARACTER_NAME} on bernoulli") in page
    assert "<h3>diagnostics</h3>" in page
    assert "the paper's claims for every agent but predictive and rl2." in report.left_out
    assert any("trained weights of runs/first" in note for note in report.left_out)
    regret_tests = pd.read_csv(tmp_path / "welch.csv").query("measure == 'regret'")
    assert regret_tests["second"].tolist() == ["predictive", *[SPECIAL_CHARACTER_NAME] * 2]


@pytest.mark.usefixtures("accept_stub_runs")
def test_diagnostics_are_drawn_only_if_requested_and_recorded(tmp_path):
    run = StubRun(tmp_path, {"a": "rl2", "b": "rl2"}, seeds=1)
    report = make_figures(run, [])
    assert report.figures == []
    expected_note = "the claims about predictive, because the run has no agent of that kind."
    assert expected_note in report.left_out
    curves_without_diagnostics = run.curves().assign(**dict.fromkeys(DIAGNOSTICS, np.nan))
    run.curves = lambda: curves_without_diagnostics
    assert make_figures(run, [5, "diagnostics"]).figures == []
