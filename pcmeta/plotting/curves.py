"""Learning curves: score, return and regret over training."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pcmeta.plotting.agent_styles import are_builtin_agents
from pcmeta.plotting.colors import GREY
from pcmeta.plotting.legends import FigureLegend
from pcmeta.plotting.panels import mark_panel_empty, use_log_scale
from pcmeta.plotting.quartile_lines import BoundColumn, QuartileLines, describe_seed_statistics
from pcmeta.plotting.text_layout import escape_mathtext, measure_extra_height, wrap_text
from pcmeta.plotting.theme import TITLE_SIZE, save_figure, with_theme
from pcmeta.plotting.validation import check_columns

# The display name of each value of the column `reference`.
REFERENCE_NAMES = {
    "optimal": "Bayes-optimal",
    "bounded": "Bayes, lower bound",
    "not optimal": "Reference (not optimal)",
}
_BOUND_COLUMNS = {
    "regret": BoundColumn("regret_upper", "Regret, at most"),
    "score": BoundColumn("score_lower", "Score, at least"),
}
_MAX_LEGEND_SETTINGS = 12
_MAX_OPEN_LOOP_SCORE = 0.9999  # a line above this would coincide with the reference's


@with_theme
def draw_curves(curves: pd.DataFrame, stem: str | Path, note: str = "") -> None:
    """Draw score and regret over training, as medians and quartiles over seeds.

    Each task has a row, with a line for each agent. If the table has a `setting` column, each task
    and agent has a row, with a line per setting. A task with no Bayes reference shows its return.

    Args:
        curves: A table such as `Run.curves()` or `Grid.curves()` returns.
        stem: The output path without a suffix. `stem`.png and `stem`.pdf are written.
        note: Text to append to the figure's title.

    Raises:
        PcmetaError: If the table is empty, or lacks a column.
    """
    _check_curve_columns(curves)
    lines = QuartileLines.from_curves(curves)
    is_grid = lines.group_column == "setting"
    width = 9.5 if is_grid else 7
    blocks = [
        (wrap_text(title, 6, TITLE_SIZE), rows) for title, rows in lines.split_into_blocks(curves)
    ]
    legend = make_shared_legend(lines, width)
    panels_height = sum(2.4 + measure_extra_height([title]) for title, _ in blocks)
    figure = Figure(figsize=(width, 0.3 + panels_height + (legend.height if legend else 0)))

    panels = figure.subplots(len(blocks), 2, squeeze=False)
    for (return_axes, regret_axes), (title, rows) in zip(panels, blocks, strict=True):
        column = "score" if rows.score.notna().any() else "return"
        plot_curves(return_axes, lines, rows, column, column.capitalize())
        plot_regret(regret_axes, lines, rows)
        return_axes.set_title(title, loc="left")
        if is_grid:
            _add_settings_legend(return_axes, regret_axes)
        else:
            add_panel_legends(return_axes, regret_axes, include_agents=legend is None)
    if legend:
        legend.add_to(figure)
    title = describe_seed_statistics(curves)
    figure.suptitle(f"{title}, {escape_mathtext(note)}" if note else title)
    save_figure(figure, Path(stem))


def plot_curves(
    axes: Axes, lines: QuartileLines, curves: pd.DataFrame, column: str, label: str
) -> None:
    """Plot one task's learning curves, with the levels of its reference and open-loop policies.

    Args:
        axes: The panel to draw into.
        lines: The grouping and the colours of the lines.
        curves: The task's rows.
        column: `score`, `return`, `regret` (on a log axis), or `relative`, which is the return as
            a fraction of the Bayes return.
        label: The label of the y axis.
    """
    reference = curves.reference.iloc[0]
    lines.plot_measure(
        axes, curves, column, _BOUND_COLUMNS.get(column) if reference == "bounded" else None
    )
    if column in ("score", "relative"):
        axes.axhline(1, color=GREY, linestyle=":", lw=1, label=REFERENCE_NAMES.get(reference))
    elif column == "regret" and (curves.regret > 0).any():
        use_log_scale(axes)
    _plot_open_loop_level(axes, curves, column)
    axes.set_ylabel(label)


def plot_regret(axes: Axes, lines: QuartileLines, curves: pd.DataFrame) -> None:
    """Plot the regret in one task's `curves` with `lines`, or mark `axes` empty if it has none."""
    if curves.regret.notna().any():
        plot_curves(axes, lines, curves, "regret", "Regret")
    else:
        mark_panel_empty(axes, "Regret")


def make_shared_legend(lines: QuartileLines, width: float) -> FigureLegend | None:
    """Return a legend of at most `width` inches, if the agents of `lines` may not fit a panel."""
    if lines.group_column == "setting" or are_builtin_agents(lines.colors):
        return None
    return FigureLegend.from_handles(width, lines.make_legend_handles())


def add_panel_legends(return_axes: Axes, regret_axes: Axes, include_agents: bool) -> None:
    """Add legends for the bounds and reference levels inside one task's two panels.

    Args:
        return_axes: The panel of the score or the return.
        regret_axes: The panel of the regret.
        include_agents: Whether the legend in `return_axes` also lists the agents.
    """
    for axes in (return_axes, regret_axes):
        handles = _make_guide_handles(axes)
        if include_agents and axes is return_axes:
            axes.legend(handles=[*_get_solid_lines(axes), *handles], loc="best")
        elif handles:
            axes.legend(handles=handles, loc="best")


def _check_curve_columns(curves: pd.DataFrame) -> None:
    check_columns(
        curves,
        "draw_curves",
        label_columns=["task", "agent", "seed", "reference"],
        numeric_columns=["updates", "env_steps", "return", "score", "regret"],
    )
    if (curves.reference == "bounded").any():
        bound_columns = [bound.column for bound in _BOUND_COLUMNS.values()]
        check_columns(curves, "draw_curves", numeric_columns=bound_columns)


def _plot_open_loop_level(axes: Axes, curves: pd.DataFrame, column: str) -> None:
    """Plot the level of the best open-loop ("blind") policy, unless it is unknown or optimal."""
    if "blind_score" not in curves or not curves.blind_score.max() < _MAX_OPEN_LOOP_SCORE:
        return
    open_loop_return = curves.blind_return.max()
    bayes_return = (curves["return"] + curves.regret).max()
    levels = {
        "score": curves.blind_score.max(),
        "return": open_loop_return,
        "regret": bayes_return - open_loop_return,
    }
    level = open_loop_return / bayes_return if column == "relative" else levels[column]
    # A leading underscore keeps it out of the regret's legend. The adjacent panel lists it.
    label = "_blind" if column == "regret" else "Best blind found"
    axes.axhline(level, color=GREY, linestyle="-.", lw=1, label=label)


def _get_solid_lines(axes: Axes) -> list[Line2D]:
    """Return the lines of agents or settings. Those of bounds and references are not solid."""
    return [line for line in axes.lines if line.get_linestyle() == "-"]


def _make_guide_handles(axes: Axes) -> list[Line2D]:
    """Return one grey legend handle for each kind of labelled bound or reference line in `axes`."""
    styles = {str(line.get_label()): line.get_linestyle() for line in axes.lines}
    return [
        Line2D([], [], color=GREY, ls=style, lw=1, label=label)
        for label, style in styles.items()
        if style != "-" and not label.startswith("_")
    ]


def _add_settings_legend(return_axes: Axes, regret_axes: Axes) -> None:
    """Add one legend for both panels, to the right of `regret_axes`."""
    handles = _get_solid_lines(return_axes)[:_MAX_LEGEND_SETTINGS]
    handles += _make_guide_handles(return_axes) + _make_guide_handles(regret_axes)
    regret_axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1))
