"""Gradients: the fast backward pass against autodiff, and which loss trains which layers."""

import chex
import jax
import numpy as np
import pytest
from support import (
    build_trainer,
    collect_test_episodes,
    compute_a2c_gradients,
    compute_policy_gradients,
)

from benchmarks.baseline import PlainAgent


def list_trained_layers(gradients, threshold):
    """Return the top-level modules in which some gradient's magnitude exceeds `threshold`."""
    return {
        name
        for name, tree in gradients.items()
        if any(np.abs(leaf).max() > threshold for leaf in jax.tree.leaves(tree))
    }


@pytest.mark.parametrize(
    ("agent_name", "task", "cell"),
    [("rl2", "bernoulli:horizon=7", "lstm"), ("predictive", "tiger:horizon=5", "gru")],
)
def test_fast_backward_pass_matches_plain_autodiff(agent_name, task, cell):
    trainer = build_trainer(task, agent_name, cell=cell, hidden=6, optimizer="adam")
    agent, history, states = collect_test_episodes(trainer)
    plain_agent = PlainAgent(agent.network, agent.params, agent.scales)
    actual = compute_a2c_gradients(trainer, agent, history, states)
    expected = compute_a2c_gradients(trainer, plain_agent, history, states)
    assert all(np.abs(leaf).max() > 1e-4 for leaf in jax.tree.leaves(expected["encoder"]))
    chex.assert_trees_all_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_policy_gradient_of_the_predictive_agent_reaches_only_the_head():
    trainer = build_trainer("tiger:horizon=5", "predictive", hidden=6, optimizer="adam")
    gradients = compute_policy_gradients(trainer, *collect_test_episodes(trainer))
    assert list_trained_layers(gradients, threshold=0) == {"head"}
    assert {"encoder", "posterior", "observation_decoder"} < gradients.keys()


MODEL_LAYERS = {"encoder", "posterior", "reward_decoder"}


@pytest.mark.parametrize(
    ("agent_name", "option", "policy_layers", "model_layers", "view_size"),
    [
        ("predictive", "end_to_end", {"encoder", "posterior", "head"}, MODEL_LAYERS, 4),
        ("rl2", "bottleneck", {"encoder", "posterior", "head"}, set(), 4),
        ("rl2", "auxiliary", {"encoder", "head"}, MODEL_LAYERS, 5),
    ],
)
def test_ablation_options_select_the_layers_that_each_loss_trains(
    agent_name, option, policy_layers, model_layers, view_size
):
    options = {"hidden": 5, "latent": 2, "replay_capacity": 0, option: True}
    trainer = build_trainer("bernoulli:horizon=4", agent_name, "paper", **options)
    agent, history, states = collect_test_episodes(trainer)
    policy_gradients = compute_policy_gradients(trainer, agent, history, states)
    total_gradients = compute_a2c_gradients(trainer, agent, history, states)
    model_gradients = jax.tree.map(np.subtract, total_gradients, policy_gradients)
    assert list_trained_layers(policy_gradients, threshold=1e-5) == policy_layers
    assert list_trained_layers(model_gradients, threshold=1e-5) == model_layers
    assert agent.params.keys() == policy_layers | model_layers
    assert agent.views()["paper"].read(states).shape[-1] == view_size


def test_bfloat16_gradients_are_close_to_float32_gradients():
    trainers = [
        build_trainer("bernoulli:horizon=4", "rl2", "paper", hidden=5, precision=precision)
        for precision in ("float32", "bfloat16")
    ]
    agent, history, states = collect_test_episodes(trainers[0])
    gradients = [
        compute_a2c_gradients(trainer, agent.replace(network=trainer.network), history, states)
        for trainer in trainers
    ]
    exact, rounded = (tree["encoder"]["weights"] for tree in gradients)
    chex.assert_trees_all_close(exact, rounded, atol=0.02 * abs(exact["recurrent"]).max())
    assert (exact["recurrent"] != rounded["recurrent"]).any()
