"""The display names and colours of agents."""

from collections.abc import Iterable
from typing import Any

from pcmeta.plotting.colors import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY_BLUE, sample_colormap

AGENT_NAMES = {
    "rl2": "RL²",
    "predictive": "Predictive",
    "bayes": "Bayes agent",
    "old bayes": "Old Bayes agent",
}
_AGENT_COLORS = {"rl2": ORANGE, "predictive": BLUE, "bayes": "black", "old bayes": GREY}
# The rest of the palette, and then colours that are far from it and from each other.
_CUSTOM_AGENT_COLORS = (
    *(GREEN, PURPLE, RED, SKY_BLUE),
    *("#332288", "#999933", "#882255", "#7FDD4C", "#9966FF", "#8C510A", "#FF2E92", "#00E0D0"),
)


def format_agent_name(agent: Any) -> str:
    """Return the display name of `agent`. A custom agent's name is unchanged."""
    return AGENT_NAMES.get(agent, str(agent))


def are_builtin_agents(agents: Iterable[Any]) -> bool:
    """Return whether all `agents` are built in, so that their names fit in any panel."""
    return set(agents) <= AGENT_NAMES.keys()


def assign_agent_colors(agents: Iterable[Any]) -> dict[Any, Any]:
    """Return a distinct colour for each of `agents`. Built-in agents have fixed colours."""
    agents = list(agents)
    custom_agents = [agent for agent in agents if agent not in _AGENT_COLORS]
    custom_colors: list[Any] = list(_CUSTOM_AGENT_COLORS)
    if len(custom_agents) > len(custom_colors):
        custom_colors = sample_colormap("turbo", len(custom_agents))
    colors = _AGENT_COLORS | dict(zip(custom_agents, custom_colors, strict=False))
    return {agent: colors[agent] for agent in agents}
