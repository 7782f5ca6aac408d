"""The four memory tasks against their definitions, and their references against enumeration."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest

from pcmeta import PcmetaError, make_task
from pcmeta.bayes.rocksample import baselines
from pcmeta.envs.rocksample import RockSampleState
from pcmeta.envs.rollout import map_over_timesteps, vmap_over_steps
from pcmeta.utils.pytrees import index_tree

TMAZE_SPEC = "tmaze:length=1,horizon=12"
REPEAT_PREVIOUS_SPEC = "repeat_previous:cards=8,k=3,gamma=0.9"
COUNT_RECALL_SPEC = "count_recall:cards=6"
ROCKSAMPLE_SPEC = "rocksample:size=3,rocks=3,horizon=30,gamma=0.9"
EPISODE_COUNT = 3000

get_task = functools.cache(make_task)


@functools.partial(jax.jit, static_argnums=0)
def _collect_episodes(task, agent):
    history, states = task.play(agent, jax.random.key(0), EPISODE_COUNT)
    return history, states.belief, map_over_timesteps(agent.reference.gaps, states.belief)


@functools.cache
def get_episodes(spec, epsilon):
    """Return episodes of the `epsilon`-greedy policy, with the belief and gaps at each step."""
    return jax.device_get(_collect_episodes(get_task(spec), get_task(spec).bayes_agent(epsilon)))


def get_uniform_episodes(spec):
    return get_episodes(spec, 1.0)[0]


def estimate_mean(samples):
    """Return the mean of `samples`, with a tolerance of four standard errors."""
    samples = np.asarray(samples, float)
    return pytest.approx(samples.mean(), abs=4 * samples.std() / len(samples) ** 0.5 + 1e-5)


def stack_observations(history):
    return np.concatenate([history.first_observation[None], history.steps.observation])


def test_tmaze_follows_its_definition():
    history = get_uniform_episodes(TMAZE_SPEC)
    observations, (actions, rewards, _) = stack_observations(history).argmax(-1), history.steps
    assert np.mean(observations[0]) == pytest.approx(0.5, abs=0.04)
    assert set(rewards.ravel()) == set(np.float32([-0.1, 0, 4]))
    for episode in range(300):
        cell, cue = 0, observations[0, episode]
        for timestep, action in enumerate(actions[:, episode]):
            assert observations[timestep, episode] == [cue, 2, 3][cell]
            is_final_turn = cell == 2 and action < 2
            assert history.ended[timestep, episode] == is_final_turn
            assert rewards[timestep, episode] == np.float32(
                is_final_turn * (4 if action == cue else -0.1)
            )
            if is_final_turn:
                break
            cell = {2: min(cell + 1, 2), 3: max(cell - 1, 0)}.get(action, cell)


def test_repeat_previous_follows_its_definition():
    history = get_uniform_episodes(REPEAT_PREVIOUS_SPEC)
    observations, (actions, rewards, _) = stack_observations(history), history.steps
    assert (observations.sum(0) == 2).all() and not observations[-1].any()
    assert not rewards[:3].any()
    np.testing.assert_allclose(
        rewards[3:], np.where(actions[3:] == observations[:5].argmax(-1), 0.2, -0.2)
    )


def test_count_recall_follows_its_definition():
    history = get_uniform_episodes(COUNT_RECALL_SPEC)
    observations, (actions, rewards, _) = stack_observations(history), history.steps
    cards, queries = observations[..., :2], observations[..., 2:]
    assert (observations.sum(0) == 3).all() and actions.max() == 3
    assert (cards * queries)[:-1].sum(-1).mean() == pytest.approx(0.5, abs=0.02)  # independent
    for timestep in range(6):
        count = (cards[:timestep] * queries[timestep]).sum((0, 2))
        np.testing.assert_allclose(
            rewards[timestep], np.where(actions[timestep] == count, 1, -1) / 6, rtol=1e-6
        )


def test_rocksample_follows_its_definition():
    history, rocks = (
        get_uniform_episodes(ROCKSAMPLE_SPEC),
        get_task(ROCKSAMPLE_SPEC).env.rock_cells.tolist(),
    )
    observations, (actions, rewards, _) = stack_observations(history), history.steps
    first_samples = []
    for episode in range(400):
        row, column, sampled_cells = 1, 0, set()
        for timestep, action in enumerate(actions[:, episode]):
            assert np.flatnonzero(observations[timestep, episode, :6]).tolist() == [row, 3 + column]
            assert (
                np.abs(observations[timestep + 1, episode, 6:]) == (action == np.arange(5, 8))
            ).all()
            cell, reward, is_exit = (
                3 * row + column,
                rewards[timestep, episode],
                column == action == 2,
            )
            assert history.ended[timestep, episode] == is_exit
            if action == 4 and cell in set(rocks) - sampled_cells:
                first_samples.append(reward)
                sampled_cells.add(cell)
            else:
                assert reward == 10 * is_exit - 10 * (action == 4 and cell in sampled_cells)
            if is_exit:
                break
            row = {0: min(row + 1, 2), 1: max(row - 1, 0)}.get(action, row)
            column = {2: column + 1, 3: max(column - 1, 0)}.get(action, column)
    assert set(first_samples) == {-10, 10}
    assert estimate_mean(first_samples) == 0


def test_sensor_accuracy_decays_with_distance():
    env = make_task("rocksample:size=11,rocks=11").env
    # Rock 10 is at (9, 9), and the rover at (0, 5).
    accuracy = (1 + 2 ** (-np.hypot(9, 4) / 20)) / 2
    step = jax.jit(env.step_with_noise)
    for good, sign in (1 << 10, 1), ((1 << 10) - 1, -1):
        state = RockSampleState(time=0, cell=env.start_cell, good=good)
        readings = [step(accuracy + offset, state, 15).observation[-1] for offset in (-1e-4, 1e-4)]
        assert readings == [sign, -sign]


def test_default_horizon_of_a_card_game_is_the_deck_size():
    task = make_task("repeat_previous:cards=156,k=64")
    assert (task.horizon, task.gamma, task.env.can_end_early) == (156, 1, False)
    assert make_task("count_recall:horizon=52").identity == make_task("count_recall").identity


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("repeat_previous:cards=50", "cards must be a multiple of the 4 suits"),
        ("repeat_previous:cards=32", r"k must be less than cards \(32\), not 32"),
        ("count_recall:cards=7", "cards must be even"),
        ("count_recall:horizon=53", "horizon must be at most the game's 52 steps"),
        ("rocksample:size=2", "rocks must be at most 3"),
    ],
)
def test_inconsistent_options_raise_errors(spec, message):
    with pytest.raises(PcmetaError, match=f"{spec}: {message}"):
        make_task(spec)


@pytest.mark.parametrize(
    "spec", [TMAZE_SPEC, REPEAT_PREVIOUS_SPEC, COUNT_RECALL_SPEC, ROCKSAMPLE_SPEC]
)
def test_planned_values_and_regret_match_simulated_returns(spec):
    task = get_task(spec)
    discounts = task.gamma ** np.arange(task.horizon)
    for epsilon, planned in (0.0, task.bayes.value), (1.0, task.bayes.random), (0.3, None):
        history, _, gaps = get_episodes(spec, epsilon)
        returns = discounts @ history.steps.reward
        chosen_gaps = np.take_along_axis(gaps, history.steps.action[..., None], -1)[..., 0]
        assert task.bayes.value == estimate_mean(returns + discounts @ (chosen_gaps * history.mask))
        assert planned is None or planned == estimate_mean(returns)


@pytest.mark.parametrize(
    ("spec", "value", "random", "blind"),
    [
        ("tmaze", 4 * 0.99**11, None, 1.95 * 0.99**11),
        ("tmaze:horizon=12", 4 * 0.99**11, 1.95 * 0.99**11 / 4**11 / 2, 1.95 * 0.99**11),
        ("tmaze:horizon=11", 0, 0, 0),
        ("repeat_previous", 1, -0.5, -0.5),
        ("repeat_previous:horizon=40", 8 / 72, -4 / 72, -4 / 72),
        # The likeliest count has the probabilities 1, 1/2, 2/3 and 1/2.
        ("count_recall:cards=4", 1, -1 / 3, (1 + 0 + 1 / 3 + 0) / 4),
    ],
)
def test_closed_forms(spec, value, random, blind):
    bayes = make_task(spec).bayes
    assert [bayes.value, bayes.blind] == pytest.approx([value, blind], rel=1e-12)
    assert random is None or bayes.random == pytest.approx(random, rel=1e-12)


def compute_outcome_probabilities(spec, episodes):
    """Return the probability that `outcomes` gives each observed step, [time, episodes]."""
    history, beliefs, _ = get_episodes(spec, 1.0)
    steps, beliefs = index_tree((history.steps, beliefs), np.s_[:, :episodes])
    probabilities, outcomes = jax.jit(vmap_over_steps(get_task(spec).bayes.outcomes))(
        beliefs, steps.action
    )
    is_same_observation = np.all(
        np.asarray(outcomes.observation) == steps.observation[:, :, None], -1
    )
    return np.sum(
        np.asarray(probabilities)
        * is_same_observation
        * np.isclose(outcomes.reward, steps.reward[..., None]),
        -1,
    )


@pytest.mark.parametrize(
    ("spec", "deal_count"), [(REPEAT_PREVIOUS_SPEC, 2520 / 4), (COUNT_RECALL_SPEC, (20 / 2) ** 2)]
)
def test_card_outcomes_give_every_deal_the_same_probability(spec, deal_count):
    """`deal_count` counts the orders of the decks that begin with a given first card."""
    np.testing.assert_allclose(
        compute_outcome_probabilities(spec, 50).prod(0), 1 / deal_count, rtol=1e-5
    )


def step_known_rocks(env, cell, good, action, accuracy):
    """Return each reading's probability, the reward, the next cell and the rocks' next states."""
    rocks, (row, column), last = env.rock_cells.tolist(), divmod(cell, env.size), env.size - 1
    if action >= 5:
        p_correct = accuracy(math.dist((row, column), divmod(rocks[action - 5], env.size)))
        sign = 1 if good[action - 5] else -1
        return {sign: p_correct, -sign: 1 - p_correct}, 0, cell, good
    if action == 4 and cell in rocks:
        next_good = tuple(
            is_good and rock != cell for is_good, rock in zip(good, rocks, strict=True)
        )
        return {0: 1}, 10 if good[rocks.index(cell)] else -10, cell, next_good
    if action == 2 and column == last:
        return {0: 1}, 10, None, good
    row, column = row + (action == 0) - (action == 1), column + (action == 2) - (action == 3)
    return {0: 1}, 0, min(max(row, 0), last) * env.size + max(column, 0), good


def compute_sensor_accuracy(distance):
    return (1 + 2 ** (-distance / 20)) / 2


def enumerate_rock_branches(env, cell, joint, action, accuracy=compute_sensor_accuracy):
    """Return the unnormalised joint posterior of the rocks, by (reading, reward, next cell)."""
    branches = {}
    for good, weight in joint.items():
        readings, reward, next_cell, next_good = step_known_rocks(env, cell, good, action, accuracy)
        for reading, probability in readings.items():
            if probability:
                branch = branches.setdefault((reading, reward, next_cell), {})
                branch[next_good] = branch.get(next_good, 0) + weight * probability
    return branches


def make_rock_prior(env):
    return dict.fromkeys(itertools.product([False, True], repeat=env.rocks), 0.5**env.rocks)


def test_the_rock_belief_against_the_joint_posterior():
    env, (history, beliefs, _) = get_task(ROCKSAMPLE_SPEC).env, get_episodes(ROCKSAMPLE_SPEC, 1.0)
    probabilities = compute_outcome_probabilities(ROCKSAMPLE_SPEC, 20)
    lengths = np.int32(history.mask.sum(0))
    for episode in range(20):
        cell, joint = env.start_cell, make_rock_prior(env)
        for timestep in range(lengths[episode]):
            marginals = np.average(list(joint), 0, list(joint.values()))
            np.testing.assert_allclose(
                beliefs.good_probabilities[timestep, episode], marginals, atol=1e-4
            )
            assert beliefs.cell[timestep, episode] == cell
            action, reward, observations = index_tree(history.steps, (timestep, episode))
            branches, total_weight = (
                enumerate_rock_branches(env, cell, joint, int(action)),
                sum(joint.values()),
            )
            (observed_key,) = (
                key for key in branches if key[:2] == (observations[6:].sum(), reward)
            )
            cell, joint = observed_key[2], branches[observed_key]
            assert probabilities[timestep, episode] == pytest.approx(
                sum(joint.values()) / total_weight, abs=1e-4
            )


def run_expectimax(env, horizon, gamma, accuracy):
    """Return the optimal return, by expectimax over all histories."""

    @functools.cache
    def compute_value(cell, joint, steps_left):
        if cell is None or not steps_left:
            return 0
        action_values = np.zeros(env.actions.count)
        for action in range(len(action_values)):
            branches = enumerate_rock_branches(env, cell, dict(joint), action, accuracy)
            for (_, reward, next_cell), branch in branches.items():
                probability = sum(branch.values())
                posterior = tuple(
                    sorted(
                        (good, round(weight / probability, 12)) for good, weight in branch.items()
                    )
                )
                action_values[action] += probability * (
                    reward + gamma * compute_value(next_cell, posterior, steps_left - 1)
                )
        return action_values.max()

    return compute_value(env.start_cell, tuple(make_rock_prior(env).items()), horizon)


def test_the_rock_bounds_against_expectimax():
    task = make_task("rocksample:size=2,rocks=2,horizon=7,gamma=0.9")
    bayes, best = task.bayes, run_expectimax(task.env, 7, 0.9, compute_sensor_accuracy)
    assert bayes.blind == 9 < 0.97 * best < bayes.value <= best + 1e-9 < bayes.upper
    env = make_task("rocksample:size=3,rocks=2").env
    perfect = run_expectimax(env, 12, 0.9, lambda distance: 1)
    assert baselines.compute_upper_bound(env, 0.9) == pytest.approx(perfect, rel=1e-9)


def test_with_too_many_rocks_for_an_upper_bound_the_reference_is_not_optimal(monkeypatch, run_cli):
    monkeypatch.setattr(baselines, "MAX_BOUNDED_ROCKS", 2)
    output = run_cli("solve", ROCKSAMPLE_SPEC)
    assert "not optimal" in output and "Gittins" not in output


@pytest.mark.parametrize(
    "spec", [TMAZE_SPEC, REPEAT_PREVIOUS_SPEC, COUNT_RECALL_SPEC, ROCKSAMPLE_SPEC]
)
def test_views_round_trip_and_decode_to_valid_beliefs(spec):
    bayes, beliefs = get_task(spec).bayes, index_tree(get_episodes(spec, 1.0)[1], np.s_[:, :20])
    *_, view = bayes.views().values()
    read, write = (
        jax.jit(vmap_over_steps(view.read)),
        jax.jit(functools.partial(map_over_timesteps, view.write)),
    )
    vectors = np.asarray(read(beliefs))
    jax.tree.map(np.testing.assert_array_equal, write(vectors), beliefs)

    decoded = write(np.float32(vectors + 3 * np.random.default_rng(0).normal(size=vectors.shape)))
    jax.tree.map(np.testing.assert_array_equal, write(read(decoded)), decoded)
    if spec in (REPEAT_PREVIOUS_SPEC, COUNT_RECALL_SPEC):
        game, (recent, dealt) = bayes.game, jax.device_get(decoded)
        assert (np.arange(1, game.cards + 1) == dealt.sum(-1).T).all()
        assert ((recent[..., None] == np.arange(game.type_count)).sum(2) <= dealt).all()
        assert dealt.max() == game.cards // game.type_count
