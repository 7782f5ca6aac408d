"""`Trainer`: learning on tasks with known solutions, initialization, and reuse of programs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Cue, Wide, build_trainer, train_agent

from pcmeta import custom_task, evaluate
from pcmeta.agents.network import AgentNetwork
from pcmeta.runner.memory import estimate_memory_footprint
from pcmeta.training.loop import run_updates
from pcmeta.training.trainer import Trainer


@pytest.mark.parametrize(
    ("agent_name", "optimizer", "prize", "offset"),
    [("rl2", "muon", 1e-3, 0), ("predictive", "soap", 1e3, -5e4)],
)
def test_defaults_learn_a_new_task_at_any_reward_scale(agent_name, optimizer, prize, offset):
    env = Cue(prize, offset)
    trainer = build_trainer(custom_task(env), agent_name, steps=300 * 384, optimizer=optimizer)
    agent, env_steps = train_agent(trainer, 300)
    assert env_steps == 300 * 128 * 3
    assert evaluate(custom_task(env, gamma=1), agent, 1)["return"] > 3 * offset + 0.97 * prize


@pytest.mark.usefixtures("enable_optimizations")
def test_observation_decoder_learns_tiger_from_lanes_without_padding():
    trainer = build_trainer("tiger", "predictive", steps=300 * 32 * 64, cell="rnn", hidden=16)
    agent, env_steps = train_agent(trainer, 300)
    assert env_steps == 300 * 32 * 64
    history, states = trainer.task.play(agent, jax.random.key(0), 2000)

    def predict_after_listening(network, hidden):
        mean = network.compute_belief(hidden)[..., : trainer.settings.latent]
        return network.model.observation_decoder(mean, jnp.broadcast_to(jnp.eye(3)[0], (2000, 3)))

    normalized = agent.apply(predict_after_listening, states.hidden[1])
    predicted = normalized * agent.scales.scale[1:] + agent.scales.shift[1:]
    heard_left = history.steps.observation[0, :, 0] == 1
    # After one observation of "left", the next is the same with probability 0.8² + 0.2².
    assert predicted[heard_left, 0].mean() == pytest.approx(0.68, abs=0.05)


@pytest.mark.parametrize(("bootstrap", "expected_value"), [(False, 1.5), (True, 2.0)])
def test_critic_values_steps_past_the_horizon_only_with_bootstrap(bootstrap, expected_value):
    task = custom_task(Cue(prize=0, offset=1), horizon=2, gamma=0.5, bootstrap=bootstrap)
    options = {"normalize": False, "scale_critic": False, "optimizer": "adam", "value_weight": 1.0}
    trainer = build_trainer(
        task, "rl2", steps=500 * 256, input_scale=0.0, recurrent_gain=0.0, **options
    )
    agent, _ = train_agent(trainer, 500)
    state = agent.initial_state(jnp.array([1.0, 0.0]))
    _, value = agent.apply(AgentNetwork.compute_policy_and_critic, state.hidden)
    assert value == pytest.approx(expected_value, abs=0.2)


def test_memory_with_default_settings_is_linear_in_the_observation_size():
    def estimate_bytes(observation_size):
        trainer = build_trainer(custom_task(Wide(observation_size), horizon=4), "predictive")
        return estimate_memory_footprint(trainer).peak_device_bytes

    assert 2 * estimate_bytes(2000) < estimate_bytes(20_000) < 10 * estimate_bytes(2000)


def test_memory_estimate_bounds_the_compiled_program_of_a_batched_job():
    options = {"hidden": 64, "episodes": 256, "cell": "gru", "optimizer": "adam"}
    trainer = build_trainer("bernoulli", "predictive", batched=True, **options)
    state = jax.eval_shape(Trainer.init, trainer, 0)
    analysis = jax.jit(run_updates).lower(trainer, state, 0, 1).compile().memory_analysis()
    estimated_bytes = estimate_memory_footprint(trainer).peak_device_bytes
    assert 0.2 < analysis.temp_size_in_bytes / estimated_bytes < 1


def test_different_coefficients_and_training_lengths_share_one_trace():
    @jax.jit
    @chex.assert_max_traces(1)
    def init_input_weights(trainer):
        return trainer.init(0).params["encoder"]["weights"]["input"]

    small, large = (
        init_input_weights(build_trainer("oracle", "rl2", input_scale=scale, steps=steps))
        for scale, steps in [(1.0, 10), (2.0, 10**12)]
    )
    np.testing.assert_allclose(large, 2 * small)


@pytest.mark.parametrize("steps", [4 * 48, 4 * 48 - 47])
def test_progress_reaches_one_at_the_last_update(steps):
    trainer = build_trainer("oracle:horizon=3", "rl2", episodes=16, steps=steps)
    np.testing.assert_allclose(trainer.get_progress(np.arange(4)), [0, 1 / 3, 2 / 3, 1], rtol=1e-6)


def test_paper_preset_initializes_layers_like_the_reference_implementation():
    def init_params(agent_name):
        trainer = build_trainer("bernoulli", agent_name, "paper", hidden=24)
        return jax.jit(lambda trainer: trainer.init(0).params)(trainer)

    rl2, predictive = init_params("rl2"), init_params("predictive")
    actor, critic = predictive["head"]["actor"], predictive["head"]["critic"]
    assert [mlp["output"]["kernel"].shape for mlp in (actor, critic)] == [(32, 2), (32, 1)]
    layers = [rl2["head"]["output"], predictive["posterior"], *actor.values(), *critic.values()]
    for layer in layers:
        np.testing.assert_allclose(np.linalg.norm(layer["kernel"], axis=0), 5 / 3, rtol=1e-5)
        assert not layer["bias"].any()
    for weights in predictive["reward_decoder"]["mlp"]["hidden_0"].values():
        assert 0.7 < np.abs(weights).max() * (4 + 2) ** 0.5 <= 1
