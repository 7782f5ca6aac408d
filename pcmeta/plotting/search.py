"""A hyperparameter search: the candidates' returns over training, and against each setting."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from pcmeta.config.settings import SETTING_FIELDS
from pcmeta.plotting.agent_styles import format_agent_name
from pcmeta.plotting.colors import BLUE, RED
from pcmeta.plotting.legends import FigureLegend
from pcmeta.plotting.panels import add_panel_grid, add_subfigure_rows
from pcmeta.plotting.text_layout import add_heading, measure_extra_height, wrap_heading
from pcmeta.plotting.theme import save_figure, with_theme

_WIDTH, _PANEL_HEIGHT, _HEADING_HEIGHT = 8, 1.6, 0.3  # inches
_COLUMN_COUNT = 4
_MIN_LOG_SCALE_RATIO = 4  # of the largest to the smallest value on an axis


class _Series(NamedTuple):
    """The candidates that the pandas expression `query` selects, and their line `style`."""

    query: str
    style: dict[str, Any]


# Later series are drawn on top.
_SERIES = {
    "stopped early (last return)": _Series(
        "seeds == 0", {"color": "0.65", "marker": "o", "mfc": "none", "ms": 3}
    ),
    "complete (mean over seeds)": _Series("seeds > 0", {"color": BLUE, "marker": "o", "ms": 3}),
    "preset": _Series("is_preset", {"color": "black", "marker": "s", "ms": 4}),
    "winner": _Series("is_winner", {"color": RED, "marker": "*", "ms": 7}),
}


@with_theme
def draw_search(candidates: pd.DataFrame, rung_columns: Mapping[str, float], stem: Path) -> None:
    """Draw a block of panels for each task and agent of a search.

    Args:
        candidates: The table of candidates.csv.
        rung_columns: The columns of the returns during training, with their fractions of it.
        stem: The output path without a suffix. `stem`.png and `stem`.pdf are written.
    """
    blocks = {
        wrap_heading(f"{format_agent_name(agent)} on {task}", _WIDTH): rows
        for (task, agent), rows in candidates.groupby(["task", "agent"], sort=False)
    }
    handles = [Line2D([], [], ls="", label=label, **style) for label, (_, style) in _SERIES.items()]
    legend = FigureLegend.from_handles(_WIDTH, handles)
    heights = [_measure_block_height(heading, rows) for heading, rows in blocks.items()]
    heights[-1] += legend.height
    figure = Figure(figsize=(_WIDTH, sum(heights)))
    subfigures = add_subfigure_rows(figure, heights)
    for subfigure, (heading, rows) in zip(subfigures, blocks.items(), strict=True):
        add_heading(subfigure, heading)
        names = _list_searched_settings(rows)
        rung_axes, *setting_panels = add_panel_grid(subfigure, 1 + len(names), _COLUMN_COUNT)
        _plot_rungs(rung_axes, rows, rung_columns)
        last_returns = rows[[*rung_columns, "return"]].ffill(axis=1)["return"]
        for axes, name in zip(setting_panels, names, strict=True):
            axes.sharey(rung_axes)
            _plot_setting(axes, rows.assign(last_return=last_returns), name)
        for axes in subfigure.axes[::_COLUMN_COUNT]:
            axes.set_ylabel("Return")
    legend.add_to(subfigures[-1])
    save_figure(figure, stem)


def _list_searched_settings(rows: pd.DataFrame) -> list[str]:
    return [name for name in rows.columns if name in SETTING_FIELDS and rows[name].count()]


def _measure_block_height(heading: str, rows: pd.DataFrame) -> float:
    row_count = math.ceil((1 + len(_list_searched_settings(rows))) / _COLUMN_COUNT)
    return _HEADING_HEIGHT + measure_extra_height([heading]) + _PANEL_HEIGHT * row_count


def _split_into_series(rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    for query, style in _SERIES.values():
        yield rows.query(query), style


def _plot_rungs(axes: Axes, rows: pd.DataFrame, rung_columns: Mapping[str, float]) -> None:
    fractions = list(rung_columns.values())
    for selected, style in _split_into_series(rows):
        axes.plot(fractions, selected[list(rung_columns)].to_numpy().T, lw=0.7, **style)
    axes.set_xticks(fractions)
    axes.set_xlabel("Fraction of training")


def _plot_setting(axes: Axes, rows: pd.DataFrame, name: str) -> None:
    for selected, style in _split_into_series(rows):
        axes.plot(selected[name], selected.last_return, ls="", **style)
    axes.set_xlabel(name)
    low, high = rows[name].min(), rows[name].max()
    if 0 < _MIN_LOG_SCALE_RATIO * low <= high:
        axes.set_xscale("log")
        if high < 100 * low:  # powers of ten alone would be too few
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
