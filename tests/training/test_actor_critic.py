"""The actor-critic loss and its diagnostics, against values computed in NumPy."""

import itertools

import chex
import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import build_trainer, collect_test_episodes, run_updates

from pcmeta.agents.network import AgentNetwork
from pcmeta.config.settings import Settings
from pcmeta.nn import losses
from pcmeta.storage.curves import average_diagnostics
from pcmeta.training.losses import GaeTargets, compute_actor_critic_loss
from pcmeta.training.rollouts import Rollout


def test_loss_matches_the_closed_form_and_ignores_masked_steps():
    policy = distrax.Categorical(probs=jnp.array([[[0.25, 0.75]], [[0.5, 0.5]]]))
    advantage, values, mask = jnp.array([[[2.0], [9]], [[3], [9]], [[1], [0]]])
    policy_loss = losses.policy_gradient_loss(policy.log_prob(jnp.array([[1], [0]])), advantage)
    targets = GaeTargets(advantage, value=0 * values)
    loss, _ = compute_actor_critic_loss(
        Settings(value_weight=0.1), policy_loss, policy.entropy(), values, targets, mask, 0.2
    )
    entropy = -(0.25 * np.log(0.25) + 0.75 * np.log(0.75))
    assert loss == pytest.approx(-2 * np.log(0.75) + 0.1 * 9 / 2 - 0.2 * entropy)


def test_paper_preset_does_not_halve_the_value_error():
    def build_paper_trainer(**options):
        return build_trainer("bernoulli:horizon=1", "rl2", "paper", hidden=4, **options)

    agent, history, states = collect_test_episodes(build_paper_trainer())
    with_critic, without_critic = (
        trainer.make_policy_loss(Rollout(history, states), 0.0)(agent, states.hidden)[0]
        for trainer in (build_paper_trainer(), build_paper_trainer(value_weight=0.0))
    )
    _, values = agent.apply(AgentNetwork.compute_policy_and_critic, states.hidden)
    squared_error = float(np.mean((values - history.steps.reward) ** 2))
    assert float(with_critic - without_critic) == pytest.approx(0.05 * squared_error, rel=1e-4)


def test_sibling_baseline_is_the_advantage_of_the_other_sibling():
    advantage = np.float32([[1, 2, 10, 40]])
    centered = losses.subtract_leave_one_out_baseline(advantage, np.ones((1, 4)), 2)
    assert centered.tolist() == [[-9, -38, 9, 38]]


def test_diagnostics_match_numpy():
    trainer = build_trainer("tiger:horizon=2,gamma=0.5", "rl2", "paper", hidden=4, gae_lambda=1.0)
    agent, history, states = collect_test_episodes(trainer)
    _, diagnostics = trainer.make_policy_loss(Rollout(history, states), 0.0)(agent, states.hidden)
    actual = average_diagnostics(optax.tree.scale(3, diagnostics | {"updates": 1}))

    policy, values = agent.apply(AgentNetwork.compute_policy_and_critic, states.hidden)
    rewards, mask = np.float64(history.steps.reward), np.asarray(history.mask) > 0
    returns = np.array([rewards[0] + 0.5 * rewards[1], rewards[1]])
    errors, probabilities = (returns - values)[mask], np.float64(policy.probs)[mask]
    actions = np.asarray(history.steps.action)[mask]
    expected = {
        "policy_loss": -np.mean(errors * np.log(probabilities[np.arange(len(actions)), actions])),
        "value_loss": np.mean(errors**2),
        "entropy": -np.sum(probabilities * np.log(probabilities), 1).mean(),
        "explained_variance": 1 - errors.var() / returns[mask].var(),
    }
    assert not mask.all()
    chex.assert_trees_all_close(actual, jax.tree.map(np.float64, expected), rtol=1e-3, atol=1e-6)


def test_gradient_norm_diagnostic_is_the_mean_over_updates():
    optimizer = optax.sgd(1.0)  # a parameter change then equals a gradient
    trainer = build_trainer(
        "bernoulli:horizon=4", "rl2", hidden=4, episodes=16, optimizer=optimizer
    )
    states = [run_updates(trainer, update_count)[0] for update_count in range(3)]
    norms = [
        optax.tree.norm(optax.tree.sub(before.params, after.params))
        for before, after in itertools.pairwise(states)
    ]
    actual = average_diagnostics(states[2].diagnostic_sums)["gradient_norm"]
    assert actual == pytest.approx(np.mean(norms), 1e-4)
