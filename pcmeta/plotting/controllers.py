"""The finite-state controllers of one task, side by side."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from pcmeta.plotting.agent_styles import format_agent_name
from pcmeta.plotting.graph_layout import GraphLayout, LabeledGraph
from pcmeta.plotting.text_layout import LINE_HEIGHT, measure_extra_height, wrap_heading, wrap_text
from pcmeta.plotting.theme import POINTS_PER_INCH, TITLE_SIZE, save_figure, with_theme

_PAGE_WIDTH = 12.0
_MIN_PANEL_WIDTH = 2.6
_PANEL_SPACING = 0.3


class ControllerDiagram(NamedTuple):
    """One controller to draw.

    Attributes:
        agent: The name of the agent that it was extracted from.
        seed: The agent's seed, or None for the Bayes agent.
        graph: Its nodes and edges.
        full_node_count: The size of the extracted controller, of which `graph` may be a reduction.
        agreement: The fraction of test episodes in which `graph` takes the agent's actions.
        value: The expected return of `graph`.
        score: Its normalised return, or NaN if the task has no Bayes reference.
    """

    agent: str
    seed: int | None
    graph: LabeledGraph
    full_node_count: int
    agreement: float
    value: float
    score: float


class _ControllerPanel(NamedTuple):
    title: str
    layout: GraphLayout
    color: Any

    @classmethod
    def from_diagram(cls, diagram: ControllerDiagram, color: Any) -> Self:
        return cls(_format_title(diagram), GraphLayout.from_graph(diagram.graph), color)

    @property
    def width(self) -> float:
        return max(self.layout.size[0] / POINTS_PER_INCH, _MIN_PANEL_WIDTH) + _PANEL_SPACING

    @property
    def title_height(self) -> float:
        return 1.5 * LINE_HEIGHT + measure_extra_height([self.title])

    @property
    def height(self) -> float:
        return self.title_height + self.layout.size[1] / POINTS_PER_INCH + _PANEL_SPACING

    def add_to(self, figure: Figure, left: float, top: float) -> None:
        """Draw the panel with its corner at (`left`, `top`), in inches from the lower left."""
        center, size = left + self.width / 2, self.layout.size / POINTS_PER_INCH
        transform = figure.dpi_scale_trans
        figure.text(
            center, top, self.title, size=TITLE_SIZE, ha="center", va="top", transform=transform
        )
        lower_left = center - size[0] / 2, top - self.title_height - size[1]
        bounds = np.r_[lower_left, size] / np.tile(figure.get_size_inches(), 2)
        self.layout.plot_graph(figure.add_axes(tuple(bounds)), self.color)


@with_theme
@mpl.rc_context({"figure.constrained_layout.use": False})  # all positions are explicit
def draw_controllers(
    task: str, diagrams: Sequence[ControllerDiagram], colors: dict[str, Any], stem: Path
) -> None:
    """Draw controllers at one scale, in as many rows as the page's width requires.

    Args:
        task: The task's name, for the heading.
        diagrams: The controllers.
        colors: The colour of each agent.
        stem: The output path without a suffix.
    """
    rows: list[list[_ControllerPanel]] = [[]]
    for diagram in diagrams:
        panel = _ControllerPanel.from_diagram(diagram, colors[diagram.agent])
        if rows[-1] and sum(other.width for other in rows[-1]) + panel.width > _PAGE_WIDTH:
            rows.append([])
        rows[-1].append(panel)
    width = max(sum(panel.width for panel in row) for row in rows)
    heights = [max(panel.height for panel in row) for row in rows]
    heading = wrap_heading(task, width)

    top = sum(heights)
    figure = Figure((width, top + 2.5 * LINE_HEIGHT + measure_extra_height([heading])))
    figure.text(0.01, 0.99, heading, size=TITLE_SIZE, weight="bold", va="top")
    for row, height in zip(rows, heights, strict=True):
        left = 0.0
        for panel in row:
            panel.add_to(figure, left, top)
            left += panel.width
        top -= height
    save_figure(figure, stem)


def _format_title(diagram: ControllerDiagram) -> str:
    name = format_agent_name(diagram.agent)
    if diagram.seed is not None:
        name += f", seed {diagram.seed}"
    node_count = len(diagram.graph.node_labels)
    size = "1 node" if node_count == 1 else f"{node_count} nodes"
    if node_count < diagram.full_node_count:
        size += f" (cut from {diagram.full_node_count})"
    has_score = not math.isnan(diagram.score)
    performance = f"score {diagram.score:.4f}" if has_score else f"value {diagram.value:.4g}"
    lines = name, size, f"agreement {diagram.agreement:.3f}, {performance}"
    return "\n".join(wrap_text(line, _MIN_PANEL_WIDTH, TITLE_SIZE) for line in lines)
