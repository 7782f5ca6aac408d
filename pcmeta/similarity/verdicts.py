"""The rule that decides a claim, from confidence intervals of medians over seeds."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from pcmeta.similarity.bimodality import find_bimodal_split
from pcmeta.utils.intervals import MIN_SAMPLE_SIZE, Estimate, drop_nan, estimate_statistic

HOLDS, FAILS, UNCLEAR = "holds", "does not hold", "unclear"
MAPPER_RESOLUTION = 1e-3  # a smaller dissimilarity reflects the mapper's error, not the states


class SeedValues(NamedTuple):
    """One agent's value of a measure for each seed.

    Attributes:
        agent: The agent's name.
        values: The values, with NaN for a diverged seed and inf for a right-censored one.
        lower_bounds: `values`, with the censoring points instead of inf. None if there are none.
    """

    agent: str
    values: np.ndarray
    lower_bounds: np.ndarray | None = None

    @property
    def seed_count(self) -> int:
        return len(drop_nan(self.values))

    def estimate_median(self) -> Estimate:
        """Return the median, with an interval that is valid for any censored values."""
        median = estimate_statistic(self.values, np.median)
        if self.lower_bounds is None:
            return median
        return median._replace(low=estimate_statistic(self.lower_bounds, np.median).low)


class Claim(NamedTuple):
    """The statement that the median of `lower` is below that of `higher`, or below a threshold.

    Attributes:
        text: The claim in words.
        trained_agents: The agents that must have converged for the claim to be decided.
        lower: The values that are claimed to be lower.
        higher: The values that are claimed to be higher, or a threshold.
        objections: Reasons that make the verdict `unclear`, whatever the values are.
        remarks: Notes for the evidence, which do not affect the verdict.
    """

    text: str
    trained_agents: tuple[str, ...]
    lower: SeedValues
    higher: SeedValues | float
    objections: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()


class ClaimDecision(NamedTuple):
    """A `verdict` (HOLDS, FAILS or UNCLEAR), and the `evidence` for it as text."""

    verdict: str
    evidence: str


def decide_claim(claim: Claim, improving_agents: Collection[str] = ()) -> ClaimDecision:
    """Decide a claim by whether the two 95% confidence intervals are disjoint.

    Args:
        claim: The claim, with its values.
        improving_agents: The agents whose training has not converged.

    Returns:
        The verdict and its evidence. The verdict is UNCLEAR if the intervals overlap, or if there
        is any objection, which the evidence then states.
    """
    samples = [side for side in (claim.lower, claim.higher) if isinstance(side, SeedValues)]
    if missing_agents := [sample.agent for sample in samples if not sample.seed_count]:
        return ClaimDecision(UNCLEAR, f"no results for {' or '.join(missing_agents)}")
    medians = [sample.estimate_median() for sample in samples]
    evidence = [
        f"{sample.agent} {median.format_with_interval('.3g')}"
        for sample, median in zip(samples, medians, strict=True)
    ]
    if isinstance(claim.higher, float):
        medians.append(Estimate(claim.higher, claim.higher, claim.higher))
        evidence.append(f"threshold {claim.higher}")
    lower, higher = medians

    objections = [
        f"{agent} is still improving" for agent in claim.trained_agents if agent in improving_agents
    ]
    objections += claim.objections
    if any(sample.seed_count < MIN_SAMPLE_SIZE for sample in samples):
        objections.append(f"fewer than {MIN_SAMPLE_SIZE} seeds")
    if max(abs(lower.value), abs(higher.value)) < MAPPER_RESOLUTION:
        objections.append("both are below the mappers' resolution")

    verdict = UNCLEAR if objections else _compare_intervals(lower, higher)
    evidence += [*objections, *_describe_bimodal_samples(samples), *claim.remarks]
    return ClaimDecision(verdict, "; ".join(evidence))


def _compare_intervals(lower: Estimate, higher: Estimate) -> str:
    if lower.high < higher.low:
        return HOLDS
    return FAILS if lower.low > higher.high else UNCLEAR


def _describe_bimodal_samples(samples: list[SeedValues]) -> Iterator[str]:
    for sample in samples:
        if clusters := find_bimodal_split(sample.values, MAPPER_RESOLUTION):
            parts = (f"{len(cluster)} near {np.median(cluster):.2g}" for cluster in clusters)
            yield f"the seeds of {sample.agent} split: {' and '.join(parts)}"
