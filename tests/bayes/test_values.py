"""Planned values against published ones, closed forms, and the agents' own simulated returns."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
from support import Memoryless

from pcmeta import GittinsAgent, evaluate, make_task, solve
from pcmeta.bayes import bernoulli, gittins
from pcmeta.bayes.gittins import GittinsReference, compute_gittins_indices
from pcmeta.envs.bernoulli import BernoulliBandit
from pcmeta.pomdp import planning

BOUNDED_SPEC = "dynamic:variant=asymmetric_reward,horizon=20"


@functools.cache
def get_planned_task(spec):
    """Return a planned task. The inexact plan gets a small budget, so it has few alpha vectors."""
    task = make_task(spec)
    with mock.patch.object(
        planning, "BASE_BUDGET", planning.BASE_BUDGET / (100 if spec == BOUNDED_SPEC else 1)
    ):
        assert task.bayes
    return task


# From independent float64 dynamic programming.
@pytest.mark.parametrize(
    ("spec", "key", "expected", "tolerance"),
    [
        ("bernoulli", "value", 10.855126655, 1e-9),
        ("bernoulli", "random", 8.714878434, 1e-9),
        ("bernoulli", "gittins", 10.853521, 1e-6),
        ("bernoulli", "greedy", 10.789956, 1e-6),
        ("bernoulli:horizon=2,gamma=1", "value", 13 / 12, 1e-12),
        ("bernoulli:horizon=10", "value", 4.794504160, 1e-9),
        ("bernoulli:gamma=1", "value", 25.446876777, 1e-9),
        ("oracle", "value", 22.040810937, 1e-9),
        ("oracle", "random", 7.008023621, 1e-9),
        ("oracle:horizon=1", "value", 1.4, 1e-12),
        ("oracle:horizon=2", "value", 5.3, 1e-12),
        ("tiger", "value", 2.264072, 1e-6),
        ("tiger:accuracy=0.7,horizon=30", "value", -2.981988, 1e-6),
        ("tiger:stay=0.9,horizon=30", "value", -8.78933, 1e-5),
        ("dynamic:variant=asymmetric_transition", "value", 11.765, 1e-3),
        ("cart", "value", -3.682, 1e-3),
    ],
)
def test_known_values(spec, key, expected, tolerance):
    assert solve(get_planned_task(spec))[key] == pytest.approx(expected, abs=tolerance)


def test_gittins_indices():
    table = compute_gittins_indices(BernoulliBandit(), 3, 0.95)
    assert [table[0, 0], table[1, 0], table[0, 1]] == pytest.approx(
        [0.7614, 0.8381, 0.5601], abs=1e-4
    )
    assert compute_gittins_indices(BernoulliBandit(), 1, 0.9)[0, 0] == pytest.approx(
        0.7029, abs=1e-4
    )


@jax.jit
def sample_rewards(task, agent):
    return task.play(agent, jax.random.key(0), 15_000)[0].steps.reward


def estimate_return(task, agent):
    """Return the simulated mean return, with a tolerance of four standard errors."""
    returns = task.gamma ** np.arange(task.horizon) @ np.asarray(sample_rewards(task, agent), float)
    return pytest.approx(returns.mean(), abs=4 * returns.std() / len(returns) ** 0.5 + 1e-5)


@pytest.mark.parametrize(
    "spec",
    [
        "bernoulli",
        "bernoulli:arms=3,alpha=0.5,beta=2,horizon=9",
        "oracle",
        "tiger",
        "tiger:stay=0.9,horizon=12",
        "dynamic:horizon=8",
        BOUNDED_SPEC,
        "cart:horizon=8",
    ],
)
def test_simulated_returns_match_the_plan(spec):
    task = get_planned_task(spec)
    assert task.bayes.value == estimate_return(task, task.bayes_agent())
    assert task.bayes.random == estimate_return(task, task.bayes_agent(epsilon=1.0))


def test_the_uniform_return_of_cart():
    steps = np.arange(30)
    # After t + 1 actions the position has variance (t + 2) 0.01 / 3, so clipping is negligible.
    expected = -(0.95**steps) @ (1 + (steps + 2) * 0.01 / 3 + 0.01 / 3)
    assert get_planned_task("cart").bayes.random == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("spec", ["bernoulli", "oracle", "tiger", BOUNDED_SPEC, "cart:horizon=8"])
def test_the_regret_estimator_is_unbiased_off_the_optimal_path(spec):
    task = get_planned_task(spec)
    agent = task.bayes_agent(epsilon=0.3)
    assert evaluate(task, agent, steps=10_000 * task.horizon)["return"] == estimate_return(
        task, agent
    )


def test_scores_of_the_optimal_uniform_and_gittins_policies():
    task = get_planned_task("bernoulli")
    assert evaluate(task, task.bayes_agent(), 1)["regret"] == 0
    assert evaluate(task, Memoryless(1, 1))["score"] == pytest.approx(0, abs=0.025)
    result = evaluate(task, GittinsAgent.plan(40, 0.95))
    assert result["return"] == pytest.approx(10.853521, abs=4 * result["sem"])


def test_references_are_read_in_float64_and_x64_stays_off():
    reference = get_planned_task("bernoulli:horizon=2,gamma=1").bayes
    with jax.enable_x64():
        gaps = np.asarray(jax.jit(type(reference).gaps)(reference, np.array([[1, 1], [0, 0]]), 1))
    np.testing.assert_allclose(gaps, [0, 2 / 3 - 1 / 2], rtol=1e-14)
    assert jax.numpy.zeros(1).dtype == np.float32


def test_reference_above_the_size_limit_is_sampled_and_marked_not_optimal(monkeypatch):
    exact = solve("bernoulli:arms=3,horizon=12")
    monkeypatch.setattr(bernoulli, "MAX_PLAN_ENTRIES", 10)
    monkeypatch.setattr(gittins, "_SAMPLE_BUDGET", 2_000_000)
    task = make_task("bernoulli:arms=3,horizon=12")
    result = solve(task)
    assert isinstance(task.bayes, GittinsReference)
    assert (result["reference"], result["upper"]) == ("not optimal", None)
    assert result["value"] == pytest.approx(exact["gittins"], abs=4 * result["value_sem"])
    with jax.enable_x64():
        assert make_task("bernoulli:arms=3,horizon=12").bayes.value == result["value"]
