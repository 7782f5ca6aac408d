"""The paper's Figs. 4 and 5: mapped states beside the states that they should reproduce."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure, SubFigure

from pcmeta.envs.actions import ActionSpace
from pcmeta.plotting.agent_styles import AGENT_NAMES, format_agent_name
from pcmeta.plotting.captions import Caption
from pcmeta.plotting.legends import FigureLegend
from pcmeta.plotting.panels import add_subfigure_rows, mark_panel_empty
from pcmeta.plotting.state_spaces import (
    PlaneProjection,
    PolicyColorScale,
    StateSample,
    describe_state_plots,
    make_trajectory_handles,
    plot_states,
)
from pcmeta.plotting.text_layout import add_heading, measure_extra_height, wrap_heading
from pcmeta.plotting.theme import save_figure, with_theme

_WIDTH, _ROW_HEIGHT = 9.5, 2.3


class StateMapping(NamedTuple):
    """One `seed`'s states in both machines, and each machine's states mapped onto the other's."""

    seed: int
    bayes: StateSample
    agent_to_bayes: StateSample
    agent: StateSample
    bayes_to_agent: StateSample


class StateMappingRow(NamedTuple):
    """The `mapping` of an `agent` at one `stage` of training, or None if it has no results."""

    agent: str
    stage: str
    mapping: StateMapping | None


class TaskStateMappings(NamedTuple):
    """The content of one figure.

    Attributes:
        task: The task's name.
        actions: The task's action space.
        mapper: The name of the mapper that mapped the states.
        rows: The figure's rows, from the top.
    """

    task: str
    actions: ActionSpace
    mapper: str
    rows: Sequence[StateMappingRow]


@with_theme
def draw_state_mappings(mappings: TaskStateMappings, episode_count: int, stem: Path) -> None:
    """Draw a row of four panels for each agent and stage.

    Args:
        mappings: The states to draw.
        episode_count: The number of episodes in a sample, for the caption.
        stem: The output path without a suffix.
    """
    titles = [_format_row_title(row) for row in mappings.rows]
    heights = [_ROW_HEIGHT + measure_extra_height([title]) for title in titles]
    legend = FigureLegend.from_handles(_WIDTH, make_trajectory_handles())
    heights[-1] += legend.height
    caption = Caption.from_sentences(
        _WIDTH,
        f"State machine simulation on {mappings.task}, along test episodes of the Bayes agent.",
        "In each row: the Bayes states; the agent's states mapped onto them; the agent's states; "
        "and the Bayes states mapped onto those. A mapped panel has the axes of the one on its "
        "left, and would repeat it if the simulation were exact.",
        describe_state_plots(episode_count),
        f"Mapper: {mappings.mapper}.",
    )

    figure = Figure(figsize=(_WIDTH, sum(heights) + caption.height))
    subfigures = add_subfigure_rows(figure, heights)
    for subfigure, row, title in zip(subfigures, mappings.rows, titles, strict=True):
        if row.mapping is None:
            mark_panel_empty(subfigure.subplots(), title)
            continue
        add_heading(subfigure, title)
        # A custom agent's full name is in the heading, and would not fit above each panel.
        short_name = AGENT_NAMES.get(row.agent, "Agent")
        _plot_mapping(subfigure, row.mapping, mappings.actions, short_name)
    legend.add_to(figure.subfigs[-1])
    caption.add_to(figure)
    save_figure(figure, stem)


def _format_row_title(row: StateMappingRow) -> str:
    title = f"{format_agent_name(row.agent)}, {row.stage}"
    if row.mapping is not None:
        title += f", seed {row.mapping.seed}"
    return wrap_heading(title, _WIDTH)


def _plot_mapping(
    subfigure: SubFigure, mapping: StateMapping, actions: ActionSpace, agent_name: str
) -> None:
    """Plot two pairs of panels. Mapped states use the projection and limits of their targets."""
    panels = subfigure.subplots(1, 4)
    for target_axes, mapped_axes in (panels[:2], panels[2:]):
        mapped_axes.sharex(target_axes)
        mapped_axes.sharey(target_axes)
    color_scale = PolicyColorScale.from_actions(actions)
    bayes_projection = PlaneProjection.from_sample(mapping.bayes)
    agent_projection = PlaneProjection.from_sample(mapping.agent)
    contents = [
        (mapping.bayes, bayes_projection, "Bayes states"),
        (mapping.agent_to_bayes, bayes_projection, f"{agent_name} → Bayes"),
        (mapping.agent, agent_projection, f"{agent_name} states"),
        (mapping.bayes_to_agent, agent_projection, f"Bayes → {agent_name}"),
    ]
    for axes, (sample, projection, title) in zip(panels, contents, strict=True):
        plot_states(axes, sample, projection, color_scale)
        axes.set_title(title)
    color_scale.add_colorbar(list(panels))
