"""Linear comparisons of two representations of the same samples: ridge decoding, and CKA."""

import numpy as np
from jaxtyping import Bool, Float, Int

InputMatrix = Float[np.ndarray, "rows inputs"]
OutputMatrix = Float[np.ndarray, "rows outputs"]

# Relative to the largest eigenvalue of the standardized inputs' scatter matrix.
_RIDGE_PENALTIES = np.logspace(-8, 2, 11)
# A column whose standard deviation is below this fraction of its magnitude is constant.
_CONSTANT_TOLERANCE = 1e-6


def compute_decoding_r2(
    source: InputMatrix, target: OutputMatrix, folds: Int[np.ndarray, " rows"]
) -> float:
    """Compute the held-out R² of ridge regression, by nested cross-validation.

    Args:
        source: The inputs, which are standardized.
        target: The outputs to predict.
        folds: Each row's fold. Each fold's penalty is selected by cross-validation within the other
            folds, so there must be at least three.

    Returns:
        The explained fraction of the total variance of `target`, or NaN if `target` is constant.
    """
    source, target = _center_nonconstant_columns(source), _center_nonconstant_columns(target)
    if not target.size:
        return np.nan
    source = source / source.std(0)
    if source.shape[1] > len(source):
        # Ridge regression is invariant to rotation, so reduce the inputs to their span.
        source = source @ np.linalg.qr(source.T).Q
    squared_error = 0.0
    for test_fold in np.unique(folds):
        is_train = folds != test_fold
        validation_errors = sum(
            _compute_ridge_errors(source, target, is_train & (folds != fold), folds == fold)
            for fold in np.unique(folds[is_train])
        )
        test_errors = _compute_ridge_errors(source, target, is_train, ~is_train)
        squared_error += test_errors[np.argmin(validation_errors)]
    return float(1 - squared_error / np.sum(target**2))


def compute_linear_cka(first: InputMatrix, second: OutputMatrix) -> tuple[float, float]:
    """Compute the linear centered kernel alignment, ‖XᵀY‖² / (‖XᵀX‖ ‖YᵀY‖) in Frobenius norms.

    Args:
        first: X, with one row for each sample.
        second: Y, with one row for each sample.

    Returns:
        The CKA from the biased HSIC estimator, and from the unbiased one. The first is well above
        zero for unrelated representations with few samples for their width. Both are NaN if either
        input is constant.
    """
    first, second = _center_nonconstant_columns(first), _center_nonconstant_columns(second)
    if not (first.size and second.size):
        return np.nan, np.nan
    normalizer = np.sqrt(_compute_hsic(first, first) * _compute_hsic(second, second))
    biased, unbiased = _compute_hsic(first, second) / normalizer
    return float(biased), float(unbiased)


def _compute_hsic(x: np.ndarray, y: np.ndarray) -> Float[np.ndarray, "2"]:
    """Return the biased and unbiased linear HSIC of centered `x` and `y`, up to scale."""
    row_count = len(x)
    is_gram_smaller = x.shape[1] * y.shape[1] > row_count**2
    biased = np.sum((x @ x.T) * (y @ y.T)) if is_gram_smaller else np.sum((x.T @ y) ** 2)
    x_diagonal, y_diagonal = np.vecdot(x, x), np.vecdot(y, y)
    correction = (
        x_diagonal.sum() * y_diagonal.sum() / (row_count - 1) - row_count * x_diagonal @ y_diagonal
    )
    return np.array([biased, biased + correction / (row_count - 2)])


def _compute_ridge_errors(
    source: InputMatrix,
    target: OutputMatrix,
    is_train: Bool[np.ndarray, " rows"],
    is_test: Bool[np.ndarray, " rows"],
) -> Float[np.ndarray, " penalties"]:
    """Fit on the train rows, and return the test rows' summed squared error for each penalty."""
    source_mean, target_mean = source[is_train].mean(0), target[is_train].mean(0)
    train_inputs = source[is_train] - source_mean
    eigenvalues, eigenvectors = np.linalg.eigh(train_inputs.T @ train_inputs)
    covariances = eigenvectors.T @ (train_inputs.T @ (target[is_train] - target_mean))
    test_inputs = (source[is_test] - source_mean) @ eigenvectors
    test_targets = target[is_test] - target_mean
    penalties = _RIDGE_PENALTIES * (eigenvalues.max(initial=0) or 1)
    predictions = (test_inputs / (eigenvalues + penalty) @ covariances for penalty in penalties)
    return np.array([np.sum((prediction - test_targets) ** 2) for prediction in predictions])


def _center_nonconstant_columns(matrix: np.ndarray) -> np.ndarray:
    """Drop the constant columns of `matrix`, and subtract the means of the others."""
    matrix = np.asarray(matrix, float)
    matrix = matrix[:, matrix.std(0) > _CONSTANT_TOLERANCE * np.abs(matrix).max(0)]
    return matrix - matrix.mean(0)
