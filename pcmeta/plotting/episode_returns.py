"""The return in each episode of the tasks that have several."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from pcmeta.plotting.agent_styles import assign_agent_colors, format_agent_name
from pcmeta.plotting.captions import Caption
from pcmeta.plotting.colors import GREY
from pcmeta.plotting.legends import FigureLegend
from pcmeta.plotting.panels import add_panel_grid, add_subfigure_rows
from pcmeta.plotting.quartile_lines import QUARTILES, describe_seed_statistics
from pcmeta.plotting.text_layout import measure_extra_height, wrap_text
from pcmeta.plotting.theme import TITLE_SIZE, save_figure, with_theme

_PANEL_WIDTH, _PANEL_HEIGHT = 3.6, 2.6
_TITLE_WIDTH = 2.8
_MAX_PANELS_PER_ROW = 3
# Thin and on top, because other lines may coincide with them.
_BASELINE_STYLES: dict[str, dict[str, Any]] = {
    "bayes": {"ls": "--", "lw": 1, "zorder": 3},
    "posterior sampling": {"ls": ":", "zorder": 3, "color": GREY, "label": "Posterior sampling"},
}


@with_theme
def draw_episode_returns(table: pd.DataFrame, stem: Path) -> None:
    """Draw a panel for each task, with each agent's median and quartiles over seeds.

    Args:
        table: The rows of episode_returns.csv.
        stem: The output path without a suffix.
    """
    by_task = table.groupby("task", sort=False)
    panels_per_row = min(len(by_task), _MAX_PANELS_PER_ROW)
    width = _PANEL_WIDTH * panels_per_row
    titles = [wrap_text(task, _TITLE_WIDTH, TITLE_SIZE) for task, _ in by_task]
    row_count = math.ceil(len(by_task) / panels_per_row)
    height = row_count * (_PANEL_HEIGHT + measure_extra_height(titles))
    colors = assign_agent_colors(table.agent.unique())
    styles = {agent: _get_line_style(agent, color) for agent, color in colors.items()}
    handles = [Line2D([], [], **style) for style in styles.values()]
    legend = FigureLegend.from_handles(width, handles)
    caption = Caption.from_sentences(
        width,
        "The undiscounted return in each episode with the same hidden task.",
        f"{describe_seed_statistics(table)}.",
    )

    figure = Figure((width, height + legend.height + caption.height))
    (subfigure,) = add_subfigure_rows(figure, [1])
    panels = add_panel_grid(subfigure, len(by_task), panels_per_row)
    for axes, title, (_, rows) in zip(panels, titles, by_task, strict=True):
        _plot_task_returns(axes, rows, styles)
        axes.set_title(title)
    legend.add_to(subfigure)
    caption.add_to(figure)
    save_figure(figure, stem)


def _plot_task_returns(axes: Axes, rows: pd.DataFrame, styles: dict[str, dict[str, Any]]) -> None:
    for agent, agent_rows in rows.groupby("agent", sort=False):
        quartiles = agent_rows.groupby("episode").total_return.quantile(QUARTILES).unstack()
        low, median, high = quartiles.to_numpy().T
        axes.plot(quartiles.index, median, **styles[agent])
        axes.fill_between(quartiles.index, low, high, color=styles[agent]["color"], alpha=0.2, lw=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Episode", ylabel="Return")


def _get_line_style(agent: str, color: Any) -> dict[str, Any]:
    style = {"color": color, "label": wrap_text(format_agent_name(agent)), "marker": "."}
    return style | _BASELINE_STYLES.get(agent, {})
