"""Measures of when learning happens: steps to a score, convergence, and onsets."""

import itertools

import numpy as np
import pandas as pd
import pytest

from pcmeta.similarity.convergence import is_still_improving, steps_to
from pcmeta.similarity.onsets import tabulate_onsets


@pytest.mark.parametrize(
    ("scores", "is_improving", "expected_steps"),
    [
        ([0, 0.9, 1, 1], False, 15),
        ([0.96, 0.2, 0.99, 0.99], False, 0),
        ([0, 0.5, 0.8, 0.9], True, np.inf),
        ([0, 0, 0, 0], True, np.inf),
    ],
)
def test_convergence_and_steps_to_a_score(scores, is_improving, expected_steps):
    curves = pd.DataFrame(
        {"seed": 0, "updates": range(4), "env_steps": range(0, 40, 10), "score": scores}
    )
    assert is_still_improving(curves) == is_improving
    assert steps_to(curves, 0.95).tolist() == pytest.approx([expected_steps])


def test_onsets_of_exponential_decays_match_their_closed_form():
    steps = np.array([0, 1, 4, 9, 100.0])
    d_s = {"agent_to_bayes": np.exp(-steps / 0.8), "bayes_to_agent": 1 - steps / 300}
    columns = {"task": "t", "agent": "a", "env_steps": steps, "regret": 7 * np.exp(-steps / 2)}
    table = pd.concat(
        pd.DataFrame(columns | {"seed": seed, "direction": direction, "d_s": d_s[direction]})
        for seed, direction in itertools.product(range(2), d_s)
    )
    decaying, flat = tabulate_onsets(table).itertuples()
    assert decaying.seeds == 2
    assert decaying.regret_steps == pytest.approx(2 * np.log(10))
    assert decaying.d_s_steps == pytest.approx(0.8 * np.log(10))
    assert decaying.ratio == pytest.approx(0.4)
    assert flat.seeds == 0
    assert np.isnan(flat.ratio)
