"""Agents on sessions that are longer than their training horizon."""

import dataclasses
from typing import NamedTuple

import distrax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import pcmeta
from pcmeta import PcmetaError
from pcmeta.choices.extrapolation import measure_extrapolation
from pcmeta.choices.fitting import built_in_models
from pcmeta.protocols import View
from pcmeta.utils.pytrees import stack_trees
from tests.choices.helpers import TIGER_TASK, SingleAgentRun

TASK = "reversal:horizon=20"
TRAINING_COMMAND = "pcmeta sweep --tasks reversal:horizon=40"
UNREACHED_STEP = 1000.0


class FailingAgent(NamedTuple):
    """A win-stay, lose-shift agent whose policy and state fail from the steps in `params`.

    Its state is (the evidence for arm 1, the step).
    """

    params: dict

    def initial_state(self, observation):
        return jnp.zeros(2)

    def update(self, state, experience):
        evidence = (2 * experience.action - 1) * (2 * experience.reward - 1)
        return jnp.array([evidence, state[1] + 1], jnp.float32)

    def policy(self, state):
        logit = 5 * state[0] * (state[1] < self.params["policy"])
        return distrax.Categorical(logits=jnp.array([0, logit]))

    def views(self):
        return {"paper": View(lambda state: state[:1] + 3 * (state[1] >= self.params["state"]))}


def make_failing_agent(policy_step=UNREACHED_STEP, state_step=UNREACHED_STEP):
    return FailingAgent({"policy": np.float32(policy_step), "state": np.float32(state_step)})


def make_failing_run(task=TASK, **failure_steps):
    return SingleAgentRun(task, agent=make_failing_agent(**failure_steps))


@pytest.fixture(scope="module")
def trials():
    """Three sessions of 20 trials for the subject `short`, and three of 40 for `long`."""
    rng, lengths = np.random.default_rng(0), {"short": 20, "long": 40}
    rows = [
        (subject, episode, *rng.integers(2, size=2))
        for subject, length in lengths.items()
        for episode in range(3)
        for _ in range(length)
    ]
    return pd.DataFrame(rows, columns=["subject", "episode", "action", "reward"])


def test_each_failure_is_detected_at_its_step():
    failure_steps = [{}, {"policy_step": 30}, {"state_step": 25}, {"policy_step": 0}]
    agents = stack_trees([make_failing_agent(**steps) for steps in failure_steps])
    results = measure_extrapolation(pcmeta.make_task(TASK), agents, np.arange(4), 40)
    step_counts = [(result.policy.step_count, result.state.step_count) for result in results]
    assert step_counts == [(np.inf, np.inf), (30, 30), (np.inf, 25), (np.inf, np.inf)]


def test_task_without_a_reference_is_scored_by_its_rewards():
    task = dataclasses.replace(pcmeta.make_task("reversal:horizon=20,p=1"), planner=None)
    agents = stack_trees([make_failing_agent(), make_failing_agent(policy_step=30)])
    results = measure_extrapolation(task, agents, np.arange(2), 40)
    assert [result.policy.step_count for result in results] == [np.inf, 30]


def test_steps_that_the_agent_never_reaches_are_invalid():
    class DoorOpeningAgent(FailingAgent):
        def policy(self, state):
            return distrax.Categorical(probs=jnp.array([0.0, 1.0, 0.0]))

    agents = stack_trees([DoorOpeningAgent(make_failing_agent().params)])
    (result,) = measure_extrapolation(pcmeta.make_task(TIGER_TASK), agents, np.arange(1), 5)
    assert result.policy.step_count == 3 and "cannot be tested" in result.policy.cause


def test_replay_masks_the_invalid_steps(trials):
    with pytest.warns(UserWarning) as records:
        result = pcmeta.replay(make_failing_run(policy_step=30, state_step=25), trials)
    messages = [str(record.message) for record in records]
    state_message, policy_message = (text for text in messages if TRAINING_COMMAND in text)
    assert "drifts" in state_message and "to 0.00 after 30 trials" in policy_message
    assert result.rl2_state.isna().equals(result.step >= 25)
    assert result.rl2_p_0.isna().equals(result.step >= 30)
    assert result.rl2_regret.isna().equals(result.step >= 30)
    assert result.belief.notna().all()


def test_fit_excludes_a_network_whose_policy_fails(trials, monkeypatch):
    run = make_failing_run(policy_step=30)
    message = f"rl2 cannot be fitted: .* score falls .*{TRAINING_COMMAND}"
    with pytest.raises(PcmetaError, match=message):
        pcmeta.fit(trials, run=run, models=["chance", "rl2"])

    make_all_models = built_in_models._make_built_in_models

    def make_two_models(*args):  # the others are slow to compile
        return [model for model in make_all_models(*args) if model.name in ("chance", "rl2")]

    monkeypatch.setattr(built_in_models, "_make_built_in_models", make_two_models)
    with pytest.warns(UserWarning, match=f"rl2 is not fitted: .*{TRAINING_COMMAND}"):
        assert set(pcmeta.fit(trials, run=run).model) == {"chance"}
    assert len(pcmeta.fit(trials, run=make_failing_run(state_step=25), models="rl2")) == 2


def test_fit_rejects_a_network_whose_training_task_contradicts_the_trials():
    trials = pd.DataFrame({"action": [0, 1, 0, 1], "reward": [45, 58, 47, 55]})
    with pytest.raises(PcmetaError, match=r"its training task, gaussian; .* gaussian:mean=50"):
        pcmeta.fit(trials, "gaussian:mean=50", run=make_failing_run("gaussian"), models="rl2")


def test_compare_neurons_gives_nan_for_a_drifting_state(trials):
    activity = np.random.default_rng(0).normal(size=(len(trials), 3))
    message = f"1 of 2 subjects: its state drifts .*{TRAINING_COMMAND}"
    with pytest.warns(UserWarning, match=message):
        result = pcmeta.compare_neurons(activity, trials, run=make_failing_run(state_step=25))
    nan_rows = result.loc[result.cka.isna(), ["subject", "state"]]
    assert nan_rows.to_numpy().tolist() == [["long", "rl2"]]
