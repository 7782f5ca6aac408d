"""Curves over training: the median over seeds, in a band from the first to the third quartile."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from pcmeta.plotting.agent_styles import assign_agent_colors, format_agent_name
from pcmeta.plotting.colors import make_distinct_colors
from pcmeta.plotting.text_layout import wrap_text

QUARTILES = [0.25, 0.5, 0.75]
_MAX_STRONG_BAND_COUNT = 4  # more bands are drawn fainter, or they would hide the lines


class BoundColumn(NamedTuple):
    """A `column` that bounds the plotted one, and the legend `label` of its dashed line."""

    column: str
    label: str


class QuartileLines(NamedTuple):
    """Plots a line and a band for each grid setting, or else for each agent.

    Attributes:
        group_column: `setting` or `agent`.
        colors: The colour of each value of `group_column`, which is the same in all panels.
    """

    group_column: str
    colors: dict[Any, Any]

    @classmethod
    def from_curves(cls, curves: pd.DataFrame) -> Self:
        """Assign a colour to each group in `curves`, the table of the whole figure."""
        if "setting" not in curves:
            return cls("agent", assign_agent_colors(curves.agent.dropna().unique()))
        settings = curves.setting.dropna().unique()
        return cls("setting", dict(zip(settings, make_distinct_colors(len(settings)), strict=True)))

    def split_into_blocks(self, curves: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
        """Split `curves` into (title, rows) by task, and also by agent if lines are settings."""
        block_columns = ["task", "agent"] if self.group_column == "setting" else ["task"]
        return [
            (", ".join([str(task), *map(format_agent_name, agent)]), rows)
            for (task, *agent), rows in curves.groupby(block_columns, sort=False)
        ]

    def make_legend_handles(self) -> list[Line2D]:
        """Return a labelled handle for each group."""
        return [
            Line2D([], [], color=color, label=self._format_label(group))
            for group, color in self.colors.items()
        ]

    def plot_measure(
        self,
        axes: Axes,
        curves: pd.DataFrame,
        column: str,
        bound: BoundColumn | None = None,
        marker: str = "",
    ) -> None:
        """Plot each group's median and quartiles against the environment steps.

        Args:
            axes: The panel to draw into.
            curves: A row per group, seed and evaluation.
            column: The column to plot.
            bound: Another column, whose median is plotted as a dashed line.
            marker: The Matplotlib marker of each evaluation.
        """
        band_alpha = 0.12 if len(self.colors) > _MAX_STRONG_BAND_COUNT else 0.25
        for group, rows in curves.groupby(self.group_column, sort=False):
            color, by_update = self.colors[group], rows.groupby("updates")
            steps = by_update.env_steps.median().to_numpy()
            quartiles = by_update[column].quantile(QUARTILES).to_numpy(float, na_value=np.nan)
            low, median, high = quartiles.reshape(-1, len(QUARTILES)).T
            is_single_point = np.sum(~np.isnan(median)) == 1  # invisible without a marker
            line_marker = "." if is_single_point else marker
            axes.plot(
                steps, median, color=color, marker=line_marker, label=self._format_label(group)
            )
            axes.fill_between(steps, low, high, color=color, alpha=band_alpha, lw=0)
            if bound:
                bound_median = by_update[bound.column].median()
                axes.plot(steps, bound_median, "--", color=color, lw=0.8, label=bound.label)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel("Environment steps per seed")

    def _format_label(self, group: Any) -> str:
        return wrap_text(format_agent_name(group) if self.group_column == "agent" else group)


def describe_seed_statistics(curves: pd.DataFrame) -> str:
    """Return a phrase that says what the lines and bands of `curves` show."""
    seed_count = curves.seed.nunique()
    return f"Median and quartiles of {seed_count} seeds" if seed_count > 1 else "One seed"
