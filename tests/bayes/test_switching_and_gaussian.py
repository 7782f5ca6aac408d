"""The references of `reversal`, `two_step` and `gaussian`, against enumeration and closed forms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from pcmeta import make_task, solve
from pcmeta.bayes.gaussian import GaussianBelief
from pcmeta.envs.rollout import track_states


def enumerate_action_values(belief, steps, p, switch, common):
    """Compute Q by recursion over sources and rewards, without using the task's symmetry."""
    values = np.zeros(2)
    for source, reward in itertools.product((0, 1), repeat=2) if steps else ():
        reward_probabilities = np.where(np.arange(2) == source, p, 1 - p)
        joint = np.array([belief, 1 - belief]) * (
            reward_probabilities if reward else 1 - reward_probabilities
        )
        next_belief = joint @ [1 - switch, switch] / joint.sum()
        next_value = enumerate_action_values(next_belief, steps - 1, p, switch, common).max()
        source_probabilities = np.where(np.arange(2) == source, common, 1 - common)
        values += source_probabilities * joint.sum() * (reward + 0.95 * next_value)
    return values


@pytest.mark.parametrize(
    ("spec", "options"),
    [("reversal:", (0.8, 0.03, 1)), ("two_step:p=0.3,switch=0.2,common=0.7,", (0.3, 0.2, 0.7))],
)
def test_switching_values_equal_enumeration(spec, options):
    task = make_task(f"{spec}horizon=5")
    assert task.bayes.value == pytest.approx(
        enumerate_action_values(0.5, 5, *options).max(), abs=1e-5
    )
    action_values = task.bayes.belief_value(jnp.float32(0.31), 1) - task.bayes.gaps(
        jnp.float32(0.31), 1
    )
    np.testing.assert_allclose(action_values, enumerate_action_values(0.31, 4, *options), atol=1e-5)


@pytest.mark.parametrize(("gamma", "expected"), [(1, 45.8355), (0.95, 35.2965)])
def test_known_values_of_gaussian(gamma, expected):
    assert solve(f"gaussian:gamma={gamma}")["value"] == pytest.approx(expected, abs=3e-4)


def test_gaussian_mean_shifts_returns_and_its_default_keeps_the_identity():
    default, shifted = solve("gaussian"), solve("gaussian:mean=50")
    for name in ("value", "random"):
        assert shifted[name] - default[name] == pytest.approx(50 * (1 - 0.95**10) / 0.05)
    released_identity = f"gaussian:horizon=10,gamma=0.95,prior=10.0,noise={10**0.5}"
    assert make_task("gaussian:mean=0").identity == released_identity


@pytest.mark.parametrize("mean_difference", [0.0, 1.3, 500.0])
def test_the_last_two_pulls_of_gaussian_in_closed_form(mean_difference):
    reference = make_task("gaussian:horizon=3,prior=2,noise=3,gamma=1").bayes
    belief = GaussianBelief(jnp.array([1 + mean_difference, 1]), jnp.array([1, 0]))
    variance = 1 / (1 / 4 + np.array([1, 0]) / 9)
    update_std, normal = variance / np.sqrt(variance + 9), scipy.stats.norm
    next_max_mean = (
        1
        + mean_difference * normal.cdf(mean_difference / update_std)
        + update_std * normal.pdf(mean_difference / update_std)
    )
    action_values = reference.belief_value(belief, 1) - reference.gaps(belief, 1)
    np.testing.assert_allclose(
        action_values, belief.means + next_max_mean, rtol=1e-3 if mean_difference > 10 else 1e-5
    )


@pytest.mark.parametrize(
    "spec", ["reversal:switch=0.1", "two_step:p=1,switch=0", "gaussian:noise=8,mean=5"]
)
def test_simulated_returns_match_the_plan_and_views_round_trip(spec):
    task = make_task(f"{spec},horizon=12")
    (view,) = task.bayes.views().values()

    @jax.jit
    def simulate_policy(agent):
        history, _ = task.play(agent, jax.random.key(0), 20_000)
        last_beliefs = jax.tree.map(lambda leaf: leaf[-1], track_states(task.bayes, history))
        decoded = jax.vmap(lambda belief: view.write(view.read(belief), jnp.int32(11)))(
            last_beliefs
        )
        return 0.95 ** np.arange(12) @ history.steps.reward, last_beliefs, decoded

    for epsilon, planned in [(0.0, task.bayes.value), (1.0, task.bayes.random)]:
        returns, last_beliefs, decoded = jax.device_get(simulate_policy(task.bayes_agent(epsilon)))
        assert returns.mean() == pytest.approx(planned, abs=4 * float(scipy.stats.sem(returns)))
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), decoded, last_beliefs
        )
