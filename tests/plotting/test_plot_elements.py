"""The colours and text that all figures share."""

import numpy as np
import pytest

from pcmeta.envs.actions import DiscreteActions
from pcmeta.plotting.agent_styles import assign_agent_colors
from pcmeta.plotting.state_spaces import PolicyColorScale
from pcmeta.plotting.text_layout import measure_text_width, wrap_text


@pytest.mark.parametrize("custom_agent_count", [0, 4, 12, 20])
def test_agent_colors_are_distinct(custom_agent_count):
    agents = ["rl2", "predictive", "bayes", "old bayes", *range(custom_agent_count)]
    assert len(set(map(str, assign_agent_colors(agents).values()))) == len(agents)


def test_policy_colors_number_actions_from_zero():
    binary, ternary = (PolicyColorScale.from_actions(DiscreteActions(count)) for count in (2, 3))
    assert binary.label == "Probability of action 1"
    assert binary.summarize_policy(np.array([0.2, 0.8])) == 0.8
    assert ternary.summarize_policy(np.eye(3)).tolist() == [0, 1, 2]


def test_spec_wraps_between_its_options():
    spec = "predictive:hidden=64,kl_weight=0.01"
    width = measure_text_width(spec) - 0.05
    assert wrap_text(spec, width) == "predictive:hidden=64,\nkl_weight=0.01"
