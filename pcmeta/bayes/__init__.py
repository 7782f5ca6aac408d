"""Bayes references: an exact belief filter and a plan for each family of tasks.

Each class implements `pcmeta.protocols.BayesReference`, which documents the shared methods. Its
`plan` constructor computes the tables in NumPy, in float64, and its methods read them in JAX. The
*gap* of an action is its negated advantage, V(b) − Q(b, a).
"""

import numpy as np

# Action values that are closer than this differ only by rounding error.
TIE_TOLERANCE = 1e-11


def compute_gaps(action_values: np.ndarray) -> np.ndarray:
    """Return max Q − Q along the last axis of `action_values`. Ties are exactly 0."""
    gaps = action_values.max(-1, keepdims=True) - action_values
    return np.where(gaps < TIE_TOLERANCE, 0.0, gaps)


def sum_discounts(horizon: int, gamma: float) -> float:
    """Return Σ `gamma`^t over the timesteps t < `horizon`."""
    return float(np.sum(gamma ** np.arange(horizon)))


def make_trapezoid_weights(count: int) -> np.ndarray:
    """Return the trapezoidal rule's weights for a mean over `count` evenly spaced points."""
    return np.r_[0.5, np.ones(count - 2), 0.5] / (count - 1)
