"""Regret and the dissimilarities at each checkpoint, against the environment steps."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from pcmeta.plotting.captions import Caption, format_seed_count
from pcmeta.plotting.legends import FigureLegend
from pcmeta.plotting.measures import AXIS_LABELS, MeasureMetadata, MeasurePanel
from pcmeta.plotting.panels import add_subfigure_rows, use_log_scale
from pcmeta.plotting.quartile_lines import QuartileLines
from pcmeta.plotting.text_layout import add_heading, wrap_heading
from pcmeta.plotting.theme import save_figure, with_theme

_WIDTH, _ROW_HEIGHT = 11.5, 2.3


@with_theme
def draw_checkpoint_measures(table: pd.DataFrame, metadata: MeasureMetadata, stem: Path) -> None:
    """Draw a row of panels for each task, with a line for each agent.

    Args:
        table: The rows of over_training.csv.
        metadata: The directions, output measures and mapper of `table`.
        stem: The output path without a suffix.
    """
    lines = QuartileLines.from_curves(table)
    by_task = table.groupby("task", sort=False)
    legend = FigureLegend.from_handles(_WIDTH, lines.make_legend_handles())
    caption = Caption.from_sentences(
        _WIDTH,
        "Behaviour and states over training, at the kept checkpoints.",
        f"Lines are medians of {format_seed_count(table.seed.nunique())}, and bands are quartiles.",
        "States are those of Fig. 3, but along exploring histories, where 30% of the Bayes "
        "agent's actions are random.",
        metadata.describe_measures(),
    )
    heights = [_ROW_HEIGHT] * len(by_task)
    heights[-1] += legend.height
    # The regret is repeated in the rows of each direction, so either one will do.
    regret_panel = MeasurePanel("regret", next(iter(metadata.directions)))

    figure = Figure(figsize=(_WIDTH, sum(heights) + caption.height))
    for subfigure, (task, rows) in zip(add_subfigure_rows(figure, heights), by_task, strict=True):
        add_heading(subfigure, wrap_heading(task, _WIDTH))
        contents = [regret_panel, *metadata.list_paper_panels(task)]
        panels = subfigure.subplots(1, len(contents))
        for axes, (measure, direction) in zip(panels, contents, strict=True):
            lines.plot_measure(axes, rows[rows.direction == direction], measure, marker=".")
            _set_log_scales(axes, rows.env_steps)
            axes.set_ylabel(AXIS_LABELS.get(measure, "Regret"))
            axes.set_title("Behaviour" if measure == "regret" else metadata.directions[direction])
    legend.add_to(figure.subfigs[-1])
    caption.add_to(figure)
    save_figure(figure, stem)


def _set_log_scales(axes: Axes, steps: pd.Series) -> None:
    """Make both axes logarithmic, because most learning is early. The x axis still includes 0."""
    if axes.dataLim.y1 > 0:
        use_log_scale(axes)
    steps = steps[steps > 0]
    decades = 10.0 ** np.arange(int(np.log10(steps.min())), int(np.log10(steps.max())) + 2)
    axes.set_xscale("symlog", linthresh=decades[0], linscale=0.7)
    axes.set_xticks([0, *decades])
    axes.set_xlim(0, 1.3 * steps.max())
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_locator(NullLocator())
