"""The projection of a large Bayes state onto the span of the states that occur."""

import numpy as np
import pytest

from pcmeta import compare_states, pomdp_task
from pcmeta.pomdp.examples import tiger
from pcmeta.similarity import bayes_projection
from pcmeta.similarity.bayes_projection import fit_bayes_projection


def test_small_state_is_not_projected():
    assert fit_bayes_projection(pomdp_task(tiger(), horizon=4), epsilon=0.3) is None


def test_bayes_agent_simulates_itself_through_a_projection_of_the_beliefs_rank(monkeypatch):
    monkeypatch.setattr(bayes_projection, "MAX_STATE_SIZE", 1)
    task = pomdp_task(tiger(), horizon=4)
    projection = fit_bayes_projection(task, epsilon=0.0)
    # Beliefs vary only in the probability of one door against the other.
    (axis,) = np.asarray(projection.axes).T
    assert np.sort(axis)[[0, -1]] == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-5)
    table = compare_states(task, task.bayes_agent(), state="full")
    assert (table[["d_s", "d_t", "tv"]] < 0.01).all(axis=None)
    assert table.d_s_constant.to_numpy() == pytest.approx(1, abs=0.05)
