"""The public drawing functions, on valid and invalid tables."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from synthetic import CUSTOM_LOSS, SPECIAL_CHARACTER_NAME, StubRun, get_first_kinds

from pcmeta import PcmetaError, Run, draw_curves, draw_diagnostics, draw_settings, evaluate_run
from pcmeta.plotting.agent_styles import assign_agent_colors

SAVED_RUN = Path(__file__).parents[1] / "data" / "run-v1"
TRAINING_TASK, TEST_TASK = "tiger:horizon=3", "tiger:horizon=3,accuracy=0.95"


@pytest.fixture(scope="module")
def curves():
    return Run(SAVED_RUN).curves()


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def test_evaluation_table_has_its_tasks_on_the_y_axis(saved_figures):
    draw_settings(evaluate_run(SAVED_RUN, TEST_TASK), "unused")
    (subfigure,) = saved_figures[0].subfigs
    assert subfigure.get_suptitle() == f"Trained on {TRAINING_TASK}"
    assert [axes.get_title() for axes in subfigure.axes] == ["Score", "Regret"]
    assert get_texts(subfigure.axes[0].get_yticklabels()) == [TEST_TASK]
    legend_labels = set(get_texts(subfigure.legends[0].get_texts()))
    assert {"RL²", "Bayes agent", "Old Bayes agent"} < legend_labels


def test_custom_agents_keep_their_names(curves, saved_figures):
    table = pd.concat(curves.assign(agent=name) for name in ("rl2", "mine", "yours"))
    draw_settings(table, "unused", "return")
    legend = saved_figures[0].subfigs[0].legends[0]
    assert get_texts(legend.get_texts())[:3] == ["RL²", "mine", "yours"]


@pytest.mark.parametrize("extra_columns", [{}, {"setting": "a"}])
def test_curves_of_custom_agents_are_saved(curves, tmp_path, extra_columns):
    table = pd.concat(curves.assign(agent=name) for name in ("rl2", "mine", "yours"))
    draw_curves(table.assign(**extra_columns), tmp_path / "curves")
    assert {path.name for path in tmp_path.iterdir()} == {"curves.png", "curves.pdf"}


def test_infinite_values_count_in_the_median_and_are_drawn_at_the_edge(saved_figures):
    steps = [1, 2, 3, 4, np.inf, np.inf, np.inf]
    draw_settings(pd.DataFrame({"task": "t", "agent": "rl2", "steps": steps}), "unused", "steps")
    (axes,) = saved_figures[0].axes
    _, right_edge = axes.get_xlim()
    x_by_marker = {line.get_marker(): list(line.get_xdata()) for line in axes.lines}
    assert x_by_marker == {"None": [1, right_edge], "o": [4], ">": [right_edge]}


@pytest.mark.parametrize("extra_columns", [{}, {"setting": "a"}])
def test_regret_legend_lists_the_upper_bound(curves, saved_figures, extra_columns):
    bounds = {"regret_upper": curves.regret + 1, "score_lower": curves.score - 0.1}
    draw_curves(curves.assign(reference="bounded", **bounds, **extra_columns), "unused")
    labels = get_texts(saved_figures[0].axes[1].get_legend().get_texts())
    assert labels.count("Regret, at most") == 1
    assert [label for label in labels if "at least" in label] in ([], ["Score, at least"])


@pytest.mark.parametrize("draw_figure", [draw_curves, draw_diagnostics])
def test_agent_keeps_its_color_in_panels_that_lack_other_agents(saved_figures, draw_figure):
    table = StubRun(None, get_first_kinds(4), ["a", "b"], seeds=1).curves()
    draw_figure(table[(table.task == "a") | (table.agent != SPECIAL_CHARACTER_NAME)], "unused")
    lines = [line for axes in saved_figures[0].axes for line in axes.lines]
    colors = {to_hex(line.get_color()) for line in lines if line.get_label() == "rl2:cell=lstm"}
    assert colors == {to_hex(assign_agent_colors(get_first_kinds(4))["rl2:cell=lstm"])}


def test_diagnostics_have_a_panel_for_each_column_with_values(saved_figures):
    table = StubRun(None, {"rl2": "rl2", SPECIAL_CHARACTER_NAME: "rl2"}, seeds=3).curves()
    table.loc[table.updates == 10, "policy_loss"] = np.inf
    draw_diagnostics(table.assign(remark="text"), "unused")
    titles = ["Policy loss", "Value loss", "Entropy", "Gradient norm", "Explained variance"]
    panels = saved_figures[0].axes
    assert [axes.get_title().replace(r"\$", "$") for axes in panels] == [*titles, CUSTOM_LOSS]
    median_seed = table.query("agent == 'rl2' and seed == 1")
    expected = median_seed[["env_steps", "value_loss"]].to_numpy()
    assert panels[1].lines[0].get_xydata() == pytest.approx(expected, nan_ok=True)


def test_grid_diagnostics_have_a_line_per_setting(saved_figures):
    table = StubRun(None, get_first_kinds(2), seeds=1).curves()
    grid_table = pd.concat(table.assign(setting=f"hidden={size}") for size in (8, 16))
    draw_diagnostics(grid_table, "unused", ["kl"])
    without_kl, with_kl = saved_figures[0].subfigs
    assert without_kl.get_suptitle() == "bernoulli, RL²"
    assert not without_kl.axes[0].lines
    assert [line.get_label() for line in with_kl.axes[0].lines] == ["hidden=8", "hidden=16"]


@pytest.mark.parametrize("draw_figure", [draw_settings, draw_curves])
@pytest.mark.parametrize(
    ("corrupt_table", "message"),
    [
        (lambda table: [table, table], "takes a DataFrame.* not a list"),
        (lambda table: table.drop(columns="agent"), "needs the column 'agent'; the table has task"),
        (lambda table: table[:0], "no rows"),
        (lambda table: table.assign(task=None), "values in the column 'task'"),
        (lambda table: table.assign(score="high"), "numbers in the column 'score'"),
    ],
)
def test_invalid_table_is_rejected(curves, tmp_path, draw_figure, corrupt_table, message):
    with pytest.raises(PcmetaError, match=message):
        draw_figure(corrupt_table(curves), tmp_path / "figure")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "setting"}, "needs the column 'setting'"),
        ({"by": ["task", "agent"]}, "needs the column"),
        ({"measures": {"scor": "Score"}}, "needs the column 'scor'"),
        ({"measures": {}}, "at least one measure"),
    ],
)
def test_draw_settings_rejects_invalid_columns(curves, tmp_path, options, message):
    with pytest.raises(PcmetaError, match=message):
        draw_settings(curves, tmp_path / "figure", **options)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["kl"], "no diagnostics with values"),
        (["kll"], "needs the column 'kll'"),
        (["status"], "numbers in the column 'status'"),
    ],
)
def test_draw_diagnostics_rejects_invalid_columns(tmp_path, columns, message):
    with pytest.raises(PcmetaError, match=message):
        draw_diagnostics(StubRun(None, get_first_kinds(1)).curves(), tmp_path / "figure", columns)
