"""The option `episode_count`: the wrapper, its references, and its specs."""

import functools

import jax
import numpy as np
import pytest
from support import MAZE_POMDP, Cue, Memoryless

from pcmeta import POMDP, PcmetaError, custom_task, make_task, pomdp_task, solve
from pcmeta.config.specs import TaskSpec
from pcmeta.envs.rollout import track_states, vmap_over_steps
from pcmeta.protocols import FiniteBeliefTracker, implements_protocol
from pcmeta.tasks.repeated import repeat_task


def collect_history(task, agent, rollout_count=500):
    collect = jax.jit(lambda: task.play(agent, jax.random.key(0), rollout_count)[0])
    return jax.device_get(collect())


def make_random_task(seed, terminal):
    rng = np.random.default_rng(seed)
    arrays = rng.dirichlet([1] * 3, (2, 3)), rng.dirichlet([1] * 2, (2, 3))
    model = POMDP(*arrays, rng.integers(-1, 2, (2, 3, 3, 2)), [0.6, 0.4, 0], terminal=terminal)
    return pomdp_task(model, horizon=2, gamma=0.9, episode_count=2)


def solve_by_enumeration(env, gamma):
    """Return the optimal return, by expectimax over weights on (start state, current state)."""
    model = env.inner.model
    transitions, observations = model.transitions.toarray(), model.observations.toarray()
    rewards = model.rewards.toarray()
    terminal = np.zeros(3, bool) if model.terminal is None else model.terminal

    def compute_value(weights, episode, step):
        if episode == env.episode_count or not weights.any():
            return 0
        return max(compute_action_value(weights, episode, step, action) for action in range(2))

    def compute_action_value(weights, episode, step, action):
        is_end = terminal | (step + 1 == env.episode_length)
        total = 0
        for observation, reward in np.ndindex(2, 3):
            has_reward = rewards[action, :, :, observation] == reward - 1
            joint = weights @ (transitions[action] * has_reward)
            joint *= observations[action, :, observation]
            total += (reward - 1) * joint.sum()
            total += gamma * compute_value(joint * ~is_end, episode, step + 1)
            total += gamma * compute_value(np.diag(joint @ is_end), episode + 1, 0)
        return total

    return compute_value(np.diag(model.start), 0, 0)


@pytest.mark.parametrize("spec", ["oracle:horizon=4", "tiger:horizon=4"])
def test_one_episode_leaves_the_task_unchanged(spec):
    task, single = make_task(spec), make_task(f"{spec},episode_count=1")
    assert (single, single.identity) == (task, task.identity)
    assert make_task(f"{spec},episode_count=2").identity == f"{task.identity},episode_count=2"


def test_bandit_keeps_its_means():
    task = make_task("oracle:horizon=2,episode_count=3")
    history = collect_history(task, Memoryless(*[0] * 10, 1))
    assert (history.steps.reward == history.steps.reward[0]).all()
    assert len(np.unique(history.steps.reward)) == 10
    np.testing.assert_array_equal(history.observations[:, 0, 0], [1, 0, 1, 0, 1, 0])
    assert history.ended is None


def test_early_termination_starts_the_next_episode_with_the_same_cue():
    task = make_task("tmaze:length=0,horizon=4,episode_count=3")
    history = collect_history(task, Memoryless(1, 1, 2, 0))
    for rollout in range(100):
        step_count = int(history.mask[:, rollout].sum())
        observations = np.asarray(history.observations)[:step_count, rollout]
        starts = np.flatnonzero(observations[:, -1])
        assert len(starts) == 3
        assert (observations[starts] == observations[0]).all()
        for rewards in np.split(history.steps.reward[:step_count, rollout], starts[1:]):
            assert not rewards[:-1].any()
            assert len(rewards) == 4 or (len(rewards) < 4 and rewards[-1] != 0)


def test_last_observation_is_kept_if_there_is_no_first_observation():
    history = collect_history(make_task("two_step:horizon=1,episode_count=2"), Memoryless(1, 1))
    assert (history.steps.observation[..., :2].sum(-1) == 1).all()
    assert history.steps.observation[..., 2].all()


def test_custom_environment_repeats_its_first_reset():
    task = repeat_task(custom_task(Cue()), 2)
    history = collect_history(task, Memoryless(1, 1))
    observations = np.asarray(history.observations)
    is_start = (observations[..., -1] * np.asarray(history.mask)) > 0
    assert (is_start.sum(0) == 2).all()
    assert (observations == observations[0])[is_start].all()
    assert len(np.unique(observations[0], axis=0)) > 1


@pytest.mark.parametrize("terminal", [None, [False, False, True], [True, False, False]])
def test_pomdp_reference_matches_enumeration(terminal):
    task = make_random_task(0, terminal)
    expected = solve_by_enumeration(task.env, task.gamma)
    assert (task.bayes.value, task.bayes.upper) == pytest.approx((expected, expected), abs=1e-9)


@pytest.mark.parametrize(
    "make_repeated_task",
    [
        functools.partial(make_random_task, 1, [False, False, True]),
        functools.partial(make_task, "bernoulli:horizon=2,episode_count=3"),
    ],
)
def test_bayes_agent_attains_its_value_and_predicts_each_step(make_repeated_task):
    task = make_repeated_task()
    history = collect_history(task, task.bayes_agent(), 20_000)
    returns = task.gamma ** np.arange(task.horizon) @ history.steps.reward
    assert returns.mean() == pytest.approx(task.bayes.value, abs=4 * returns.std() / 20_000**0.5)

    @jax.jit
    def compute_step_probabilities(bayes, history):
        beliefs, steps = track_states(bayes, history), history.steps
        probabilities, outcomes = vmap_over_steps(bayes.outcomes)(beliefs, steps.action)
        is_observed = (outcomes.observation == steps.observation[:, :, None]).all(-1)
        return (probabilities * is_observed * (outcomes.reward == steps.reward[..., None])).sum(-1)

    assert (compute_step_probabilities(task.bayes, history) > 0)[history.mask > 0].all()


def test_bandit_reference_is_that_of_one_long_episode():
    repeated, single = make_task("gaussian:horizon=5,episode_count=2"), make_task("gaussian")
    assert repeated.reference_returns[:3] == single.reference_returns[:3]
    assert repeated.reference_info.has_action_values
    assert not implements_protocol(repeated.bayes, FiniteBeliefTracker)


@pytest.mark.parametrize("family", ["tmaze", "reversal", "cart", "dynamic", "gaussian"])
def test_no_reference_without_a_cheap_exact_model(family):
    assert not make_task(f"{family}:horizon=50,episode_count=3").has_reference


def test_solve_repeats_a_file(tmp_path):
    (tmp_path / "maze.POMDP").write_text(MAZE_POMDP)
    spec = f"{tmp_path}/maze.POMDP:horizon=2,episode_count=3"
    assert solve(spec)["horizon"] == 6
    assert TaskSpec.from_string(spec).format_with_options({"horizon": 2}) == spec


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tiger:episode_count=0", "episode_count must be"),
        ("tmaze:episode_count=11", r"at most 10000, not 11 \* 1000"),
        ("gymnax:CartPole-v1,horizon=5,bootstrap=true,episode_count=2", "bootstrap must be false"),
    ],
)
def test_invalid_repetition_is_rejected(spec, message):
    with pytest.raises(PcmetaError, match=message):
        make_task(spec)


def make_cue_with_own_option(episode_count=1):
    return Cue(prize=episode_count)


@pytest.mark.parametrize("count", [1, 3])
def test_a_factorys_own_episode_count_reaches_it_and_does_not_repeat(count, monkeypatch):
    monkeypatch.setattr("support.make_cue", make_cue_with_own_option, raising=False)
    task = make_task(f"python:support.make_cue:horizon=3,episode_count={count}")
    assert (task.horizon, task.original_env.env.prize) == (3, count)


def test_a_python_spec_without_that_option_is_repeated():
    task = make_task("python:support.Cue:horizon=3,episode_count=2")
    assert (task.horizon, task.env.episode_count) == (6, 2)
    with pytest.raises(PcmetaError, match="episode_count must be an integer from 1 to 100, not 0"):
        make_task("python:support.Cue:horizon=3,episode_count=0")
