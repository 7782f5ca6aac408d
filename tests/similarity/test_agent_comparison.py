"""State machine simulation of agents whose dissimilarities are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcmeta import POMDP, View, compare_states, make_task, pomdp_task
from pcmeta.backend.executors import DeviceExecutor, ThreadExecutor, detect_executor
from pcmeta.envs.actions import make_uniform_policy
from pcmeta.evaluation.histories import PLOTTED_EPISODE_COUNT, TRAIN_EPISODE_COUNT
from pcmeta.evaluation.returns import evaluate_agents
from pcmeta.similarity import agent_comparison
from pcmeta.similarity.dissimilarity import DIRECTIONS, select_output_measure
from pcmeta.similarity.mappers.fast import FastMapper
from pcmeta.similarity.seed_comparison import ComparisonCandidate, ComparisonSpec
from pcmeta.similarity.state_machines import VectorStateMachine
from pcmeta.utils.pytrees import stack_trees

TASK = make_task("bernoulli:horizon=12")
BAYES_AGENT = TASK.bayes_agent()
DELAYED_REWARD_POMDP = """discount: 0.9
values: reward
states: fork good bad
actions: left right
observations: nothing
start: 1 0 0
T: left : fork : good 1
T: right : fork : bad 1
T: * : good : fork 1
T: * : bad : fork 1
O: * : * : nothing 1
R: * : good : * : * 1
"""


class FirstArmCounter:
    """Counts the pulls and rewards of the first arm only. Its default view is its whole state."""

    def initial_state(self, observation):
        return jnp.zeros(2, int)

    def update(self, state, experience):
        return state + (experience.action == 0) * jnp.array([1, experience.reward], int)

    def policy(self, state):
        return make_uniform_policy(jnp.ones(2, bool))


class RedundantStateAgent:
    """The Bayes agent, whose state also holds its last action, which its policy ignores."""

    def initial_state(self, observation):
        return BAYES_AGENT.initial_state(observation), 0.0

    def update(self, state, experience):
        return BAYES_AGENT.update(state[0], experience), 10.0 * experience.action

    def policy(self, state):
        return BAYES_AGENT.policy(state[0])

    def views(self):
        bayes_view = BAYES_AGENT.views()["full"]
        view = View(
            lambda state: jnp.append(bayes_view.read(state[0]), state[1]),
            lambda vector, step: (bayes_view.write(vector[:4], step), vector[4]),
        )
        return {"all": view}


class UniformPolicyAgent:
    """Tracks the Bayes agent's state, and acts uniformly at random."""

    def __init__(self, task):
        bayes_agent = task.bayes_agent()
        self.initial_state, self.update = bayes_agent.initial_state, bayes_agent.update
        self.views = lambda: {"paper": bayes_agent.views()["full"]}
        self.policy = lambda state: make_uniform_policy(jnp.ones(task.actions.count, bool))


def compare_bayes_with_itself(task, seeds, epsilon, spec, executor=None):
    """Return the comparison, with the state samples of the last seed."""
    (comparison,) = agent_comparison.compare_agents(
        task,
        [ComparisonCandidate(None, spec)],
        np.array(seeds),
        epsilon,
        executor or detect_executor(),
        sampled_seeds={0: len(seeds) - 1},
    )
    return comparison


@pytest.mark.parametrize(
    ("task", "epsilon", "has_full_overlap"),
    [(TASK, 0.3, False), (make_task("oracle"), 0.0, True), (make_task("tiger"), 0.3, False)],
)
def test_scrambled_bayes_agent_has_near_zero_dissimilarity(task, epsilon, has_full_overlap):
    spec = ComparisonSpec("full" if epsilon else "paper", scramble=True)
    table, samples = compare_bayes_with_itself(task, [0], epsilon, spec)
    assert not np.allclose(samples["agent"], samples["bayes"], atol=0.1)
    assert (table[["d_s", "d_t"]] < 0.01).all(axis=None)
    np.testing.assert_allclose(table.d_s_constant, 1, atol=0.03)
    assert (table.test_overlap == 1 if has_full_overlap else table.test_overlap < 1).all()


def test_missing_information_raises_only_the_agent_to_bayes_error():
    table = compare_states(TASK, FirstArmCounter(), epsilon=1).set_index("direction")
    assert table.d_s["agent_to_bayes"] > 0.15
    assert table.d_s["bayes_to_agent"] < 0.01
    assert select_output_measure(table) == "d_o"


def test_redundant_information_raises_only_the_bayes_to_agent_state_error():
    table = compare_states(TASK, RedundantStateAgent(), epsilon=1).set_index("direction")
    assert table.d_s["agent_to_bayes"] < 0.01
    assert table.d_s["bayes_to_agent"] > 0.3
    assert (table[["d_o", "d_q", "tv"]] < 0.01).all(axis=None)
    assert table.d_t["agent_to_bayes"] < 0.01
    assert table.d_t["bayes_to_agent"] > 0.3


def test_d_q_detects_a_delayed_reward_that_d_o_misses(tmp_path):
    (tmp_path / "delayed.POMDP").write_text(DELAYED_REWARD_POMDP)
    task = make_task(f"{tmp_path}/delayed.POMDP:horizon=4")
    table = compare_states(task, UniformPolicyAgent(task))
    assert table.d_q.tolist() == pytest.approx([(0.9 + 0.9**3) / 2] * 2, rel=1e-4)
    assert table.d_o.max() < 1e-6
    assert select_output_measure(table) == "d_q"


def test_tied_actions_are_equally_likely_despite_rounding():
    # Both actions have the same rewards, and differ only in an uninformative observation.
    rewards = np.array([0.3, 0.7])[:, None, None]
    observations = np.array([[[0.1, 0.2, 0.7]] * 2, [[0.45, 0.35, 0.2]] * 2])
    transitions = np.stack([np.eye(2)] * 2)
    model = POMDP(transitions, observations, np.stack([rewards] * 2), start=[0.4, 0.6])
    task = pomdp_task(model, horizon=12, gamma=0.9)
    spec = ComparisonSpec(scramble=True, mapper=FastMapper(batch_count=5))
    table, samples = compare_bayes_with_itself(task, [0], 0.0, spec)
    assert (samples["bayes_policy"] == 0.5).all()
    assert (table.tv == 0).all()


def test_test_episodes_do_not_affect_the_fit(monkeypatch):
    expected = compare_bayes_with_itself(TASK, [0], 0.3, ComparisonSpec())
    compute_states = VectorStateMachine.compute_states

    def compute_corrupted_states(machine, history):
        """Replace all test episodes with NaN, except those in the state samples."""
        first_corrupted = TRAIN_EPISODE_COUNT + PLOTTED_EPISODE_COUNT
        return compute_states(machine, history).at[:, first_corrupted:].set(jnp.nan)

    monkeypatch.setattr(VectorStateMachine, "compute_states", compute_corrupted_states)
    actual = compare_bayes_with_itself(TASK, [0], 0.3, ComparisonSpec())
    assert actual.table.d_s.isna().all()
    assert actual.table.mapper_batches.equals(expected.table.mapper_batches)
    for direction in DIRECTIONS:
        np.testing.assert_array_equal(
            actual.state_samples[direction], expected.state_samples[direction]
        )


@pytest.mark.usefixtures("enable_optimizations")
def test_histories_are_truncated_per_seed_independently_of_other_seeds(monkeypatch):
    monkeypatch.setattr(agent_comparison, "_MAX_BLOCK_STEPS", 1)  # forces several blocks
    task, spec = make_task("tmaze:length=14"), ComparisonSpec(mapper=FastMapper(batch_count=5))
    batch = compare_bayes_with_itself(task, range(6), 0.15, spec, ThreadExecutor(1))
    mask = batch.state_samples["mask"]
    assert task.horizon == 1000
    assert len(mask) in (32, 64)
    assert (mask.sum(0) >= 16).all()  # the length of the shortest path
    single = compare_bayes_with_itself(task, [5], 0.15, spec)
    assert batch.table.query("seed == 5").d_s.tolist() == single.table.d_s.tolist()
    np.testing.assert_array_equal(batch.state_samples["agent"], single.state_samples["agent"])


def test_device_executor_matches_thread_executor():
    spec, seeds = ComparisonSpec(component_count=2), np.arange(3)
    agents = stack_trees([TASK.bayes_agent(0.5)] * 3)
    errors, metrics = [], []
    for executor in (ThreadExecutor(2), DeviceExecutor((jax.devices()[0],) * 2)):
        errors.append(compare_bayes_with_itself(TASK, seeds, 0.3, spec, executor).table.d_s)
        metrics.append(evaluate_agents(TASK, agents, seeds, 1, executor))
    np.testing.assert_allclose(*errors, rtol=0.2, atol=1e-3)
    np.testing.assert_allclose(*metrics, rtol=1e-12)
