"""The rule that decides a claim, and the detection of bimodal seeds."""

import numpy as np
import pytest

from pcmeta.similarity.bimodality import find_bimodal_split
from pcmeta.similarity.verdicts import Claim, SeedValues, decide_claim


def compute_verdict(lower_values, higher_values, improving_agents=()):
    lower, higher = SeedValues("predictive", lower_values), SeedValues("rl2", higher_values)
    return decide_claim(Claim("", ("predictive", "rl2"), lower, higher), improving_agents).verdict


@pytest.mark.parametrize(
    ("shift", "seed_count", "improving_agents", "expected"),
    [
        (10, 8, set(), "holds"),
        (-10, 8, set(), "does not hold"),
        (1, 8, set(), "unclear"),
        (10, 6, set(), "holds"),
        (10, 5, set(), "unclear"),
        (10, 8, {"rl2"}, "unclear"),
    ],
)
def test_verdict_needs_disjoint_resolved_intervals(shift, seed_count, improving_agents, expected):
    values = np.arange(seed_count)
    assert compute_verdict(values, values + shift, improving_agents) == expected
    assert compute_verdict(values / 1e5, (values + shift) / 1e5, improving_agents) == "unclear"


@pytest.mark.parametrize("seed_count", [6, 9, 32])
def test_identical_skewed_distributions_rarely_get_a_verdict(seed_count):
    samples = np.random.default_rng(0).lognormal(0, 2, (200, 2, seed_count))
    assert np.mean([compute_verdict(*pair) != "unclear" for pair in samples]) <= 0.02


def test_one_outlier_does_not_decide_a_verdict():
    values = np.linspace(1, 2, 32)
    assert compute_verdict(np.append(values[1:], 1e4), values + 1) == "holds"


@pytest.mark.parametrize(
    ("values", "expected_sizes"),
    [
        ([0.003, 0.004, 0.005, np.nan, 1, 1.2], [3, 2]),
        ([0.003, 0.004, 0.005, 0.006, 1], None),  # one outlier
        (np.geomspace(0.002, 2, 32), None),  # a wide range with no gap
        ([0.1, 0.1, 0.4, 0.4], None),  # the medians are too close
        ([1e-8, 1e-8, 1e-4, 1e-4], None),  # below the resolution
        ([1], None),
    ],
)
def test_bimodal_split(values, expected_sizes):
    clusters = find_bimodal_split(values, resolution=1e-3)
    assert (clusters and [len(cluster) for cluster in clusters]) == expected_sizes
