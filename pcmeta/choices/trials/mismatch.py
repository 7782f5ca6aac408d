"""Detect trials whose transitions or rewards grossly contradict their task.

A mismatch must be both significant and large, so that a task whose options are only approximate
is accepted. The tests run on all trials pooled, and on each subject's trials.
"""

import functools
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import scipy.stats
from jaxtyping import Bool, Float, Int
from scipy.special import gammaln, ndtri, xlogy

from pcmeta.choices.trials.parsing import ParsedTrials, gather_chosen_values
from pcmeta.choices.trials.table_schema import Codes
from pcmeta.choices.trials.task_options import describe_task_options, format_task_spec
from pcmeta.choices.trials.teacher_forcing import TrialOutputs
from pcmeta.envs.bernoulli import BernoulliBandit
from pcmeta.envs.gaussian import GaussianBandit
from pcmeta.envs.switching import SwitchingBandit, TwoStep
from pcmeta.tasks import Task

_FALSE_POSITIVE_RATE = 1e-5  # of each test, over all subjects of a table that follows its task
# The log-likelihood per trial, in nats, by which empirical frequencies may outpredict the task.
_MAX_OBSERVATION_LOSS = 0.1
_MAX_REWARD_LOSS = 0.25
_MAX_SCALE_RATIO = 3  # between a standard deviation of the rewards and the task's
_MIN_STAY_DIFFERENCE = 0.05  # by which reward must lower the stay probability to count as reversed

_Rows = Int[np.ndarray, " rows"]


def describe_mismatch(
    task: Task, trials: ParsedTrials, beliefs: TrialOutputs, observation_codes: Codes | None
) -> str | None:
    """Test whether the outcomes of `trials` are plausible on `task`.

    Args:
        task: The task.
        trials: The answered trials.
        beliefs: The result of `filter_beliefs` for `trials`.
        observation_codes: The declared codes, from which the message derives a correction.

    Returns:
        A message that names the mismatch and the option that resolves it, or None if none is found.
    """
    all_rows, subjects = np.arange(len(trials.reward)), trials.episodes.labels.get("subject")
    rows_by_subject = {} if subjects is None else pd.Series(all_rows).groupby(subjects).indices
    significance = _FALSE_POSITIVE_RATE / (1 + len(rows_by_subject))  # Bonferroni's correction
    tests = _MismatchTests(task, trials, beliefs, observation_codes, significance)
    for test in tests.select_applicable():
        causes = {name: cause for name, rows in rows_by_subject.items() if (cause := test(rows))}
        pooled_cause = test(all_rows)
        if pooled_cause and len(causes) in (0, len(rows_by_subject)):
            return f"the trials contradict {task.name}: {pooled_cause}"
        if causes:
            name, cause = next(iter(causes.items()))
            return (
                f"the trials of {len(causes)} of {len(rows_by_subject)} subjects contradict "
                f"{task.name}. For subject {name!r}, {cause}. If the subjects' conditions differ, "
                "recode their rows or use separate files"
            )
    return None


def describe_reversed_rewards(task: Task, trials: ParsedTrials, codes: Codes | None) -> str | None:
    """Return a message if the choices in `trials` suggest that the reward `codes` are reversed.

    The test applies if `task` is symmetric under that reversal, so that its outcomes cannot show
    it. It assumes that subjects repeat a rewarded action at least as often as an unrewarded one.
    """
    env = task.env
    is_persistent = isinstance(env, SwitchingBandit) and env.switch < 0.5
    if codes is None or not (is_persistent or isinstance(env, BernoulliBandit)):
        return None
    rows = np.flatnonzero(trials.episodes.step > 0)
    previous_rows = trials.episodes.previous_row[rows]
    is_stay = trials.action[rows] == trials.action[previous_rows]
    was_rewarded = trials.reward[previous_rows] > 0.5
    counts = np.bincount(2 * was_rewarded + is_stay, minlength=4).reshape(2, 2)
    if scipy.stats.fisher_exact(counts, "less").pvalue > _FALSE_POSITIVE_RATE:
        return None
    stay_if_unrewarded, stay_if_rewarded = counts[:, 1] / counts.sum(1)
    if stay_if_unrewarded - stay_if_rewarded < _MIN_STAY_DIFFERENCE:
        return None
    return (
        f"the subjects repeat {stay_if_rewarded:.0%} of rewarded choices and "
        f"{stay_if_unrewarded:.0%} of unrewarded ones, so the codes are probably swapped: in "
        f"ascending order of reward, they would be --rewards {shlex.join(reversed(codes))}"
    )


@dataclass(frozen=True)
class _MismatchTests:
    """Each `compare_` method tests the given rows, and returns the cause of a mismatch or None."""

    task: Task
    trials: ParsedTrials
    beliefs: TrialOutputs
    observation_codes: Codes | None
    significance: float

    @property
    def _critical_z(self) -> float:
        return -float(ndtri(self.significance / 2))

    def select_applicable(self) -> list[Callable[[_Rows], str | None]]:
        """Return the tests that apply to the task."""
        if isinstance(self.task.env, GaussianBandit):
            innovations = _GaussianInnovations.from_trials(self.trials)
            return [functools.partial(self.compare_gaussian_rewards, innovations)]
        if isinstance(self.task.env, TwoStep):
            return [self.compare_transitions, self.compare_rewards]
        if "outcome_probability" not in self.beliefs:
            return [self.compare_mean_reward] if self.beliefs else []
        if self.trials.observation.ndim == 1:
            return [self.compare_observations, self.compare_rewards]
        return [self.compare_rewards]

    def compare_transitions(self, rows: _Rows) -> str | None:
        """Compare the fraction of common transitions on `two_step` with its option `common`."""
        assert isinstance(self.task.env, TwoStep)
        common = self.task.env.common
        fraction = float(np.mean(self.trials.action[rows] == self.trials.observation[rows]))

        def compute_log_likelihood(probability: float) -> float:
            per_trial = xlogy(fraction, probability) + xlogy(1 - fraction, 1 - probability)
            return float(len(rows) * per_trial)

        log_likelihood_ratio = compute_log_likelihood(1 - common) - compute_log_likelihood(common)
        is_swapped = log_likelihood_ratio > -math.log(self.significance)
        if not (is_swapped or self.compare_observations(rows)):
            return None
        cause = f"{fraction:.0%} of the transitions are common, but common={common:g}"
        if is_swapped:
            codes = shlex.join(reversed(self.observation_codes or ("0", "1")))
            return (
                f"{cause}; the codes are probably swapped: --observations {codes} would give "
                f"{1 - fraction:.0%}"
            )
        spec = format_task_spec(self.task, {"common": round(fraction, 2)})
        return f"{cause}; pass the experiment's value, which is near {spec}"

    def compare_observations(self, rows: _Rows) -> str | None:
        """Compare the observations with their predictive probabilities given the action."""
        observed, context = self.trials.observation[rows], self.trials.action[rows]
        predicted = self.beliefs["observation_probability"][rows]
        return self._compare_frequencies(
            "observations", observed, context, predicted, _MAX_OBSERVATION_LOSS
        )

    def compare_rewards(self, rows: _Rows) -> str | None:
        """Compare the rewards with their probabilities given the action and the observation."""
        context = self.trials.action[rows]
        if self.trials.observation.ndim == 1:
            context = context * self.task.observation_size + self.trials.observation[rows]
        joint = self.beliefs["outcome_probability"][rows]
        marginal = self.beliefs["observation_probability"][rows]
        predicted = joint / np.where(joint > 0, marginal, 1)
        observed = self.trials.reward[rows]
        return self._compare_frequencies("rewards", observed, context, predicted, _MAX_REWARD_LOSS)

    def compare_mean_reward(self, rows: _Rows) -> str | None:
        """Compare the rewards with their expectations, for a reference without finite outcomes."""
        rewards, actions = self.trials.reward[rows], self.trials.action[rows]
        expected_by_action = self.beliefs["expected_reward"][rows]
        expected = gather_chosen_values(self.task.actions, actions, expected_by_action)
        residuals = rewards - expected
        if abs(residuals.sum()) <= self._critical_z * np.linalg.norm(residuals):
            return None
        reward_std = self.task.random_reward_statistics.std
        if abs(residuals.mean()) <= reward_std or not reward_std:
            return None
        return (
            f"the mean reward is {rewards.mean():.3g}, but its expectation for these actions is "
            f"{expected.mean():.3g}; check the rewards' units and "
            + describe_task_options(self.task)
        )

    def compare_gaussian_rewards(
        self, innovations: _GaussianInnovations, rows: _Rows
    ) -> str | None:
        """Compare the rewards with the options `mean`, `noise` and `prior` of `gaussian`."""
        env = self.task.env
        assert isinstance(env, GaussianBandit)
        values, is_first_pull = innovations.values[rows], innovations.is_first_pull[rows]
        first_pulls, later_pulls = values[is_first_pull], values[~is_first_pull]

        estimates = {}  # of the options that the rewards rule out
        mean, noise = first_pulls.mean(), env.noise
        standardized_offset = abs(mean - env.mean) / math.hypot(env.prior, env.noise)
        if standardized_offset > max(1, self._critical_z / math.sqrt(len(first_pulls))):
            estimates["mean"] = mean
        if self._has_wrong_scale(later_pulls / env.noise, len(later_pulls)):
            noise = estimates["noise"] = math.sqrt(np.mean(later_pulls**2))
        standardized = (first_pulls - mean) / math.hypot(env.prior, noise)
        if self._has_wrong_scale(standardized, len(first_pulls) - 1):
            # A prior standard deviation far below the noise cannot be estimated.
            estimates["prior"] = math.sqrt(max(first_pulls.var(ddof=1) - noise**2, noise**2 / 100))
        if not estimates:
            return None

        rounded = {name: float(f"{value:.3g}") for name, value in estimates.items()}
        declared = ", ".join(f"{name}={getattr(env, name):.3g}" for name in estimates)
        return (
            f"the rewards have the mean {mean:.3g} on an arm's first pull and the standard "
            f"deviation {self.trials.reward[rows].std():.3g}, which rules out {declared}; pass "
            f"the experiment's values, which are near {format_task_spec(self.task, rounded)}"
        )

    def _has_wrong_scale(self, standardized: np.ndarray, degrees_of_freedom: int) -> bool:
        """Return whether values that should be standard normal have a grossly different scale."""
        if degrees_of_freedom < 1:
            return False
        statistic = np.sum(standardized**2)
        if 1 / _MAX_SCALE_RATIO < math.sqrt(statistic / degrees_of_freedom) < _MAX_SCALE_RATIO:
            return False
        # Rounded rewards can be equal by chance, so a few equal ones are no evidence.
        clipped_statistic = max(statistic, degrees_of_freedom / 100)
        lower_tail = scipy.stats.chi2.cdf(clipped_statistic, degrees_of_freedom)
        upper_tail = scipy.stats.chi2.sf(statistic, degrees_of_freedom)
        return bool(min(lower_tail, upper_tail) < self.significance / 2)

    def _compare_frequencies(
        self,
        name: str,
        observed: np.ndarray,
        context: np.ndarray,
        predicted: np.ndarray,
        max_loss: float,
    ) -> str | None:
        """Compare the task's `predicted` probabilities of `observed` with running frequencies.

        Under the task, their likelihood ratio is a martingale. By Ville's inequality it exceeds
        1 / significance with at most that probability, however the actions were chosen.
        """
        task_log_likelihood = np.log(np.maximum(predicted, np.finfo(float).tiny)).sum()
        loss = _compute_log_marginal_likelihood(observed, context) - task_log_likelihood
        if loss <= max(-math.log(self.significance), max_loss * len(observed)):
            return None
        return (
            f"the task predicts the {name} worse than their frequencies after each action do, by "
            f"{loss / len(observed):.2f} nats per trial; check the codes of --actions, "
            f"--observations and --rewards, and {describe_task_options(self.task)}"
        )


@dataclass(frozen=True)
class _GaussianInnovations:
    """A Gaussian bandit's rewards, transformed to be independent however the arms were chosen.

    An arm's first reward in an episode is N(mean, prior² + noise²). For a later one, the scaled
    difference from the mean of the arm's earlier rewards is N(0, noise²).
    """

    values: Float[np.ndarray, " trials"]
    is_first_pull: Bool[np.ndarray, " trials"]

    @classmethod
    def from_trials(cls, trials: ParsedTrials) -> Self:
        order = np.argsort(trials.episodes.step, kind="stable")
        rewards = pd.Series(trials.reward[order], order)
        by_arm = rewards.groupby([trials.episodes.episode_index[order], trials.action[order]])
        earlier_count = by_arm.cumcount().sort_index().to_numpy()
        earlier_sum = (by_arm.cumsum() - rewards).sort_index().to_numpy()
        differences = trials.reward - earlier_sum / np.maximum(earlier_count, 1)
        scales = np.sqrt(np.maximum(earlier_count, 1) / (earlier_count + 1))
        return cls(scales * differences, earlier_count == 0)


def _compute_log_marginal_likelihood(observed: np.ndarray, context: np.ndarray) -> float:
    """Return log P(`observed`) under one Dirichlet(½)-categorical model for each `context`."""
    outcomes, levels = pd.factorize(observed)
    contexts, _ = pd.factorize(context)
    level_count = max(len(levels), 2)
    counts = np.unique_counts(contexts * level_count + outcomes).counts
    normalizers = gammaln(np.bincount(contexts) + level_count / 2) - gammaln(level_count / 2)
    return float(np.sum(gammaln(counts + 0.5) - gammaln(0.5)) - normalizers.sum())
