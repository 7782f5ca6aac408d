"""The score of extracted controllers against their number of nodes."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pcmeta.plotting.agent_styles import format_agent_name
from pcmeta.plotting.captions import Caption
from pcmeta.plotting.legends import FigureLegend
from pcmeta.plotting.panels import add_panel_grid, add_subfigure_rows
from pcmeta.plotting.quartile_lines import QUARTILES, describe_seed_statistics
from pcmeta.plotting.text_layout import measure_extra_height, wrap_text
from pcmeta.plotting.theme import TITLE_SIZE, save_figure, with_theme

_PANEL_WIDTH, _PANEL_HEIGHT = 3.0, 2.4
_MAX_PANELS_PER_ROW = 4


@with_theme
def draw_controller_sizes(sizes: pd.DataFrame, colors: dict[str, Any], stem: Path) -> None:
    """Draw a panel for each task, with each agent's median and quartiles over seeds.

    Args:
        sizes: The rows of machine_sizes.csv.
        colors: The colour of each agent.
        stem: The output path without a suffix.
    """
    by_task = sizes.groupby("task", sort=False)
    panels_per_row = min(len(by_task), _MAX_PANELS_PER_ROW)
    width = _PANEL_WIDTH * panels_per_row
    titles = [wrap_text(task, 2.4, TITLE_SIZE) for task, _ in by_task]
    row_count = math.ceil(len(by_task) / panels_per_row)
    height = row_count * (_PANEL_HEIGHT + measure_extra_height(titles))
    handles = [Line2D([], [], **_get_line_style(agent, colors)) for agent in sizes.agent.unique()]
    legend = FigureLegend.from_handles(width, handles)
    sentences = [
        "The score of the controller that best reproduces each agent with at most that many nodes."
    ]
    if sizes.score.isna().any():
        sentences.append("A task with no Bayes reference shows its value.")
    caption = Caption.from_sentences(width, *sentences, f"{describe_seed_statistics(sizes)}.")

    figure = Figure((width, height + legend.height + caption.height))
    (subfigure,) = add_subfigure_rows(figure, [1])
    panels = add_panel_grid(subfigure, len(by_task), panels_per_row)
    for axes, title, (_, rows) in zip(panels, titles, by_task, strict=True):
        _plot_task_sizes(axes, rows, colors)
        axes.set_title(title)
    legend.add_to(subfigure)
    caption.add_to(figure)
    save_figure(figure, stem)


def _plot_task_sizes(axes: Axes, rows: pd.DataFrame, colors: dict[str, Any]) -> None:
    measure = "score" if rows.score.count() else "value"
    node_limits = np.arange(1, max(rows.nodes.max(), 2) + 1)
    for agent, agent_rows in rows.groupby("agent", sort=False):
        by_seed = agent_rows.pivot(index="nodes", columns="seed", values=measure)
        by_seed = by_seed.reindex(node_limits).ffill()  # the largest controller within each limit
        low, median, high = by_seed.quantile(QUARTILES, axis=1).to_numpy()
        axes.step(node_limits, median, where="post", **_get_line_style(agent, colors))
        axes.fill_between(node_limits, low, high, step="post", color=colors[agent], alpha=0.2, lw=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Nodes, at most", ylabel=measure.capitalize())


def _get_line_style(agent: str, colors: dict[str, Any]) -> dict[str, Any]:
    style = {"color": colors[agent], "label": wrap_text(format_agent_name(agent))}
    if agent == "bayes":  # thin and on top, because other lines may coincide with it
        style |= {"ls": "--", "lw": 1, "zorder": 3}
    return style
