"""Validation and conversion of a user's gymnax environment."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from support import Cue, Memoryless

from pcmeta import PcmetaError, custom_task, evaluate, make_task

StepResults = collections.namedtuple("StepResults", "observation state reward terminated info")


def override_methods(**methods):
    """Return a `Cue` environment in which `methods` replace the inherited ones."""
    return type("ModifiedCue", (Cue,), methods)()


def override_step_result(name, compute_value):
    """Return a `Cue` whose `step_env` result `name` is `compute_value` of the original results."""

    def step_env(*args):
        results = StepResults(*Cue.step_env(*args))
        return tuple(results._replace(**{name: compute_value(results)}))

    return override_methods(step_env=step_env)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (object(), "has no reset_env"),
        (
            override_methods(step_env=lambda *args: Cue.step_env(*args)[:4]),
            "must return .observation, state, reward.* not 4 values",
        ),
        (
            override_step_result("observation", lambda results: results.observation[:1]),
            "observation from step_env",
        ),
        (
            override_step_result("state", lambda results: results.state.replace(cue=jnp.zeros(2))),
            "state from step_env",
        ),
        (
            override_step_result("reward", lambda results: results.observation),
            "reward must be one number",
        ),
        (
            override_step_result("reward", lambda results: 1 if results.terminated else 0),
            "step_env fails under jit",
        ),
        (
            override_step_result("reward", lambda results: results.reward * jnp.nan),
            "rewards that are NaN",
        ),
        (override_methods(reset_env=lambda *_: jnp.zeros(2)), "reset_env must return"),
        (
            override_methods(action_space=lambda *_: spaces.Box(0, np.inf, (1,))),
            r"finite bounds .* high=\[inf\]",
        ),
        (override_methods(action_space=lambda *_: spaces.Tuple([])), "Discrete or Box, not Tuple"),
    ],
)
def test_invalid_environment_raises_a_specific_error(env, message):
    with pytest.raises(PcmetaError, match=message):
        custom_task(env)


def test_integer_rewards_out_of_bounds_observations_and_an_unreached_limit_are_accepted():
    task = custom_task(Cue())
    history, _ = task.play(Memoryless(1, 0), jax.random.key(0), 8)
    assert task.horizon == 3
    assert history.steps.reward.dtype == np.float32
    # The true last observation, and not that of an automatic reset.
    np.testing.assert_array_equal(history.steps.observation[-1], [[0, 3]] * 8)


def test_task_without_a_reference_has_a_return_and_no_score():
    metrics = evaluate(custom_task(Cue(), gamma=0.5), Memoryless(1, 1), steps=30_000)
    assert metrics["return"] == pytest.approx(0.5 * 0.25, abs=4 * metrics["sem"])
    assert np.isnan([metrics["score"], metrics["regret"]]).all()


@pytest.mark.parametrize(
    ("spec", "horizon"),
    [
        ("gymnax:MemoryChain-bsuite", 6),
        ("gymnax:BernoulliBandit-misc", 100),
        ("gymnax:BernoulliBandit-misc:horizon=150", 150),
        ("gymnax:CartPole-v1", 500),  # a random policy ends early, and a good one does not
        ("gymnax:Breakout-MinAtar", 1000),  # most random episodes end on one early step
        ("gymnax:DeepSea-bsuite:size=4", 4),
        ("gymnax:MemoryChain-bsuite:num_bits=2,memory_length=3", 4),
        ("python:support.Cue:prize=2", 3),
    ],
)
def test_horizon_is_inferred_from_the_environment(spec, horizon):
    assert make_task(spec).horizon == horizon


def test_step_may_return_a_python_reward_and_sample_a_poisson():
    def step_env(self, key, state, action, params):
        observation, state, *_ = Cue.step_env(self, key, state, action, params)
        return observation + jax.random.poisson(key, 1.0), state, 2, False, {}

    task = custom_task(override_methods(step_env=step_env), horizon=2, gamma=1)
    assert evaluate(task, Memoryless(1, 1), steps=1)["return"] == 4


def test_horizon_is_not_inferred_from_lengths_that_depend_on_actions():
    def terminate_unless_action_is_zero(self, key, state, action, params):
        *rest, is_last, info = Cue.step_env(self, key, state, action, params)
        return *rest, is_last & (action > 0), info

    methods = {
        "step_env": terminate_unless_action_is_zero,
        "action_space": lambda *_: spaces.Discrete(1000),
    }
    assert custom_task(override_methods(**methods)).horizon == 1000
    for limit, message in [(1, "no step limit"), (5000, "a limit of 5,000")]:
        with pytest.raises(PcmetaError, match=f"{message}.* needs a horizon"):
            custom_task(override_methods(**methods), environment.EnvParams(limit))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("sise=4", "unknown option 'sise'; did you mean 'size'"),
        ("xyz=4", "unknown option 'xyz'; choose from horizon.*size.*unscaled_move_cost"),
        ("deterministic=no", "deterministic must be true or false"),
        ("size=big", "size must be a number"),
        ("size=-1", "could not load"),
    ],
)
def test_environment_options_in_a_spec_are_validated(options, message):
    with pytest.raises(PcmetaError, match=message):
        make_task(f"gymnax:DeepSea-bsuite:{options}")


def test_parameter_in_a_spec_reaches_the_environment():
    task = make_task("gymnax:DeepSea-bsuite:size=2,randomize_actions=false,unscaled_move_cost=0.25")
    assert evaluate(task, Memoryless(0, 1), steps=1)["total_return"] == 0.75


def test_discrete_observation_outside_its_space_raises():
    def reset_env(self, key, params):
        return 0, Cue.reset_env(self, key, params)[1]

    def step_env(self, key, state, action, params):
        return state.time + 1, *Cue.step_env(self, key, state, action, params)[1:]

    space = {"observation_space": lambda *_: spaces.Discrete(3)}
    with pytest.raises(PcmetaError, match=r"outside its observation_space, Discrete\(3\)"):
        custom_task(override_methods(reset_env=reset_env, step_env=step_env, **space))


def test_total_return_and_episode_length_are_undiscounted():
    metrics = evaluate(
        custom_task(Cue(prize=0, offset=2), horizon=7, gamma=0.5), Memoryless(1, 1), 1
    )
    expected = {"return": 3.5, "total_return": 6, "episode_length": 3, "horizon": 7, "gamma": 0.5}
    assert {name: metrics[name] for name in expected} == expected
    tiger_metrics = evaluate(make_task("tiger:horizon=4"), Memoryless(1, 0, 0), 1)
    assert (tiger_metrics["total_return"], tiger_metrics["episode_length"]) == (-4, 4)
