"""`replay`, compared with the agents' own rollouts and with closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import MAZE_POMDP, Cue

import pcmeta
from pcmeta import PcmetaError
from pcmeta.choices.trials import teacher_forcing
from tests.choices.helpers import (
    BANDIT_TASK,
    TIGER_HEADER,
    TIGER_RUN_PATH,
    TIGER_TASK,
    SingleAgentRun,
    collect_agent_trials,
    get_cached_run,
    get_vector_columns,
    make_trials,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is unfinished")

TASK_FACTORIES = {
    "oracle": lambda: "oracle",
    "dynamic": lambda: "dynamic:horizon=4",
    "cart": lambda: "cart:horizon=2",
    "custom": lambda: pcmeta.custom_task(Cue(), horizon=3),
}


def compute_tiger_q_values(left_probability, remaining_steps):
    """Return Q for (listen, open left, open right), by recursion over the observations."""
    listen_value = -1.0
    for likelihood in (0.8, 0.2) if remaining_steps > 1 else ():
        evidence = left_probability * likelihood + (1 - left_probability) * (1 - likelihood)
        posterior = left_probability * likelihood / evidence
        next_value = compute_tiger_q_values(posterior, remaining_steps - 1).max()
        listen_value += 0.95 * evidence * next_value
    return np.array([listen_value, 10 - 110 * left_probability, 110 * left_probability - 100])


@pytest.mark.parametrize("name", ["rl2", "predictive"])
def test_replay_reproduces_an_agents_states_and_regret(tiger_run, name, tmp_path):
    agent = tiger_run.agent(TIGER_TASK, name, 0, "trained")
    trials, states, probabilities = collect_agent_trials(tiger_run.task(TIGER_TASK), agent, 600)
    trials.to_csv(tmp_path / "trials.csv", index=False)
    result = pcmeta.replay(tiger_run, tmp_path / "trials.csv")
    np.testing.assert_allclose(get_vector_columns(result, f"{name}_state"), states, atol=1e-5)
    np.testing.assert_allclose(get_vector_columns(result, f"{name}_p"), probabilities, atol=1e-5)

    evidence = 1 - 2 * trials.observation
    left_probability = 1 / (1 + 4.0 ** (evidence - evidence.groupby(trials.episode).cumsum()))
    step = trials.groupby("episode").cumcount()
    q_values = np.array(
        [compute_tiger_q_values(*args) for args in zip(left_probability, 3 - step, strict=True)]
    )
    gaps = q_values.max(1, keepdims=True) - q_values
    assert result.step.tolist() == step.tolist() and step.max() == 2
    np.testing.assert_allclose(result.belief_0, left_probability, rtol=1e-12)
    np.testing.assert_allclose(get_vector_columns(result, "q"), q_values, atol=1e-11)
    np.testing.assert_allclose(result.regret, gaps[np.arange(len(gaps)), trials.action], atol=1e-11)
    np.testing.assert_allclose(result[f"{name}_regret"], np.sum(probabilities * gaps, 1), atol=1e-3)

    episode_regrets = (result[f"{name}_regret"] * 0.95**result.step).groupby(result.episode).sum()
    summary = tiger_run.summary().set_index("agent").loc[name]
    standard_error = np.hypot(episode_regrets.sem(), summary["sem"])
    assert episode_regrets.mean() == pytest.approx(summary.regret, abs=4 * standard_error)


@pytest.mark.parametrize("task_name", TASK_FACTORIES)
def test_replay_reproduces_an_agents_rollouts_on_other_tasks(task_name):
    run = get_cached_run(TASK_FACTORIES[task_name]())
    task = run.first_task
    trials, states, probabilities = collect_agent_trials(task, run.stub_agent, 300)
    result = pcmeta.replay(run, trials)
    np.testing.assert_allclose(get_vector_columns(result, "rl2_state"), states, atol=1e-5)
    np.testing.assert_allclose(get_vector_columns(result, "rl2_p"), probabilities, atol=1e-5)
    if not task.has_reference:
        assert result.regret.isna().all() and not get_vector_columns(result, "belief").size
        with pytest.raises(PcmetaError, match="no column named first_observation_0"):
            pcmeta.replay(run, trials.filter(regex="^(?!first)"))
        return
    # In expectation, an episode's return plus its regret is the Bayes-optimal return.
    totals = ((result.reward + result.regret) * 0.95**result.step).groupby(result.episode).sum()
    assert totals.mean() == pytest.approx(task.bayes.value, abs=4 * totals.sem())
    last_steps = result[result.step == task.horizon - 1]
    np.testing.assert_allclose(
        get_vector_columns(last_steps, "q"),
        get_vector_columns(last_steps, "expected_reward"),
        atol=1e-5,
    )


@pytest.mark.parametrize("task_name", ["oracle", "cart", "custom"])
def test_shuffled_rows_are_ordered_by_trial_number(task_name):
    run = get_cached_run(TASK_FACTORIES[task_name]())
    trials = collect_agent_trials(run.first_task, run.stub_agent, 300).trials
    trials["trial"] = 8 + trials.groupby("episode").cumcount()
    shuffled = trials.sample(frac=1, random_state=0)
    expected = pcmeta.replay(run, trials.drop(columns="trial")).loc[shuffled.index]
    result = pcmeta.replay(run, shuffled.astype({"trial": str}))
    assert result.trial.tolist() == shuffled.trial.tolist()
    pd.testing.assert_frame_equal(result.drop(columns="trial"), expected, atol=1e-5)


def test_bernoulli_matches_closed_form_and_keeps_the_index():
    trials = make_trials((7, 0, True), (8, 1, False), (7, 1, False), (8, 0, True))
    with jax.enable_x64():
        result = pcmeta.replay(get_cached_run(BANDIT_TASK), trials.set_axis([9, 3, 3, 1]))
    assert result.index.tolist() == [9, 3, 3, 1]
    assert result.episode.tolist() == ["7", "8", "7", "8"]
    expected_beliefs = [[0] * 4, [0] * 4, [1, 1, 0, 0], [0, 0, 1, 0]]
    assert get_vector_columns(result, "belief").tolist() == expected_beliefs
    expected_q_values = [[13 / 12] * 2, [13 / 12] * 2, [2 / 3, 1 / 2], [1 / 2, 1 / 3]]
    np.testing.assert_allclose(get_vector_columns(result, "q"), expected_q_values, rtol=1e-14)
    np.testing.assert_allclose(result.regret, [0, 0, 1 / 6, 0], rtol=1e-14)


def test_regret_of_a_continuous_action_is_interpolated():
    trials = make_trials(("a", 1, -0.64, 0.2), ("a", 0.125, -0.6, 0.2125))
    result = pcmeta.replay(get_cached_run("cart:horizon=2"), trials)
    # The first reward reveals the goal +1, so the last step's regret is a difference of rewards.
    best, chosen = (-((0.2 + 0.1 * action - 1) ** 2) - 0.01 * action**2 for action in (1, 0.125))
    assert result.regret[1] == pytest.approx(best - chosen, abs=1e-4)


def test_invalid_continuous_trials_are_rejected():
    run = get_cached_run("cart:horizon=2")
    with pytest.raises(PcmetaError, match="row 1: impossible outcome"):
        pcmeta.replay(run, make_trials(("a", 1, -1, 0.05), ("a", -1, -1, 0.15)))
    with pytest.raises(PcmetaError, match=r"row 0: the action 50 is out of range.* -1 to 1"):
        pcmeta.replay(run, make_trials(("a", 50, -1, 0.05)))
    with pytest.raises(PcmetaError, match="continuous actions, so it takes no --actions"):
        pcmeta.replay(run, make_trials(("a", 1, -1, 0.05)), actions=[1, 2])


def test_rounded_rewards_are_accepted_unless_they_contradict_an_earlier_one(write_file):
    run = get_cached_run("oracle")
    text = "episode;action;reward\na;10;0,3\na;10;0.30000001192\na;0;1\n"
    result = pcmeta.replay(run, write_file(text))
    assert result.belief_2.tolist() == [0.1, 1, 1] and result.reward[0] == 0.3
    assert result.regret[2] == pytest.approx(4)
    with pytest.raises(PcmetaError, match=r"line 5: impossible .* reward '5' at step 3"):
        pcmeta.replay(run, write_file(text + "a;4;5\n"))


def test_pomdp_file_accepts_names_or_indices_with_rounded_rewards(write_file):
    model_text = MAZE_POMDP.replace(": * 1\n", ": * 0.3333333333\n")
    model_text = model_text.replace("go-left uniform", "go-left identity")
    run = SingleAgentRun(f"{write_file(model_text, 'maze.POMDP')}:horizon=3")
    named_rows = "a,Peek,0,SEE-RIGHT\nb,go-left,0.333333,\nb,0,0,1\n"
    result = pcmeta.replay(run, write_file(TIGER_HEADER + named_rows))
    assert result.observation.tolist() == [2, 0, 1] and result.belief_0.tolist() == [0.5, 0.5, 1]
    indexed_rows = "a,0,0,2\nb,1,0.333333,0\nb,0,0,1\n"
    pd.testing.assert_frame_equal(
        result, pcmeta.replay(run, write_file(TIGER_HEADER + indexed_rows))
    )


def test_trial_after_the_end_of_a_maze_is_rejected():
    run = SingleAgentRun("tmaze:length=0,horizon=4")
    cue, junction = np.eye(4)[[0, 3]]
    trials = make_trials(("a", 2, 0), ("a", 0, 4), ("a", 0, 4))
    for index in range(4):
        trials[f"first_observation_{index}"] = cue[index]
        trials[f"observation_{index}"] = junction[index]
    assert pcmeta.replay(run, trials[:2]).regret.tolist() == [0, 0]
    with pytest.raises(PcmetaError, match="row 2: episode 'a' ended"):
        pcmeta.replay(run, trials)


class MinimalCueReference:
    """A user's Bayes reference for `Cue`, with only the required methods."""

    def __init__(self, horizon, gamma):
        self.value, self.random = gamma**2, gamma**2 / 2

    def initial_state(self, observation):
        return jnp.array([observation[0] < 0, observation[0] > 0], float)

    def update(self, cue, experience):
        return cue

    def expected_rewards(self, cue):
        return cue

    def gaps(self, cue, step):
        return (1 - cue) * (step == 2)


def test_custom_reference_gives_gaps_and_is_traced_once(monkeypatch):
    run = SingleAgentRun(pcmeta.custom_task(Cue(), horizon=3, reference=MinimalCueReference))
    traced_steps, compute_gaps = [], MinimalCueReference.gaps

    def record_trace(self, cue, step):
        traced_steps.append(step.shape)
        return compute_gaps(self, cue, step)

    monkeypatch.setattr(teacher_forcing, "_BATCH_SIZES", (4,))
    monkeypatch.setattr(MinimalCueReference, "gaps", record_trace)
    for lengths in [(1, 2, 3), (3,) * 5]:
        episodes = np.repeat(range(len(lengths)), lengths)
        trials = pd.DataFrame({"episode": episodes, "action": 0, "reward": 0}).assign(
            observation_0=0, observation_1=0, first_observation_0=1, first_observation_1=0
        )
        result = pcmeta.replay(run, trials)
        assert result.regret.tolist() == result.gap_0.tolist() == (result.step == 2).tolist()
    assert len(traced_steps) == 1


def test_task_is_required_if_the_run_has_several():
    run, trials = SingleAgentRun("oracle", "tiger"), make_trials(("a", 0, 1))
    with pytest.raises(PcmetaError, match="has the tasks oracle, tiger"):
        pcmeta.replay(run, trials)
    assert pcmeta.replay(run, trials, task="oracle").belief_9.tolist() == [0.1]


def test_diverged_agent_has_empty_columns():
    run = SingleAgentRun(BANDIT_TASK)
    run.stub_agent.params["head"]["output"]["bias"][1] = 1e30
    with pytest.warns(UserWarning, match="rl2 diverged at seed 0"):
        result = pcmeta.replay(run, make_trials(("a", 0, 1)))
    assert result.filter(like="rl2").isna().all(axis=None) and result.regret.tolist() == [0]


def test_unfinished_run_warns(tiger_run):
    with pytest.warns(UserWarning, match="is unfinished"):
        pcmeta.replay(tiger_run, make_trials(("a", 0, -1, 0)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": [0, 1]}, r"seed must be a single integer, not \[0, 1\]"),
        ({"seed": np.arange(2)}, "seed must be a single integer"),
        ({"seed": "0"}, "seed must be a single integer"),
        ({"seed": 0.5}, "seed must be a single integer"),
        ({"task": [TIGER_TASK]}, f"task must be one name among {TIGER_TASK}, not list"),
        ({"task": "oracle"}, "has no rl2 on oracle"),
        ({"stage": ["trained"]}, "stage must be one of untrained, trained"),
        ({"run": [TIGER_RUN_PATH]}, "run must be a Run or the path of its directory.* list"),
        ({"trials": None}, "trials must be a path or a DataFrame"),
        ({"actions": "012"}, "actions must list"),
        ({"actions": 3}, "actions must list"),
        ({"actions": {0, 1, 2}}, "actions must list"),
        ({"actions": [[0, 1, 2]]}, "actions must list"),
        ({"columns": ["action"]}, "columns must map"),
        ({"columns": {"choice": "action"}}, "unknown role 'choice'"),
        ({"columns": {"reward": "points"}}, "no column named points.*--columns reward=NAME"),
        ({"columns": {"subject": "action", "reward": "action"}}, "two roles to .* 'action'"),
        ({"rewards": [0, 1]}, "a code for each of the task's 3 rewards"),
        ({"actions": [0, 1, 2], "missed": 2}, "'2', which is also the code of an action"),
        ({"horizon": 0}, "horizon must be an integer from 1 to 3,000"),
        ({"actions": [0, 1]}, "a code for each of the task's 3 actions"),
        ({"actions": [0, 1, "1.0"]}, "has a duplicate code"),
        ({"actions": [1, 2, 3]}, "row 0: the action '0' is not in --actions 1 2 3"),
    ],
)
def test_invalid_argument_is_rejected(tiger_run, arguments, message):
    defaults = {"run": tiger_run, "trials": make_trials(("a", 0, -1, 0))}
    with pytest.raises(PcmetaError, match=message):
        pcmeta.replay(**defaults | arguments)
