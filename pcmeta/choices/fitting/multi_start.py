"""Maximize each subject's likelihood from several starts, with cross-validation.

Each subject has 1 + `FOLD_COUNT` fits. Fit 0 uses all trials, and fit 1 + k holds out fold k.
"""

from typing import NamedTuple

import numpy as np
import scipy.stats
from jaxtyping import Float

from pcmeta.choices.fitting.dataset import FOLD_COUNT
from pcmeta.choices.fitting.derivatives import ValueAndDerivatives
from pcmeta.choices.fitting.likelihood import LogLikelihood
from pcmeta.choices.fitting.newton import maximize_batch

_FOLD_MASKS = np.vstack([np.ones(FOLD_COUNT), 1 - np.eye(FOLD_COUNT)]) > 0  # [fits, folds]
_FIT_COUNT = len(_FOLD_MASKS)
_MAX_CANDIDATES_PER_START = 64
_LOG_LIKELIHOOD_TOLERANCE = 1e-10  # for rounding errors


class MultiStartResult(NamedTuple):
    """The best fit of one model to each subject.

    Attributes:
        points: The maximum-likelihood estimate on all trials, in the unit cube.
        log_likelihood: The log-likelihood there.
        held_out_log_likelihood: The sum over folds of a fold's log-likelihood at the estimate
            from the other folds.
    """

    points: Float[np.ndarray, "subjects parameters"]
    log_likelihood: Float[np.ndarray, " subjects"]
    held_out_log_likelihood: Float[np.ndarray, " subjects"]


def maximize_likelihood(
    likelihood: LogLikelihood, subject_count: int, parameter_count: int, start_count: int
) -> MultiStartResult:
    """Fit a model to each subject. No fit uses its held-out fold, even to select its starts.

    Args:
        likelihood: The model's log-likelihood.
        subject_count: The number of subjects.
        parameter_count: The number of free parameters, which may be 0.
        start_count: The number of starting points of each fit.
    """
    if parameter_count:
        starts = _select_starts(likelihood, subject_count, parameter_count, start_count)
        points = _optimize_from_starts(likelihood, starts)
        points[:, 0] = _move_to_bounds(likelihood, points[:, 0])
    else:
        points = np.zeros((subject_count, _FIT_COUNT, 0))
    by_fold = _evaluate_points(likelihood, points)
    return MultiStartResult(
        points=points[:, 0],
        log_likelihood=by_fold[:, 0].sum(1),
        held_out_log_likelihood=np.trace(by_fold[:, 1:], axis1=1, axis2=2),
    )


def _select_starts(
    likelihood: LogLikelihood, subject_count: int, parameter_count: int, start_count: int
) -> Float[np.ndarray, "subjects fits starts parameters"]:
    """Return the best Halton point in each of `start_count` strata of the first parameter."""
    stratum_size = min(2 ** (parameter_count + 2), _MAX_CANDIDATES_PER_START)
    candidates = scipy.stats.qmc.Halton(parameter_count, rng=0).random(start_count * stratum_size)
    candidates = candidates[np.argsort(candidates[:, 0])]
    subject_candidates = np.broadcast_to(candidates, (subject_count, *candidates.shape))
    by_fold = _evaluate_points(likelihood, subject_candidates)
    by_fit = np.nan_to_num(np.where(_FOLD_MASKS[:, None], by_fold[:, None], 0).sum(-1), nan=-np.inf)
    by_stratum = by_fit.reshape(subject_count, _FIT_COUNT, start_count, stratum_size)
    return candidates[by_stratum.argmax(-1) + stratum_size * np.arange(start_count)]


def _optimize_from_starts(
    likelihood: LogLikelihood, starts: Float[np.ndarray, "subjects fits starts parameters"]
) -> Float[np.ndarray, "subjects fits parameters"]:
    """Run the optimizer from all `starts` as one batch, and return each fit's best point."""
    subject_indices, fit_indices, _ = np.indices(starts.shape[:-1]).reshape(3, -1)

    def evaluate_objective(problems: np.ndarray, points: np.ndarray) -> ValueAndDerivatives:
        fold_mask = _FOLD_MASKS[fit_indices[problems]]
        return likelihood.compute_with_derivatives(subject_indices[problems], points, fold_mask)

    maxima = maximize_batch(evaluate_objective, starts.reshape(len(subject_indices), -1))
    best_starts = maxima.values.reshape(starts.shape[:-1]).argmax(-1)
    points = maxima.points.reshape(starts.shape)
    return np.take_along_axis(points, best_starts[..., None, None], 2)[:, :, 0]


def _move_to_bounds(
    likelihood: LogLikelihood, points: Float[np.ndarray, "subjects parameters"]
) -> Float[np.ndarray, "subjects parameters"]:
    """Move each parameter to a bound if the likelihood is as high there.

    Where the likelihood saturates or is flat, the optimizer stops at an arbitrary interior value,
    which could be mistaken for an estimate.
    """
    for index in range(points.shape[1]):
        candidates = np.repeat(points[:, None], 3, axis=1)  # unchanged, lower bound, upper bound
        candidates[:, 1:, index] = 0, 1
        values = np.nan_to_num(_evaluate_points(likelihood, candidates).sum(-1), nan=-np.inf)
        values[:, 0] -= _LOG_LIKELIHOOD_TOLERANCE
        points = candidates[np.arange(len(points)), values.argmax(1)]
    return points


def _evaluate_points(
    likelihood: LogLikelihood, points: Float[np.ndarray, "subjects points parameters"]
) -> Float[np.ndarray, "subjects points folds"]:
    subject_count, point_count, parameter_count = points.shape
    subject_indices = np.repeat(np.arange(subject_count), point_count)
    flat_points = points.reshape(subject_count * point_count, parameter_count)
    by_fold = likelihood.compute_by_fold(subject_indices, flat_points)
    return by_fold.reshape(subject_count, point_count, FOLD_COUNT)
