"""Training diagnostics: the losses, the gradient norm and the critic's explained variance."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy
from pandas.api.types import is_numeric_dtype

from pcmeta.errors import check_input
from pcmeta.plotting.captions import Caption
from pcmeta.plotting.legends import FigureLegend
from pcmeta.plotting.panels import (
    add_panel_grid,
    add_subfigure_rows,
    mark_panel_empty,
    use_log_scale,
)
from pcmeta.plotting.quartile_lines import QuartileLines, describe_seed_statistics
from pcmeta.plotting.text_layout import add_heading, measure_extra_height, wrap_heading, wrap_text
from pcmeta.plotting.theme import TITLE_SIZE, save_figure, with_theme
from pcmeta.plotting.validation import check_columns

_TITLES = {
    "policy_loss": "Policy loss",
    "value_loss": "Value loss",
    "entropy": "Entropy",
    "model_loss": "Model loss",
    "kl": "KL",
    "gradient_norm": "Gradient norm",
    "explained_variance": "Explained variance",
}
_MAX_PANELS_PER_ROW = 4
_PANEL_WIDTH, _PANEL_HEIGHT = 2.6, 2.0
_X_LABEL_OFFSET = 19  # points below the axis
_MIN_LOG_SCALE_RATIO = 30  # positive values that span more than this factor get a log axis


class _DiagnosticsBlock(NamedTuple):
    heading: str
    curves: pd.DataFrame
    columns: list[str]  # those that have values in `curves`


@with_theme
def draw_diagnostics(
    curves: pd.DataFrame, stem: str | Path, columns: Iterable[str] | None = None
) -> None:
    """Draw the losses and other diagnostics over training, as medians and quartiles over seeds.

    Each task has a block, with a panel for each column that has values and a line for each agent.
    If the table has a `setting` column, each task and agent has a block, with a line per setting.

    Args:
        curves: A table such as `Run.curves()` or `Grid.curves()` returns.
        stem: The output path without a suffix. `stem`.png and `stem`.pdf are written.
        columns: The columns to draw. By default `policy_loss`, `value_loss`, `entropy`,
            `model_loss`, `kl`, `gradient_norm`, `explained_variance`, and the numeric columns
            after them, which are custom losses.

    Raises:
        PcmetaError: If a column is missing, or none of `columns` has a finite value.
    """
    check_columns(curves, "draw_diagnostics", ["task", "agent", "seed"], ["updates", "env_steps"])
    columns = select_diagnostic_columns(curves, columns)
    check_input(
        columns,
        "draw_diagnostics found no diagnostics with values; "
        "at least one of columns must have a finite value in curves",
    )
    curves = curves.replace({column: [np.inf, -np.inf] for column in columns}, np.nan)

    lines = QuartileLines.from_curves(curves)
    panels_per_row = min(len(columns), _MAX_PANELS_PER_ROW)
    width = max(_PANEL_WIDTH * panels_per_row, 5)
    titles = {
        column: wrap_text(_TITLES.get(column, column), _PANEL_WIDTH - 0.6, TITLE_SIZE)
        for column in columns
    }
    row_height = _PANEL_HEIGHT + measure_extra_height(list(titles.values()))
    blocks, heights = [], []
    for title, rows in lines.split_into_blocks(curves):
        block_columns = select_diagnostic_columns(rows, columns)
        heading = wrap_heading(title, width)
        row_count = max(math.ceil(len(block_columns) / panels_per_row), 0.5)  # half if it is empty
        blocks.append(_DiagnosticsBlock(heading, rows, block_columns))
        heights.append(0.2 + measure_extra_height([heading]) + row_height * row_count)
    legend = FigureLegend.from_handles(width, lines.make_legend_handles())
    heights[-1] += legend.height
    caption = Caption.from_sentences(
        width, "Diagnostics over training.", f"{describe_seed_statistics(curves)}."
    )

    figure = Figure(figsize=(width, sum(heights) + caption.height))
    for subfigure, block in zip(add_subfigure_rows(figure, heights), blocks, strict=True):
        add_heading(subfigure, block.heading)
        if not block.columns:
            mark_panel_empty(subfigure.subplots(), "")
            continue
        panels = add_panel_grid(subfigure, len(block.columns), panels_per_row)
        for axes, column in zip(panels, block.columns, strict=True):
            lines.plot_measure(axes, block.curves, column)
            _label_panel(axes, titles[column])
            _set_y_scale(axes, column)
    legend.add_to(figure.subfigs[-1])
    caption.add_to(figure)
    save_figure(figure, Path(stem))


def select_diagnostic_columns(
    curves: pd.DataFrame, columns: Iterable[str] | None = None
) -> list[str]:
    """Return those of `columns` that have a finite value in `curves`, which may be none.

    `columns` has the same default as in `draw_diagnostics`.
    """
    if columns is None:
        columns = _get_default_columns(curves)
    is_collection = isinstance(columns, Iterable) and not isinstance(columns, str)
    names: list = list(columns) if is_collection else [columns]
    check_columns(curves, "draw_diagnostics", numeric_columns=names)
    return [name for name in dict.fromkeys(names) if np.isfinite(curves[name]).any()]


def _get_default_columns(curves: pd.DataFrame) -> list[str]:
    builtin_indices = [index for index, name in enumerate(curves) if name in _TITLES]
    if not builtin_indices:
        return []
    custom_losses = curves.columns[builtin_indices[-1] + 1 :]
    names = [*curves.columns[builtin_indices], *custom_losses]
    return [name for name in names if is_numeric_dtype(curves[name])]


def _label_panel(axes: Axes, title: str) -> None:
    """Set `title`, and fix the labels' positions.

    To position them itself, Matplotlib would measure every tick in every layout pass.
    """
    axes.set_title(title, y=1)
    transform = offset_copy(axes.transAxes, axes.figure.figure, y=-_X_LABEL_OFFSET, units="points")
    axes.xaxis.set_label_coords(0.5, 0, transform)
    axes.yaxis.set_label_coords(0, 0.5)  # the label is empty, but would still be positioned


def _set_y_scale(axes: Axes, column: str) -> None:
    low, high = axes.dataLim.intervaly
    if column == "explained_variance":
        if low < -1 < high:  # it has no lower bound, and early values would flatten the rest
            axes.set_ylim(-1, 1)
    elif low > 0 and high > _MIN_LOG_SCALE_RATIO * low:
        use_log_scale(axes)
