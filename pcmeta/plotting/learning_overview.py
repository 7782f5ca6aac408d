"""The paper's Fig. 2: learning curves beside state spaces."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcmeta.envs.actions import ActionSpace
from pcmeta.plotting.agent_styles import format_agent_name
from pcmeta.plotting.captions import Caption
from pcmeta.plotting.curves import (
    REFERENCE_NAMES,
    add_panel_legends,
    make_shared_legend,
    plot_curves,
    plot_regret,
)
from pcmeta.plotting.legends import FigureLegend
from pcmeta.plotting.panels import add_panel_grid, add_subfigure_rows, mark_panel_empty
from pcmeta.plotting.quartile_lines import QuartileLines, describe_seed_statistics
from pcmeta.plotting.state_spaces import (
    PlaneProjection,
    PolicyColorScale,
    StateSample,
    describe_state_plots,
    make_trajectory_handles,
    plot_states,
)
from pcmeta.plotting.text_layout import add_heading, measure_extra_height, wrap_heading, wrap_text
from pcmeta.plotting.theme import TITLE_SIZE, save_figure, with_theme

_MAX_PANELS_PER_ROW = 6
_MAX_TITLE_WIDTH = 1.6


class AgentStateSpace(NamedTuple):
    """The `sample` of one `seed` of an `agent`. Both are None if the agent has no results."""

    agent: str
    seed: int | None = None
    sample: StateSample | None = None


class TaskStateSpaces(NamedTuple):
    """The state spaces of one task.

    Attributes:
        actions: The task's action space.
        bayes: The Bayes agent's states, or None if there are no results for it.
        agents: The trained agents' states.
    """

    actions: ActionSpace
    bayes: StateSample | None
    agents: Sequence[AgentStateSpace]


@with_theme
def draw_learning_overview(
    curves: pd.DataFrame,
    state_spaces: Mapping[str, TaskStateSpaces],
    episode_count: int,
    stem: Path,
) -> None:
    """Draw a block for each task: return, regret, the Bayes agent's states, and each agent's.

    Args:
        curves: A table such as `Run.curves()` returns.
        state_spaces: An entry for each task in `curves`. All have the same agents.
        episode_count: The number of episodes in a sample, for the caption.
        stem: The output path without a suffix.
    """
    lines = QuartileLines.from_curves(curves)
    by_task = curves.groupby("task", sort=False)
    agents = [space.agent for space in next(iter(state_spaces.values())).agents]
    panel_count = 3 + len(agents)
    panels_per_row = min(panel_count, _MAX_PANELS_PER_ROW)
    width = 0.8 + 2.2 * panels_per_row
    longest_titles = [_format_title(agent, curves.seed.max()) for agent in agents]
    row_height = 2.6 + measure_extra_height(longest_titles)
    heights = [math.ceil(panel_count / panels_per_row) * row_height] * len(by_task)
    agent_legend = make_shared_legend(lines, width)
    agent_handles = agent_legend.handles if agent_legend else ()
    legend = FigureLegend.from_handles(width, [*agent_handles, *make_trajectory_handles()])
    heights[-1] += legend.height
    caption = Caption.from_sentences(
        width,
        "Learning curves and state spaces.",
        f"Curves: {describe_seed_statistics(curves).lower()}.",
        "State spaces: the Bayes agent's and each trained agent's, along the same episodes of the "
        "Bayes agent, or along an agent's own where a task has none.",
        describe_state_plots(episode_count),
    )

    figure = Figure(figsize=(width, sum(heights) + caption.height))
    for subfigure, (task, rows) in zip(add_subfigure_rows(figure, heights), by_task, strict=True):
        add_heading(subfigure, wrap_heading(task, width))
        panels = add_panel_grid(subfigure, panel_count, panels_per_row)
        return_axes, regret_axes, *state_panels = panels
        _plot_returns(return_axes, lines, rows)
        plot_regret(regret_axes, lines, rows)
        regret_axes.set_title("Regret")
        add_panel_legends(return_axes, regret_axes, include_agents=agent_legend is None)

        spaces = state_spaces[task]
        color_scale = PolicyColorScale.from_actions(spaces.actions)
        reference = rows.reference.iloc[0] if spaces.bayes else "optimal"
        _plot_state_space(state_panels[0], spaces.bayes, color_scale, REFERENCE_NAMES[reference])
        for axes, (agent, seed, sample) in zip(state_panels[1:], spaces.agents, strict=True):
            _plot_state_space(axes, sample, color_scale, _format_title(agent, seed))
        color_scale.add_colorbar(panels[2:panels_per_row])  # beside the first row
    legend.add_to(figure.subfigs[-1])
    caption.add_to(figure)
    save_figure(figure, stem)


def _format_title(agent: str, seed: int | None) -> str:
    name = format_agent_name(agent)
    return wrap_text(name if seed is None else f"{name}, seed {seed}", _MAX_TITLE_WIDTH, TITLE_SIZE)


def _plot_returns(axes: Axes, lines: QuartileLines, curves: pd.DataFrame) -> None:
    """Plot the return as a fraction of the Bayes return, as the paper does.

    Where returns can be negative it plots the score, and with no Bayes reference the raw return.
    """
    bayes_return = curves["return"] + curves.regret
    if curves.score.isna().all():
        plot_curves(axes, lines, curves, "return", "Return")
    elif curves["return"].min() >= 0 and bayes_return.min() > 0:
        curves = curves.assign(relative=curves["return"] / bayes_return)
        plot_curves(axes, lines, curves, "relative", "Return / Bayes return")
    else:
        plot_curves(axes, lines, curves, "score", "Score")
    axes.set_title("Return")


def _plot_state_space(
    axes: Axes, sample: StateSample | None, color_scale: PolicyColorScale, title: str
) -> None:
    if sample is None:
        mark_panel_empty(axes, title)
    else:
        plot_states(axes, sample, PlaneProjection.from_sample(sample), color_scale)
        axes.set_title(title)
