"""The learned agent's inputs and views."""

import flax.linen as nn
import numpy as np
import pytest
from support import build_trainer, collect_test_episodes, make_perturbed_agent

from pcmeta.protocols import Experience
from pcmeta.utils.pytrees import index_tree


@pytest.mark.parametrize("task", ["bernoulli", "cart"])
def test_first_input_differs_from_the_input_after_action_zero(task):
    trainer = build_trainer(task, "rl2", "paper", hidden=4)
    agent, _ = make_perturbed_agent(trainer)
    observation = np.zeros(trainer.task.observation_size, np.float32)
    first_state = agent.initial_state(observation)
    zero_state = first_state._replace(hidden=0 * first_state.hidden)
    zero_experience = Experience(trainer.task.actions.example_action, np.float32(0), observation)
    assert not np.allclose(first_state.hidden, agent.update(zero_state, zero_experience).hidden)


@pytest.mark.parametrize(
    ("cell", "is_writable"),
    [
        ("lstm", {"paper": False, "carry": True}),
        (nn.LSTMCell, {"paper": False, "carry": True}),
        (nn.GRUCell, {"paper": True}),
        ("attention", {"paper": False}),
    ],
)
def test_view_is_writable_only_if_it_is_the_whole_state(cell, is_writable):
    trainer = build_trainer("tiger:horizon=3", "rl2", cell=cell, hidden=4, optimizer="adam")
    agent, history, states = collect_test_episodes(trainer)
    state, experience = index_tree((states, history.steps), (0, 0))
    views = agent.views()
    assert {name: bool(view.write) for name, view in views.items()} == is_writable
    for view in filter(lambda view: view.write, views.values()):
        next_state = agent.update(view.write(view.read(state), 0), experience)
        np.testing.assert_allclose(next_state.hidden, states.hidden[1, 0], atol=1e-6)
