"""Measures side by side for each grid setting: the seeds, their median, and its interval."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pcmeta.errors import check_input
from pcmeta.plotting.agent_styles import assign_agent_colors, format_agent_name
from pcmeta.plotting.colors import GREY
from pcmeta.plotting.legends import FigureLegend
from pcmeta.plotting.panels import add_subfigure_rows, label_rows, shade_alternate_rows
from pcmeta.plotting.text_layout import (
    add_heading,
    escape_mathtext,
    measure_extra_height,
    measure_text_width,
    wrap_heading,
    wrap_text,
)
from pcmeta.plotting.theme import save_figure, with_theme
from pcmeta.plotting.validation import check_columns
from pcmeta.utils.intervals import MIN_SAMPLE_SIZE, drop_nan, estimate_statistic

_SYMLOG_THRESHOLD = 1e-3  # a log axis is linear below this, so that it can show zeros
_MAX_LEGEND_COLUMNS = 4
_MAX_LABEL_WIDTH = 4


class _SeedStrip(NamedTuple):
    """One agent's values for one setting, plotted along a horizontal line."""

    values: np.ndarray
    y: float
    color: Any


@with_theme
def draw_settings(
    table: pd.DataFrame,
    stem: str | Path,
    measures: Mapping[str, str] | Iterable[str] | None = None,
    by: str | None = None,
) -> None:
    """Draw measures side by side: the seeds, their median and its 95% confidence interval.

    Each task has a row of panels, and each measure a panel. The values of `by` are on the y axis,
    with a marker for each agent. The table of `evaluate_run` has a row for each `trained_on`
    instead, with the tasks on the y axis. Fewer than 6 seeds have no interval. An infinite value,
    as from `steps_to`, counts in the median and is drawn as an arrowhead at the panel's edge.

    Args:
        table: A row per seed, with the columns `task` and `agent`, such as `Run.summary()`,
            `Grid.summary()`, `compare_run` or `evaluate_run` returns.
        stem: The output path without a suffix. `stem`.png and `stem`.pdf are written.
        measures: The columns to draw, or a dictionary from them to their titles. By default score
            and regret, or else the return.
        by: The column whose values are on the y axis. By default `setting`, or the tasks of
            `evaluate_run`'s table, or else `agent`.

    Raises:
        PcmetaError: If the table is empty, or lacks a column.
    """
    check_columns(table, "draw_settings", ["task", "agent"])
    titles = _get_measure_titles(table, measures)
    if by is None:
        by = _get_default_y_column(table)
    check_columns(table, "draw_settings", [by], titles)
    is_transfer = by == "task" and "trained_on" in table
    blocks = table.groupby("trained_on" if is_transfer else "task", sort=False)
    colors = assign_agent_colors(table.agent.dropna().unique())
    labels = {value: wrap_text(value, _MAX_LABEL_WIDTH) for value in table[by].dropna().unique()}
    # Each agent has its own offset within a row, unless the rows are themselves many agents.
    offset_agents = list(colors) if by != "agent" or len(colors) <= 2 else []

    label_width = max(map(measure_text_width, labels.values()))
    width = max(0.5 + label_width + 2.1 * len(titles), 6.5)
    label_height = 0.18 + measure_extra_height(list(labels.values()))
    row_height = max(0.09 * (1 + len(offset_agents)), label_height)
    heights = [0.8 + row_height * rows[by].nunique() for _, rows in blocks]
    has_infinity = table[list(titles)].isin([np.inf, -np.inf]).to_numpy().any()
    handles = _make_legend_handles(colors, has_infinity)
    legend = FigureLegend.from_handles(width, handles, _MAX_LEGEND_COLUMNS)
    heights[-1] += legend.height

    figure = Figure(figsize=(width, 0.1 + sum(heights)))
    for subfigure, (task, rows) in zip(add_subfigure_rows(figure, heights), blocks, strict=True):
        add_heading(subfigure, wrap_heading(f"Trained on {task}" if is_transfer else task, width))
        panels = subfigure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
        y_values = list(rows[by].dropna().unique())
        for axes, (measure, title) in zip(panels, titles.items(), strict=True):
            strips = [
                _SeedStrip(
                    values=drop_nan(values),
                    y=y_values.index(y_value) + _get_y_offset(agent, offset_agents),
                    color=colors[agent],
                )
                for (y_value, agent), values in rows.groupby([by, "agent"])[measure]
            ]
            _plot_strips(axes, strips)
            shade_alternate_rows(axes, len(y_values))
            axes.set_title(title)
        label_rows(panels[0], [labels[value] for value in y_values])
    legend.add_to(figure.subfigs[-1])
    save_figure(figure, Path(stem))


def _get_default_y_column(table: pd.DataFrame) -> str:
    if "setting" in table:
        return "setting"
    return "task" if "trained_on" in table else "agent"


def _get_measure_titles(
    table: pd.DataFrame, measures: Mapping[str, str] | Iterable[str] | None
) -> Mapping[str, str]:
    """Convert the argument `measures` to a mapping from columns to titles."""
    if measures is None:
        available = [name for name in ("score", "regret") if name in table and table[name].count()]
        measures = available or ["return"]
    if isinstance(measures, str) or not isinstance(measures, Iterable):
        measures = [measures]
    if not isinstance(measures, Mapping):
        measures = {name: escape_mathtext(name).replace("_", " ").capitalize() for name in measures}
    check_input(measures, "draw_settings needs at least one measure, but measures is empty")
    return measures


def _get_y_offset(agent: Any, offset_agents: list) -> float:
    if not offset_agents:
        return 0.0
    return 0.7 * ((offset_agents.index(agent) + 0.5) / len(offset_agents) - 0.5)


def _make_legend_handles(colors: dict, has_infinity: bool) -> list[Line2D]:
    handles = [
        Line2D([], [], color=color, marker="o", label=wrap_text(format_agent_name(agent)))
        for agent, color in colors.items()
    ]
    if has_infinity:
        label = "infinite, or not reached"
        handles.append(Line2D([], [], color=GREY, ls="", marker=">", label=label))
    label = f"seeds, median and 95% interval (n ≥ {MIN_SAMPLE_SIZE})"
    return [*handles, Line2D([], [], ls="", label=label)]


def _plot_strips(axes: Axes, strips: list[_SeedStrip]) -> None:
    for values, y, color in strips:
        axes.scatter(values, np.full(len(values), y), s=5, color=color, alpha=0.35, lw=0)
    low, high = axes.dataLim.intervalx
    if high > 30 * max(low, _SYMLOG_THRESHOLD) and low > -_SYMLOG_THRESHOLD:
        axes.set_xscale("symlog", linthresh=_SYMLOG_THRESHOLD, linscale=0.5)
    else:
        axes.locator_params("x", nbins=4)
    axes.set_xlim(axes.get_xlim())  # ends autoscaling, so that infinities stay at the edges
    for strip in strips:
        _plot_median(axes, strip)


def _plot_median(axes: Axes, strip: _SeedStrip) -> None:
    """Plot the median of `strip` and its interval, with infinities at the limits of `axes`."""
    values, y, color = strip
    x_limits = axes.get_xlim()
    median, low, high = np.clip(estimate_statistic(values, np.median), *x_limits)
    axes.plot([low, high], [y, y], color=color, lw=1.5)
    axes.plot(median, y, "o", color=color, ms=3.5)
    for infinity, x, marker in zip((-np.inf, np.inf), x_limits, "<>", strict=True):
        if infinity in values:
            axes.plot(x, y, marker, color=color, ms=5, clip_on=False)
