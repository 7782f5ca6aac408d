"""Helpers that create panels and format their axes."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator, NullLocator


def add_subfigure_rows(figure: Figure, heights: Sequence[float]) -> list[SubFigure]:
    """Divide `figure` into full-width subfigures with the relative `heights`, from the top."""
    return list(figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0])


def add_panel_grid(subfigure: SubFigure, panel_count: int, column_count: int) -> list[Axes]:
    """Add `panel_count` panels to `subfigure`, in row-major order with `column_count` columns."""
    grid = subfigure.add_gridspec(math.ceil(panel_count / column_count), column_count)
    return [subfigure.add_subplot(grid[index]) for index in range(panel_count)]


def use_log_scale(axes: Axes) -> None:
    """Make the y axis of `axes` logarithmic.

    Minor ticks are slow to draw, so they are shown only if there are fewer than two major ones.
    """
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if math.floor(math.log10(high)) > math.ceil(math.log10(low)):
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}")
        if high > 4 * low:
            axes.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))


def label_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Put `labels` on the y axis of `axes`, at y = 0, 1, 2 and so on from the top."""
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def shade_alternate_rows(axes: Axes, row_count: int) -> None:
    """Shade every second one of the `row_count` rows of `axes`, which are at integer y."""
    for index in range(1, row_count, 2):
        axes.axhspan(index - 0.5, index + 0.5, color="0.95", zorder=0, lw=0)


def mark_panel_empty(axes: Axes, title: str) -> None:
    """Hide `axes`, and show only `title` and the text "no results"."""
    axes.set_title(title)
    axes.set_axis_off()
    axes.text(0.5, 0.5, "no results", ha="center", va="center", transform=axes.transAxes)
