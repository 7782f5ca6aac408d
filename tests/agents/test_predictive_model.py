"""The predictive model's losses, against implementations in NumPy."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
import scipy.special
from support import build_trainer, collect_test_episodes

from pcmeta.agents.network import AgentNetwork
from pcmeta.backend.prng import sample_normal
from pcmeta.nn.losses import compute_diagnostic_means

KEY = jax.random.key(0)


def apply_linear(layer, inputs):
    return inputs @ layer["kernel"] + layer["bias"]


def apply_decoder(decoder, inputs):
    layers = decoder["mlp"]
    return apply_linear(layers["output"], np.maximum(apply_linear(layers["hidden_0"], inputs), 0))


def decode_bandit_latent(decoder, latent, action):
    return apply_decoder(decoder, np.concatenate([latent, np.eye(2)[action]], -1))


class BanditLoss(NamedTuple):
    """The model's mean loss on a two-armed bandit, and its inputs in NumPy."""

    mean_loss: float
    params: dict
    beliefs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray


def compute_bandit_loss(**options):
    options = {"hidden": 5, "latent": 2} | options
    trainer = build_trainer("bernoulli:horizon=4", "predictive", "paper", **options)
    agent, history, states = collect_test_episodes(trainer)

    @jax.jit
    def compute_mean_loss(agent):
        arguments = states.hidden, history, KEY, trainer.settings
        return agent.apply(AgentNetwork.compute_model_loss, *arguments).total.mean()

    params, steps = jax.tree.map(np.float64, agent.params), jax.device_get(history.steps)
    beliefs = apply_linear(params["posterior"], np.float64(states.hidden))
    return BanditLoss(compute_mean_loss(agent), params, beliefs, steps.action, steps.reward)


@pytest.mark.parametrize(
    ("task", "decoder_action"), [("bernoulli:horizon=3", "input"), ("tiger:horizon=3", "output")]
)
def test_elbo_matches_numpy(task, decoder_action):
    options = {"hidden": 5, "latent": 2, "kl_weight": 0.3, "log_variance": -1.0}
    trainer = build_trainer(task, "predictive", "paper", decoder_action=decoder_action, **options)
    agent, history, states = collect_test_episodes(trainer)
    step_losses = agent.apply(
        AgentNetwork.compute_model_loss, states.hidden, history, KEY, trainer.settings
    )

    params, action_count = jax.tree.map(np.float64, agent.params), trainer.task.actions.count
    noise, steps = np.asarray(sample_normal(KEY, (3, 16, 2))), jax.device_get(history.steps)
    cell, one_hot = params["encoder"]["weights"], np.eye(action_count)

    def decode_latent(name, latent, action):
        if decoder_action == "output":
            return apply_decoder(params[name], latent).reshape(action_count, -1)[action]
        return apply_decoder(params[name], np.r_[latent, one_hot[action]])

    def compute_log_likelihood(latent, action, reward, observation):
        reward_output = decode_latent("reward_decoder", latent, action)[0]
        if task.startswith("bernoulli"):
            return scipy.special.log_expit(reward_output if reward else -reward_output)
        predicted = decode_latent("observation_decoder", latent, action)
        return -((reward_output - reward) ** 2) - np.sum((predicted - observation) ** 2)

    expected_losses, expected_kls = [], []
    for episode, length in enumerate(np.asarray(history.mask, int).sum(0)):
        hidden, prior_mean, prior_variance = np.zeros(5), 0, 1
        inputs = np.r_[history.first_observation[episode], np.zeros(action_count + 1)]
        for step in range(length):
            hidden = np.tanh(inputs @ cell["input"] + cell["bias"] + hidden @ cell["recurrent"])
            mean, log_variance = np.split(apply_linear(params["posterior"], hidden), 2)
            variance = np.exp(log_variance - 1)
            ratio = variance / prior_variance
            kl = np.sum(ratio + (mean - prior_mean) ** 2 / prior_variance - 1 - np.log(ratio)) / 2
            latent = mean + variance**0.5 * noise[step, episode]
            action, reward, observation = (field[step, episode] for field in steps)
            log_likelihood = compute_log_likelihood(latent, action, reward, observation)
            expected_losses.append(0.3 * kl - log_likelihood)
            expected_kls.append(kl)
            inputs = np.r_[observation, one_hot[action], reward]
            prior_mean, prior_variance = mean, variance
    actual = compute_diagnostic_means(step_losses, history.mask)
    np.testing.assert_allclose(actual, [np.mean(expected_losses), np.mean(expected_kls)], rtol=1e-5)


def test_multi_step_prediction_from_a_point_belief_matches_numpy():
    actual, params, beliefs, actions, rewards = compute_bandit_loss(
        belief="point", prediction_steps=3
    )
    total = 0
    for start in range(4):
        latent = beliefs[start]
        for step in range(start, min(start + 3, 4)):
            logit = decode_bandit_latent(params["reward_decoder"], latent, actions[step])[:, 0]
            total -= scipy.special.log_expit(logit * (2 * rewards[step] - 1)).mean()
            latent = latent + decode_bandit_latent(params["dynamics"], latent, actions[step])
    assert beliefs.shape[-1] == 2
    assert actual == pytest.approx(total / 4 / 3, rel=1e-5)


def test_successor_loss_matches_numpy():
    actual, params, beliefs, actions, rewards = compute_bandit_loss(
        objective="successor", successor_weight=0.3
    )
    reward_weights = params["successor"]["rewards"]
    matrices = params["successor"]["matrices"].reshape(2, 3, 3)
    step_losses = []
    for step, episode in np.ndindex(4, 16):
        features, action = np.r_[beliefs[step, episode], 1], actions[step, episode]
        next_features = np.r_[beliefs[step + 1, episode], 1] if step < 3 else np.zeros(3)
        td_error = features + 0.95 * next_features @ matrices.mean(0) - features @ matrices[action]
        reward_error = features @ reward_weights[action] - rewards[step, episode]
        step_losses.append(reward_error**2 + 0.3 * td_error @ td_error)
    assert actual == pytest.approx(np.mean(step_losses), rel=1e-5)
    assert "reward_decoder" not in params


def test_fixed_prior_is_the_standard_normal():
    without_kl = compute_bandit_loss(prior="fixed", kl_weight=0.0)
    with_kl = compute_bandit_loss(prior="fixed", kl_weight=1.0)
    mean, log_variance = np.split(with_kl.beliefs, 2, -1)
    expected_kl = (np.exp(log_variance) + mean**2 - 1 - log_variance).sum(-1).mean() / 2
    assert with_kl.mean_loss - without_kl.mean_loss == pytest.approx(expected_kl, rel=1e-4)
