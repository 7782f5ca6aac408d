import dataclasses
import itertools
import shutil
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental import checkify
from support import TINY_SETTINGS

import pcmeta
from pcmeta import PcmetaError, Run, evaluate_run, make_task
from pcmeta.agents.bayes import MisspecifiedBayesAgent
from pcmeta.protocols import Experience

TRAIN_SPEC = "bernoulli:horizon=3"
LONGER_SPEC = "bernoulli:horizon=5"
TIGER_SPEC = "tiger:horizon=2"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = {"tasks": TRAIN_SPEC, "agents": "rl2", "seeds": 2, "first_seed": 5, "steps": 1}
    return pcmeta.sweep(tmp_path_factory.mktemp("run"), **TINY_SETTINGS | options)


@pytest.fixture
def run_copy(run, tmp_path):
    return Run(shutil.copytree(run.path, tmp_path / "run"))


def make_misspecified_agent(spec):
    task = make_task(spec)
    return MisspecifiedBayesAgent(task.bayes, task.horizon)


def compute_policy_after(agent, steps, observation_size=0):
    """Return the action probabilities after `steps` of (action, reward, observation).

    It raises if the policy indexes a table out of bounds.
    """
    state = agent.initial_state(jnp.zeros(observation_size))
    for step in steps:
        experience = Experience(*map(jnp.array, step))
        state = jax.jit(MisspecifiedBayesAgent.update)(agent, state, experience)
    checked_policy = checkify.checkify(
        lambda *args: MisspecifiedBayesAgent.policy(*args).probs, checkify.index_checks
    )
    index_error, probabilities = jax.jit(checked_policy)(agent, state)
    index_error.throw()
    return probabilities.tolist()


def test_evaluation_on_training_task_matches_summary(run):
    rows = evaluate_run(run.path, TRAIN_SPEC)
    summary = run.summary().drop(columns=["env_steps", *run.config.diagnostic_columns])
    assert list(rows) == ["trained_on", *summary]
    pd.testing.assert_frame_equal(rows[list(summary)][:2], summary, check_dtype=False, rtol=1e-12)
    baselines = rows[rows.seed.isna()]
    assert baselines.agent.tolist() == ["bayes", "old bayes"]
    assert baselines.regret.tolist() == pytest.approx([0, 0], abs=1e-12)


def test_misspecified_prior_and_horizon_match_enumeration():
    def compute_posterior_means(history, alpha, beta):
        by_arm = [[reward for action, reward in history if action == arm] for arm in (0, 1)]
        return np.array([(alpha + sum(pulls)) / (alpha + beta + len(pulls)) for pulls in by_arm])

    def compute_value(history=()):
        """Return the true value of the policy that is greedy under the misspecified prior.

        Under that prior, the greedy policy is also optimal for the agent's three-step horizon.
        """
        if len(history) == 5:
            return 0
        assumed_means = compute_posterior_means(history, alpha=0.01, beta=9)
        true_means = compute_posterior_means(history, alpha=1, beta=1)
        greedy_arms = np.flatnonzero(assumed_means == assumed_means.max())
        total = 0
        for arm, reward in itertools.product(greedy_arms, (0, 1)):
            probability = true_means[arm] if reward else 1 - true_means[arm]
            total += probability * (reward + 0.95 * compute_value((*history, (arm, reward))))
        return total / len(greedy_arms)

    agent = make_misspecified_agent("bernoulli:horizon=3,alpha=0.01,beta=9")
    metrics = pcmeta.evaluate(make_task(LONGER_SPEC), agent, steps=100_000)
    assert metrics["return"] == pytest.approx(compute_value(), abs=4 * metrics["sem"])
    assert metrics["regret"] > 20 * metrics["sem"]


def test_overestimated_tiger_accuracy_matches_closed_form():
    # The agent listens once and opens a door, which is correct with probability 0.6.
    agent = make_misspecified_agent(f"{TIGER_SPEC},accuracy=1")
    metrics = pcmeta.evaluate(make_task(f"{TIGER_SPEC},accuracy=0.6"), agent, steps=1)
    assert metrics["return"] == pytest.approx(-1 + 0.95 * (0.6 * 10 - 0.4 * 100))


def test_misspecified_agent_is_greedy_beyond_its_horizon():
    success, failure = (0, 1.0, []), (0, 0.0, [])
    bandit_agent = make_misspecified_agent(TRAIN_SPEC)
    assert compute_policy_after(bandit_agent, [success] * 3) == [1, 0]
    assert compute_policy_after(bandit_agent, [success] * 3 + [failure] * 4) == [0, 1]
    # With a longer planning horizon, the agent would pull the oracle, which is the last arm.
    oracle_agent = make_misspecified_agent("oracle:horizon=1")
    assert compute_policy_after(oracle_agent, [success]) == pytest.approx([0] + [1 / 9] * 9 + [0])


def test_impossible_outcome_leaves_belief_unchanged():
    # No arm of `oracle` has a reward of 0.
    oracle_agent, steps = make_misspecified_agent("oracle:horizon=3"), [(10, 0.3, []), (2, 0.0, [])]
    assert compute_policy_after(oracle_agent, steps) == np.eye(11)[2].tolist()
    tiger_agent = make_misspecified_agent(f"{TIGER_SPEC},accuracy=1")
    heard_left, heard_right = (0, -1.0, [1.0, 0, 0]), (0, -1.0, [0, 1.0, 0])
    policy = compute_policy_after(tiger_agent, [heard_left, heard_right], observation_size=3)
    assert policy == [0, 0, 1]


def test_command_prints_medians_and_writes_rows(run, run_cli, tmp_path):
    path = tmp_path / "new" / "rows.csv"
    output = run_cli(
        "evaluate", run.path, "--task", LONGER_SPEC, "--task", TRAIN_SPEC, "--out", path
    )
    rows = pd.read_csv(path)
    assert rows.task.tolist() == [LONGER_SPEC] * 4 + [TRAIN_SPEC] * 4
    assert set(rows.trained_on) == {TRAIN_SPEC}
    optimal_value = make_task(LONGER_SPEC).bayes.value
    np.testing.assert_allclose((rows["return"] + rows.regret)[:4], optimal_value)
    assert f"| {rows.regret[:2].median():.4f} " in output
    assert "Left out" not in output


def test_task_without_reference_has_sampled_returns(run):
    rows = evaluate_run(run, dataclasses.replace(make_task(TRAIN_SPEC), planner=None))
    assert rows.agent.tolist() == ["rl2", "rl2", "old bayes"]
    assert rows.regret.isna().all()
    optimal_value = run.task(TRAIN_SPEC).bayes.value
    assert rows["return"][2] == pytest.approx(optimal_value, abs=4 * rows["sem"][2])


def test_command_prints_returns_of_task_without_reference(run, run_cli, monkeypatch):
    task = dataclasses.replace(make_task(TRAIN_SPEC), planner=None)
    monkeypatch.setitem(sys.modules, "user_module", types.SimpleNamespace(task=task))
    output = run_cli("evaluate", run.path, "--task", "python:user_module.task")
    assert "total return" in output
    assert "worst score" not in output


def test_command_reports_diverged_seeds_and_unfinished_training(run_copy, run_cli, get_cli_error):
    (condition,) = run_copy.config.conditions
    checkpoints = run_copy.get_seed_blocks(condition)[0].checkpoints
    untrained = checkpoints.load(0)
    shutil.rmtree(checkpoints.path)
    assert "no checkpoint of rl2" in get_cli_error("evaluate", run_copy.path, "--task", TRAIN_SPEC)
    untrained.seed_arrays.weights[0]["head"]["output"]["bias"][1] = np.nan
    checkpoints.save(untrained, 2)
    output = run_cli("evaluate", run_copy.path, "--task", TRAIN_SPEC)
    assert "seeds [6] of rl2" in output
    assert "0 of 1 updates" in output


def test_training_tasks_are_matched_by_family_then_spaces(run_copy):
    (condition,) = run_copy.config.conditions
    dynamic = make_task("dynamic:horizon=3")
    dynamic_condition = dataclasses.replace(
        condition, task=dynamic.name, family=dynamic.family, identity=dynamic.identity
    )
    run_copy.config = dataclasses.replace(
        run_copy.config, conditions=(condition, dynamic_condition)
    )
    shutil.copytree(
        run_copy.get_seed_blocks(condition)[0].checkpoints.path,
        run_copy.get_seed_blocks(dynamic_condition)[0].checkpoints.path,
    )

    def find_training_tasks(task, **options):
        return evaluate_run(run_copy, task, **options).trained_on.unique().tolist()

    assert find_training_tasks(TRAIN_SPEC) == [TRAIN_SPEC]
    assert find_training_tasks(TRAIN_SPEC, trained_on=dynamic.name) == [dynamic.name]
    task_of_other_family = dataclasses.replace(make_task(TRAIN_SPEC), family="object")
    assert find_training_tasks(task_of_other_family) == [TRAIN_SPEC, dynamic.name]
    with pytest.raises(PcmetaError, match="at least one task"):
        find_training_tasks([])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            "--task bernoulli:arms=3",
            f"has 3 actions and no observations, but {TRAIN_SPEC} has 2 actions",
        ),
        (
            f"--task {TRAIN_SPEC} cart",
            "cart has actions from [-1.0] to [1.0] and observations of size 1",
        ),
        ("--task bernouli", "unknown task"),
        ("--task bernoulli bernoulli", "listed twice"),
        ("--task bernoulli --trained-on oracle", f"not trained on oracle, only on {TRAIN_SPEC}"),
        ("--task bernoulli --eval-steps 0", "eval_steps must be"),
        ("--task bernoulli --out .", "--out must name a file"),
        ("", "--task"),
    ],
)
def test_invalid_input_prints_one_line(run, get_cli_error, args, message):
    assert message in get_cli_error("evaluate", run.path, *args.split())


def test_stay_option_is_in_task_identity_only_if_not_default():
    default_identity = "dynamic:horizon=300,gamma=0.95,variant=symmetric"
    assert make_task("dynamic:stay=0.9").identity == default_identity
    # The optimal two-step policy is win-stay, lose-shift.
    task = make_task("dynamic:horizon=2,gamma=1,stay=0.7")
    probability_still_high = 0.9 * 0.7 + 0.1 * 0.3
    assert task.bayes.value == pytest.approx(0.5 + (0.1 + 0.8 * probability_still_high + 0.5) / 2)
    assert task.identity.endswith("stay=0.7")


def test_help_imports_neither_jax_nor_pandas():
    script = (
        "import sys; sys.modules.update(jax=None, pandas=None)\nfrom pcmeta.cli import main; main()"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, "evaluate", "--help"], capture_output=True
    )
    assert (process.returncode, process.stderr) == (0, b"")
