"""The paper's Fig. 3, and its extension to all states, histories and measures."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pcmeta.plotting.agent_styles import are_builtin_agents, format_agent_name
from pcmeta.plotting.captions import Caption, format_seed_count
from pcmeta.plotting.colors import GREEN, GREY, PURPLE
from pcmeta.plotting.legends import FigureLegend
from pcmeta.plotting.measures import AXIS_LABELS, MeasureMetadata, MeasurePanel
from pcmeta.plotting.panels import add_subfigure_rows, label_rows, shade_alternate_rows
from pcmeta.plotting.text_layout import (
    add_heading,
    measure_extra_height,
    measure_text_width,
    wrap_heading,
    wrap_text,
)
from pcmeta.plotting.theme import save_figure, with_theme

_STAGE_COLORS = {"untrained": PURPLE, "trained": GREEN}
_STAGE_OFFSETS = {"untrained": -0.19, "trained": 0.19}  # from an agent's tick
_SYMLOG_THRESHOLD = 1e-4  # the log axes are linear below this, so that they can show zeros
_PANEL_WIDTH, _PANEL_HEIGHT = 2.3, 2.4


@with_theme
def draw_dissimilarity(
    table: pd.DataFrame,
    floor: pd.DataFrame,
    metadata: MeasureMetadata,
    stem: Path,
    controls: bool = False,
) -> None:
    """Draw each seed's dissimilarities, in a block of panels for each task and reference policy.

    The built-in agents are on the x axis, as in the paper. With other agents, or with `controls`,
    the panels are horizontal, so that each label has its own row.

    Args:
        table: The rows of dissimilarity.csv to draw, with each state's display name in an
            additional column `state_name`.
        floor: The rows of floor.csv.
        metadata: The directions, output measures and mapper of `table`.
        stem: The output path without a suffix.
        controls: Whether to draw all measures, and not only the paper's two.
    """
    horizontal = controls or not are_builtin_agents(table.agent)
    table = table.assign(label=_make_tick_labels(table, horizontal))
    blocks = table.groupby(["task", "reference"], sort=False)
    direction_count = len(metadata.directions)
    row_count, column_count = (
        (direction_count, len(AXIS_LABELS)) if controls else (1, 2 * direction_count)
    )

    width, heights = _PANEL_WIDTH * column_count, [_PANEL_HEIGHT] * len(blocks)
    if horizontal:
        width += max(map(measure_text_width, table.label.unique()))
        heights = [row_count * _measure_horizontal_panel_height(rows) for _, rows in blocks]
    legend = FigureLegend.from_handles(width, _make_legend_handles(horizontal))
    heights[-1] += legend.height
    caption = Caption.from_sentences(width, *_make_caption_sentences(table, metadata, controls))

    figure = Figure(figsize=(width, sum(heights) + caption.height))
    subfigures = add_subfigure_rows(figure, heights)
    for subfigure, ((task, reference), rows) in zip(subfigures, blocks, strict=True):
        title = f"{task}, {reference} histories" if controls else task
        add_heading(subfigure, wrap_heading(title, width))
        floor_rows = floor[(floor.task == task) & (floor.reference == reference)]
        panels = subfigure.subplots(row_count, column_count, sharey=horizontal).flat
        contents = _list_control_panels(metadata) if controls else metadata.list_paper_panels(task)
        for axes, (measure, direction) in zip(panels, contents, strict=True):
            floor_level = floor_rows[floor_rows.direction == direction][measure].mean()
            _plot_measure(axes, rows[rows.direction == direction], measure, floor_level, horizontal)
            axes.set_title(metadata.directions[direction])
    legend.add_to(figure.subfigs[-1])
    caption.add_to(figure)
    save_figure(figure, stem)


def _list_control_panels(metadata: MeasureMetadata) -> list[MeasurePanel]:
    return [
        MeasurePanel(measure, direction)
        for direction in metadata.directions
        for measure in AXIS_LABELS
    ]


def _make_caption_sentences(
    table: pd.DataFrame, metadata: MeasureMetadata, controls: bool
) -> list[str]:
    histories = "of the Bayes agent"
    if controls:
        histories += ", as it is (bayes) and with 30% of its actions random (exploring)"
    return [
        f"Dissimilarity between each agent's states and the Bayes agent's, for "
        f"{format_seed_count(table.seed.nunique())}, along test episodes {histories}.",
        "A mapper is fitted in the direction of each arrow. Lower is more alike.",
        metadata.describe_measures(AXIS_LABELS) if controls else metadata.describe_measures(),
        f"Axes are logarithmic above {_SYMLOG_THRESHOLD:g}.",
    ]


def _make_legend_handles(horizontal: bool) -> list[Line2D]:
    return [
        *(
            Line2D([], [], color=color, marker="o", ls="", label=f"{stage} seed")
            for stage, color in _STAGE_COLORS.items()
        ),
        Line2D([], [], color="black", label="mean ± SEM"),
        Line2D([], [], **_get_baseline_style(horizontal), label="a constant mapper"),
        Line2D([], [], color=GREY, ls=":", label="floor: Bayes against its scrambled self"),
    ]


def _get_baseline_style(horizontal: bool) -> dict[str, Any]:
    return {"marker": "<" if horizontal else "v", "color": GREY, "mfc": "none", "ls": ""}


def _make_tick_labels(table: pd.DataFrame, horizontal: bool) -> list[str]:
    """Return a label with the agent and the state, for each row of `table`."""
    pairs = list(zip(table.agent.map(format_agent_name), table.state_name, strict=True))
    labels = {
        (agent, state): wrap_text(f"{agent} ({state})") if horizontal else f"{agent}\n{state}"
        for agent, state in set(pairs)
    }
    return [labels[pair] for pair in pairs]


def _measure_horizontal_panel_height(rows: pd.DataFrame) -> float:
    labels = list(rows.label.unique())
    return 1 + len(labels) * max(0.3, 0.16 + measure_extra_height(labels))


def _plot_measure(
    axes: Axes, table: pd.DataFrame, measure: str, floor_level: float, horizontal: bool
) -> None:
    by_tick = table.groupby(["agent", "label"], sort=False)
    labels = list(by_tick.label.first())
    points = pd.DataFrame({"value": table[measure], "baseline": table[f"{measure}_constant"]})
    for stage, color in _STAGE_COLORS.items():
        stage_points = points.assign(position=by_tick.ngroup() + _STAGE_OFFSETS[stage])
        stage_points = stage_points[(table.stage == stage) & stage_points.value.notna()]
        if not stage_points.empty:
            _plot_stage(axes, stage_points, color, horizontal)

    scale_options: dict[str, Any] = {"linthresh": _SYMLOG_THRESHOLD, "linscale": 0.5}
    if horizontal:
        axes.axvline(floor_level, color=GREY, linestyle=":", clip_on=False)
        axes.set_xscale("symlog", **scale_options)
        axes.set(xlabel=AXIS_LABELS[measure], xlim=(0, 2 * max(axes.dataLim.x1, _SYMLOG_THRESHOLD)))
        axes.xaxis.get_major_locator().set_params(numticks=6)  # type: ignore[call-arg]
        label_rows(axes, labels)
        shade_alternate_rows(axes, len(labels))
    else:
        axes.axhline(floor_level, color=GREY, linestyle=":", clip_on=False)
        axes.set_yscale("symlog", **scale_options)
        axes.set(ylabel=AXIS_LABELS[measure], ylim=(0, 2 * max(axes.dataLim.y1, _SYMLOG_THRESHOLD)))
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.5, len(labels) - 0.5)


def _plot_stage(axes: Axes, points: pd.DataFrame, color: str, horizontal: bool) -> None:
    """Plot at each `position` the seeds' values, their mean ± SEM, and the mean `baseline`."""

    def to_xy(position: Any, value: Any) -> tuple[Any, Any]:
        return (value, position) if horizontal else (position, value)

    by_position = points.groupby("position")
    seed_fraction = (by_position.cumcount() + 1) / (by_position.value.transform("size") + 1)
    spread_positions = points.position + 0.22 * (seed_fraction - 0.5)
    axes.plot(
        *to_xy(spread_positions, points.value),
        "o",
        color=color,
        ms=2.6,
        mew=0,
        alpha=0.7,
        clip_on=False,
        in_layout=False,
    )
    means, sem = by_position.mean(), by_position.value.sem()
    bar_style: dict[str, Any] = (
        {"xerr": sem, "marker": "|", "ms": 8}
        if horizontal
        else {"yerr": sem, "marker": "_", "ms": 16}
    )
    axes.errorbar(*to_xy(means.index, means.value), color="black", capsize=2, ls="", **bar_style)
    axes.plot(*to_xy(means.index, means.baseline), ms=4, **_get_baseline_style(horizontal))
