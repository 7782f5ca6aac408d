"""`simulate`."""

import numpy as np
import pytest

import pcmeta
from pcmeta import PcmetaError


def test_simulated_choices_follow_the_model():
    trials = pcmeta.simulate("gaussian", "win_stay_lose_shift", {"lapse": [0.2, 0.6]}, episodes=500)
    is_stay, is_win = trials.action == trials.action.shift(-1), trials.reward > 0
    rule_frequencies = (is_stay == is_win)[trials.trial < 9].groupby(trials.subject).mean()
    np.testing.assert_allclose(rule_frequencies, [0.9, 0.7], atol=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"parameters": None}, r"parameters must have exactly the keys \['lapse'\]"),
        ({"parameters": {"lapse": [0.1, 2]}}, "lapse must be a number from"),
        ({"parameters": {"lapse": [0.1, 0.2]}, "subjects": 3}, "2 values for 3 subjects"),
        ({"episodes": 10**9}, "over the limit"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    defaults = {"parameters": {"lapse": 1}}
    with pytest.raises(PcmetaError, match=message):
        pcmeta.simulate("reversal", "win_stay_lose_shift", **defaults | arguments)
