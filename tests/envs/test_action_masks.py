"""Action masks in rollouts, losses and reference checks, on an environment with known values."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import LogWrapper
from support import (
    Cue,
    Memoryless,
    build_trainer,
    collect_test_episodes,
    make_perturbed_agent,
)

from pcmeta import custom_task
from pcmeta.envs.action_masks import MaskedActions, mask_policy, read_action_mask
from pcmeta.envs.gymnax_adapter import GymnaxAdapter
from pcmeta.errors import PcmetaError
from pcmeta.training.rollouts import Rollout

HORIZON = 3
INVALID_REWARD = 100
AGENT = "rl2:cell=gru,hidden=8,episodes=16,optimizer=adam"


class RotatingMask(environment.Environment):
    """At step t, action t is invalid, action t + 1 pays 1, and action t + 2 pays 0, modulo 3."""

    default_params = environment.EnvParams(max_steps_in_episode=HORIZON)

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        reward = jnp.array([INVALID_REWARD, 1, 0])[(action - state.time) % 3]
        state = state.replace(time=state.time + 1)
        return jnp.float32(state.time)[None], state, reward, False, {}

    def get_action_mask(self, state, params):
        return jnp.arange(3) != state.time % 3

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return spaces.Box(0, HORIZON, (1,))


class RotatingMaskReference:
    """The exact reference of `RotatingMask` at γ = 1. The invalid action's gap is arbitrary."""

    def __init__(self, horizon, gamma):
        self.value, self.random = horizon, horizon / 2

    def initial_state(self, observation):
        return observation[0].astype(int)

    def update(self, belief, experience):
        return belief + 1

    def expected_rewards(self, belief):
        return jnp.roll(jnp.array([0.0, 1, 0]), belief)

    def gaps(self, belief, step):
        return 1 - self.expected_rewards(belief)


@pytest.fixture(scope="module")
def task():
    """Its construction checks the reference's values by simulating three masked policies."""
    return custom_task(RotatingMask(), gamma=1.0, reference=RotatingMaskReference)


def test_masked_policy_is_the_conditional_distribution():
    rng = np.random.default_rng(0)
    probabilities, mask = rng.dirichlet(np.ones(5), 50), rng.random((50, 5)) < 0.5
    mask[:, 0] = True
    expected = probabilities * mask / np.sum(probabilities * mask, -1, keepdims=True)
    actual = mask_policy(distrax.Categorical(probs=probabilities), jnp.asarray(mask)).probs
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_empty_mask_gives_the_uniform_policy():
    observations = jnp.array([[7.0, 0, 1, 7], [7, 0, 0, 7]])
    masks = read_action_mask(MaskedActions(2, mask_start=1), observations)
    policy = mask_policy(distrax.Categorical(logits=jnp.array([[5.0, 0], [5, 0]])), masks)
    np.testing.assert_allclose(policy.probs, [[0, 1], [0.5, 0.5]], atol=1e-6)


def test_uniform_policy_is_uniform_over_valid_actions(task):
    assert task.spaces == (MaskedActions(3, mask_start=1), 4)
    rewards = task.random_episodes.steps.reward
    assert set(np.unique(rewards)) == {0, 1}
    assert rewards.mean() == pytest.approx(0.5, abs=0.08)


def test_rollouts_restrict_agents_that_ignore_masks(task):
    for agent in (task.bayes_agent(epsilon=1.0), Memoryless(1, 0, 0)):
        history, _ = jax.jit(lambda agent=agent: task.play(agent, jax.random.key(0), 64))()
        assert set(np.unique(history.steps.reward[0])) == {0, 1}
        assert history.steps.reward.max() == 1


def test_a2c_entropy_is_over_valid_actions(task):
    trainer = build_trainer(task, AGENT, segment=0)
    agent, history, states = collect_test_episodes(trainer)
    probabilities = np.asarray(jax.jit(agent.policy)(states).probs)
    assert all(not probabilities[step, :, step].any() for step in range(HORIZON))
    compute_loss = trainer.make_policy_loss(Rollout(history, states), 0.5)
    (_, diagnostics), gradients = jax.jit(jax.value_and_grad(compute_loss, 1, has_aux=True))(
        agent, states.hidden
    )
    expected = -np.sum(probabilities * np.log(probabilities + 1e-30), -1).mean()
    assert diagnostics["entropy"] == pytest.approx(expected, rel=1e-5)
    assert np.isfinite(gradients).all()


def test_ppo_ratio_starts_at_one_under_masks(task):
    trainer = build_trainer(task, AGENT, algorithm="ppo")
    agent, state = make_perturbed_agent(trainer)

    @jax.jit
    def collect_and_evaluate(state):
        batch = trainer.collect_batch(state, jax.random.key(0), jnp.float32(0.5))[0].swap_axes()
        compute_loss = trainer.make_policy_loss(batch, jnp.float32(0.5))
        return batch, compute_loss(agent, agent.unroll(batch.history))[1]

    batch, diagnostics = jax.device_get(collect_and_evaluate(state._replace(params=agent.params)))
    assert batch.history.steps.reward.max() == 1
    assert diagnostics["policy_loss"] == pytest.approx(-batch.targets.advantage.mean(), abs=1e-5)
    assert 0.6 < diagnostics["entropy"] <= np.log(2)


def test_mask_passes_through_a_stateful_wrapper():
    env = GymnaxAdapter.from_env(LogWrapper(RotatingMask()), RotatingMask.default_params, HORIZON)
    observation, _ = env.reset_env(jax.random.key(0), None)
    assert observation.tolist() == [0, 0, 1, 1]


def test_mask_passes_through_repeated_episodes():
    task = custom_task(RotatingMask(), horizon=2, episode_count=2)
    rewards = task.random_episodes.steps.reward
    assert len(rewards) == 4 and set(np.unique(rewards)) == {0, 1}


def test_mask_of_the_wrong_shape_is_refused():
    class WrongMask(Cue):
        def get_action_mask(self, state, params):
            return jnp.ones(3, bool)

    with pytest.raises(PcmetaError, match=r"get_action_mask returns shape \(3,\); .* \(2,\)"):
        custom_task(WrongMask())
