"""The coverage of the 95% confidence intervals, by enumeration and by simulation."""

import numpy as np
import pytest
import scipy.stats

from pcmeta.utils.intervals import estimate_statistic

SIMULATION_COUNT = 400
# 95% less three standard errors of the simulation.
MIN_COVERAGE = 0.95 - 3 * np.sqrt(0.95 * 0.05 / SIMULATION_COUNT)
DISTRIBUTIONS = {
    "normal": scipy.stats.norm(),
    "exponential": scipy.stats.expon(),
    "lognormal": scipy.stats.lognorm(1),
    "left_skewed": scipy.stats.beta(20, 0.7),
    "bimodal": scipy.stats.beta(0.2, 0.25),
}


def simulate_coverage(distribution, sample_size, statistic, expected):
    samples = distribution.rvs((SIMULATION_COUNT, sample_size), np.random.default_rng(0))
    _, low, high = np.transpose([estimate_statistic(sample, statistic) for sample in samples])
    return np.mean((low <= expected) & (expected <= high))


@pytest.mark.parametrize("sample_size", [6, 8, 32])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_interval_of_a_mean_holds_its_coverage(name, sample_size):
    distribution = DISTRIBUTIONS[name]
    coverage = simulate_coverage(distribution, sample_size, np.mean, distribution.mean())
    assert coverage >= MIN_COVERAGE


@pytest.mark.parametrize("sample_size", [6, 9, 17])
def test_the_interval_of_a_median_holds_its_coverage_under_extreme_skew(sample_size):
    assert simulate_coverage(scipy.stats.lognorm(3), sample_size, np.median, 1) >= MIN_COVERAGE


def test_the_interval_of_a_median_is_the_narrowest_with_an_exact_coverage_of_95_percent():
    for sample_size in range(6, 101):
        _, low_rank, high_rank = estimate_statistic(np.arange(1, sample_size + 1), np.median)
        # The interval covers the median if low_rank to high_rank - 1 values lie below it.
        probabilities = scipy.stats.binom.pmf(np.arange(low_rank, high_rank), sample_size, 0.5)
        assert low_rank + high_rank == sample_size + 1
        assert probabilities.sum() >= 0.95 > probabilities[1:-1].sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("statistic", [np.mean, np.median])
@pytest.mark.parametrize(("sample_size", "text"), [(0, "–"), (1, "0.0"), (2, "0.5"), (5, "2.0")])
def test_a_small_sample_has_no_interval(statistic, sample_size, text):
    assert (
        estimate_statistic([*range(sample_size), np.nan], statistic).format_with_interval(".1f")
        == text
    )


def test_the_interval_of_a_large_samples_mean_approaches_the_normal_one():
    values = np.random.default_rng(0).normal(size=100_000)
    mean, low, high = estimate_statistic(values)
    assert [mean - low, high - mean] == pytest.approx([1.96 * scipy.stats.sem(values)] * 2, 0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("statistic", [np.mean, np.median])
def test_equal_values_give_a_point(statistic):
    assert estimate_statistic([2.0] * 6, statistic) == (2, 2, 2)


@pytest.mark.filterwarnings("error")
def test_infinite_values_count():
    values = [1, 2, 3, 4, np.inf, np.inf, np.inf]
    assert estimate_statistic(values, np.median) == (4, 1, np.inf)
    assert estimate_statistic(values).format_with_interval(".1f") == "inf"
