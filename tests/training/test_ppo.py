"""PPO against A2C, and against plain autodiff of its objective."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Cue, build_trainer, run_updates, train_agent

from pcmeta import custom_task, evaluate
from pcmeta.agents.network import AgentNetwork
from pcmeta.backend.prng import Stream
from pcmeta.nn import losses

UNIT_SGD = optax.sgd(1.0)  # a parameter change then equals a gradient
SINGLE_STEP_PPO = {"algorithm": "ppo", "epochs": 1, "minibatches": 1}


@pytest.mark.parametrize(
    ("task", "agent", "options"),
    [
        ("tiger:horizon=3", "predictive", {"episodes": 128, "replay_capacity": 200, "segment": 4}),
        ("cart:horizon=3", "rl2", {"episodes": 16, "siblings": 2, "auxiliary": True}),
    ],
)
def test_one_epoch_of_one_minibatch_has_the_a2c_gradient(task, agent, options):
    options = options | {"cell": "rnn", "hidden": 4, "optimizer": UNIT_SGD}
    a2c = build_trainer(task, agent, **options)
    ppo = build_trainer(task, agent, **options, **SINGLE_STEP_PPO)
    assert a2c.total_updates == ppo.total_updates
    initial_params = run_updates(a2c, 0)[0].params
    expected, actual = (
        optax.tree.sub(initial_params, run_updates(trainer, 1)[0].params) for trainer in (a2c, ppo)
    )
    assert optax.tree.norm(expected) > 0.01
    chex.assert_trees_all_close(actual, expected, atol=1e-6, rtol=1e-4)


def test_second_epoch_uses_the_new_params_and_the_old_log_probs():
    options = {"hidden": 4, "episodes": 16, "optimizer": optax.sgd(3.0), "clip_ratio": 0.05}
    options |= SINGLE_STEP_PPO | {"epochs": 2}
    trainer = build_trainer("bernoulli:horizon=4", "rl2", **options)
    state, _ = run_updates(trainer, 0)
    agent = trainer.get_agent(state)

    @jax.jit
    def collect_first_batch():
        key = trainer.derive_update_key(state, 0, Stream.TRAINING)
        batch, _ = trainer.collect_batch(state, key, jnp.zeros(()))
        return batch.swap_axes()

    batch = collect_first_batch()

    def compute_loss(params):
        learner = agent.replace(params=params)
        hidden = learner.unroll_stepwise(batch.history)
        policy, _ = learner.apply(AgentNetwork.compute_policy_and_critic, hidden)
        ratio = jnp.exp(policy.log_prob(batch.history.steps.action) - batch.log_probs)
        return trainer.make_policy_loss(batch, 0.0)(learner, hidden)[0], abs(ratio - 1).max()

    @jax.jit
    def run_epoch(params):
        gradients, max_ratio_change = jax.grad(compute_loss, has_aux=True)(params)
        return optax.tree.add_scale(params, -3.0, gradients), max_ratio_change

    params, _ = run_epoch(state.params)
    params, max_ratio_change = run_epoch(params)
    assert max_ratio_change > trainer.settings.clip_ratio
    chex.assert_trees_all_close(run_updates(trainer, 1)[0].params, params, atol=1e-4, rtol=1e-3)


def test_clipped_surrogate_loss_and_gradient_match_the_closed_form():
    ratios, advantages = np.float32([[[2, 2, 0.5, 0.5, 1.1]], [[1, -1, 1, -1, 3]]])

    def compute_loss(log_probs):
        return losses.clipped_surrogate_loss(log_probs, 0 * ratios, advantages, 0.2)

    np.testing.assert_allclose(compute_loss(np.log(ratios)), [[-1.2, 2, -0.5, 0.8, -3.3]], 1e-6)
    gradient = jax.grad(lambda log_probs: compute_loss(log_probs).sum())(np.log(ratios))
    np.testing.assert_allclose(gradient, [[0, 2, -0.5, 0, -3.3]], rtol=1e-6)


def test_each_epoch_is_a_new_permutation_of_the_episodes():
    trainer = build_trainer("oracle", "rl2:algorithm=ppo,epochs=3,minibatches=4")
    indices = np.asarray(trainer.sample_minibatch_indices(jax.random.key(0)))
    assert indices.shape == (12, 16)
    epochs = indices.reshape(3, 64)
    assert (np.sort(epochs) == np.arange(64)).all()
    assert len(np.unique(epochs, axis=0)) == 3


def test_ppo_learns_and_counts_each_environment_step_once():
    task = custom_task(Cue(), gamma=1)
    trainer = build_trainer(task, "rl2:algorithm=ppo", steps=150 * 384, hidden=8)
    agent, env_steps = train_agent(trainer, 150)
    assert env_steps == 150 * 384
    assert evaluate(task, agent, 1)["return"] > 0.97
