"""Beliefs and plans against brute-force enumeration."""

import functools
import itertools

import jax
import numpy as np
import pytest
import scipy.stats

from pcmeta import POMDP, make_task, pomdp_task
from pcmeta.envs.oracle import PAYOUTS
from pcmeta.envs.rollout import map_over_timesteps, track_states, vmap_over_steps
from pcmeta.protocols import Experience
from pcmeta.utils.pytrees import index_tree
from tests.pomdp.random_models import to_dense_arrays


def sample_exploring_episodes(task, episodes=12):
    """Return the steps, mask, beliefs, expected rewards and gaps, in float64."""
    collect = jax.jit(lambda agent: task.play(agent, jax.random.key(1), episodes)[0])
    history = collect(task.bayes_agent(epsilon=0.9))

    @jax.jit
    def evaluate_reference(bayes, history):
        beliefs = track_states(bayes, history)
        means = vmap_over_steps(bayes.expected_rewards)(beliefs)
        return history.steps, history.mask, beliefs, means, map_over_timesteps(bayes.gaps, beliefs)

    with jax.enable_x64():
        return jax.device_get(evaluate_reference(task.bayes_in_float64, history))


def test_bernoulli_against_integration_and_recursion():
    task = make_task("bernoulli:arms=3,alpha=2,beta=3,horizon=5,gamma=0.8")
    steps, _, _, means, gaps = sample_exploring_episodes(task)
    mean_grid = np.linspace(0, 1, 20_001)

    @functools.cache
    def integrate_posterior_mean(outcomes):
        likelihood = np.prod(
            [mean_grid if is_success else 1 - mean_grid for is_success in outcomes], axis=0
        )
        return np.average(mean_grid, weights=scipy.stats.beta.pdf(mean_grid, 2, 3) * likelihood)

    @functools.cache
    def compute_action_values(pulls):
        if len(pulls) == 5:
            return np.zeros(3)
        values = []
        for arm in range(3):
            p = integrate_posterior_mean(
                tuple(is_success for pulled_arm, is_success in pulls if pulled_arm == arm)
            )
            failure_value, success_value = (
                compute_action_values(tuple(sorted([*pulls, (arm, reward)]))).max()
                for reward in (0, 1)
            )
            values.append(p * (1 + 0.8 * success_value) + (1 - p) * 0.8 * failure_value)
        return np.array(values)

    for step, episode in np.ndindex(5, 12):
        pulls = tuple(zip(steps.action[:step, episode], steps.reward[:step, episode], strict=True))
        action_values = compute_action_values(pulls)
        np.testing.assert_allclose(
            gaps[step, episode], action_values.max() - action_values, atol=1e-7
        )
        assert means[step, episode, 0] == pytest.approx(
            integrate_posterior_mean(
                tuple(reward for pulled_arm, reward in pulls if pulled_arm == 0)
            )
        )


def test_oracle_rewards_in_float64_after_float32():
    bayes = make_task("oracle").bayes
    belief, compiled = bayes.initial_state(np.zeros(0)), jax.jit(bayes.expected_rewards)
    float32_rewards = compiled(belief)
    with jax.enable_x64():
        np.testing.assert_allclose(bayes.expected_rewards(belief), float32_rewards, rtol=1e-6)


def test_oracle_belief_matches_enumeration_of_targets():
    steps, _, beliefs, _, _ = sample_exploring_episodes(make_task("oracle"), 100)
    is_consistent = np.isclose(PAYOUTS.T[steps.action], steps.reward[..., None])
    np.testing.assert_array_equal(beliefs.candidates[1:], np.cumprod(is_consistent, 0)[:-1])


def test_oracle_payout_of_one_identifies_the_tenth_arm():
    bayes = make_task("oracle").bayes
    belief = bayes.update(bayes.initial_state(None), Experience(10, 1.0, None))
    assert np.flatnonzero(belief.candidates).tolist() == [9]


def make_random_task():
    rng = np.random.default_rng(0)
    arrays = rng.dirichlet([1] * 3, (2, 3)), rng.dirichlet([1] * 2, (2, 3))
    return pomdp_task(POMDP(*arrays, rng.integers(0, 2, (2, 3, 3, 2)) * 0.1, [0.5, 0.3, 0.2]), 4)


@pytest.mark.parametrize(
    "task_factory",
    [
        make_random_task,
        lambda: make_task("tiger:stay=0.9,horizon=4"),
        lambda: make_task("dynamic:horizon=4"),
    ],
)
def test_finite_filter_matches_enumeration_of_state_paths(task_factory):
    task = task_factory()
    model, (steps, mask, beliefs, _, _) = task.env.model, sample_exploring_episodes(task, 30)
    states = len(model.start)
    transitions, observations, rewards = to_dense_arrays(model)
    assert mask[2].any()
    for step, episode in np.argwhere(mask):
        posterior = np.zeros(states)
        for path in itertools.product(range(states), repeat=step + 1):
            probability = model.start[path[0]]
            for k in range(step):
                action, reward, observation = index_tree(steps, (k, episode))
                is_observed = np.isclose(rewards[action, path[k], path[k + 1]], reward)
                is_observed = is_observed * (observation if observation.size else 1)
                probability *= transitions[action, path[k], path[k + 1]]
                probability *= observations[action, path[k + 1]] @ is_observed
            posterior[path[-1]] += probability
        np.testing.assert_allclose(beliefs[step, episode], posterior / posterior.sum(), atol=1e-12)


def test_cart_belief_matches_the_likelihood_ratio():
    steps, _, beliefs, _, _ = sample_exploring_episodes(make_task("cart:horizon=5"))
    position, action = steps.observation[..., 0], steps.action[..., 0]
    right, left = (
        scipy.stats.norm.logpdf(
            steps.reward, -((position - goal) ** 2) - 0.01 * action**2, 0.1
        ).cumsum(0)
        for goal in (1, -1)
    )
    np.testing.assert_allclose(beliefs.log_odds[1:], (right - left)[:-1], atol=1e-4)


@pytest.mark.parametrize(
    "spec", ["bernoulli", "bernoulli:arms=3,horizon=6", "oracle", "tiger", "cart:horizon=5"]
)
def test_projection_keeps_true_states_and_is_idempotent(spec):
    task = make_task(spec)
    collect = jax.jit(lambda agent: task.play(agent, jax.random.key(0), 20)[1])
    for name, epsilon in [("paper", 0.0), ("full", 0.5)]:
        agent = task.bayes_agent(epsilon)
        view = agent.views()[name]
        project = jax.jit(
            functools.partial(
                map_over_timesteps,
                lambda vector, step, view=view: view.read(view.write(vector, step)),
            )
        )
        vectors = np.asarray(jax.jit(vmap_over_steps(view.read))(collect(agent)))
        np.testing.assert_allclose(project(vectors), vectors, atol=1e-5)
        noise = np.random.default_rng(0).standard_normal(vectors.shape, np.float32)
        projected = np.asarray(project(vectors + 3 * noise))
        np.testing.assert_allclose(project(projected), projected, atol=1e-5)
        if spec.startswith("bernoulli"):
            assert (projected[..., ::2].sum(-1) == np.arange(task.horizon)[:, None]).all()
            assert (
                (projected[..., 1::2] >= 0) & (projected[..., 1::2] <= projected[..., ::2])
            ).all()
