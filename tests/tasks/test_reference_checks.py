"""A user's reference is checked against simulation, on tasks with closed-form returns."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import spaces
from support import Cue

from pcmeta import PcmetaError, custom_task, solve
from pcmeta.tasks.reference_checks import _EpisodeSample, _find_mismatches, check_reference
from pcmeta.utils.reference_returns import ReferenceReturns


class Investment(Cue):
    """Action 0 pays 1 with probability 0.5. Action 1 pays nothing now, and 1 on the next step."""

    def reset_env(self, key, params):
        return jnp.zeros(2), 0

    def step_env(self, key, has_invested, action, params):
        reward = has_invested + (action == 0) * jax.random.bernoulli(key)
        return jnp.zeros(2), action, reward, False, {}


OPTIMAL_GAPS, MYOPIC_GAPS = [(0.5, 0), (0, 0.5)], [(0, 0.5), (0, 0.5)]


class TabularReference(struct.PyTreeNode):
    """With horizon 2 and gamma 1, the optimal return is 1.5; the myopic and uniform ones are 1.

    It is a pytree, so that its variants share one compiled program.
    """

    gap_table: jax.Array
    value: float = 1.5
    random: float = 1.0
    slack: float = 0.0
    optimal: bool = True

    @property
    def upper(self):
        return self.value + self.slack

    def initial_state(self, observation):
        return ()

    def update(self, belief, experience):
        return ()

    def expected_rewards(self, belief):
        return -self.gap_table[-1]

    def gaps(self, belief, step):
        return jnp.asarray(self.gap_table)[step]


def make_planner(gaps, **members):
    return lambda horizon, gamma: TabularReference(jnp.array(gaps, float), **members)


@pytest.fixture(scope="module")
def task():
    return custom_task(Investment(), horizon=2, gamma=1)


def test_custom_task_rejects_heuristic_with_overstated_value():
    with pytest.raises(PcmetaError, match=r"value=1\.5, but its policy earns (1|0\.99).*optimal ="):
        custom_task(Investment(), horizon=2, gamma=1, reference=make_planner(MYOPIC_GAPS))


@pytest.mark.parametrize(
    ("planner", "message"),
    [
        (make_planner(OPTIMAL_GAPS, value=1.48), r"value=1\.48, but its policy earns"),
        (make_planner(OPTIMAL_GAPS, random=1.02), r"random=1\.02, but the uniform policy"),
        (make_planner(MYOPIC_GAPS, value=1.0), "gaps that are not V - Q"),
        (make_planner(OPTIMAL_GAPS, value=1.2, slack=0.1), r"upper=1\.3, but its policy earns"),
        (make_planner(OPTIMAL_GAPS, slack=-0.3), r"upper=1\.2, which is below value=1\.5"),
        (make_planner([(0, jnp.nan)] * 2), "gaps that are NaN"),
        (make_planner([(0, 0, 0)] * 2), r"returns shape \(3,\); expected \(2,\)"),
        (make_planner(OPTIMAL_GAPS, value=jnp.nan), "must be finite"),
        (lambda horizon, gamma: object(), "has no initial_state"),
    ],
)
def test_mismatch_raises_error(task, planner, message):
    with pytest.raises(PcmetaError, match=message):
        check_reference(dataclasses.replace(task, planner=planner))


@pytest.mark.parametrize(
    ("planner", "kind"),
    [
        (make_planner(OPTIMAL_GAPS), "optimal"),
        (make_planner(MYOPIC_GAPS, value=1.0, optimal=False), "not optimal"),
        # V(b_0) = 1.25 is 0.25 below its own backup.
        (make_planner([(0.25, -0.25), (0, 0.5)], value=1.25, slack=0.75), "bounded"),
    ],
)
def test_correct_declaration_is_accepted(task, planner, kind):
    task = dataclasses.replace(task, planner=planner)
    check_reference(task)
    assert solve(task)["reference"] == kind


@pytest.mark.parametrize(("random", "mismatch_count"), [(0.003, 0), (0.03, 1)])
def test_tolerance_covers_rare_reward_missing_from_sample(random, mismatch_count):
    zeros = np.zeros(1000)
    samples = {"greedy": _EpisodeSample(zeros + 1, zeros), "uniform": _EpisodeSample(zeros, zeros)}
    declared = ReferenceReturns(value=1.0, upper=np.nan, random=random)
    assert len(list(_find_mismatches(declared, samples))) == mismatch_count


def test_random_may_average_over_interval_of_continuous_actions():
    class Quadratic(Investment):
        def step_env(self, key, state, action, params):
            return jnp.zeros(2), state, -(action[0] ** 2), False, {}

        def action_space(self, params):
            return spaces.Box(-1, 1, (1,))

    planner = make_planner([jnp.linspace(-1, 1, 41) ** 2], value=0, random=-1 / 3)
    assert custom_task(Quadratic(), horizon=1, reference=planner).bayes.random == -1 / 3
