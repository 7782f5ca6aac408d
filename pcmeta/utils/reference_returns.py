"""The returns that regret and score are measured against. Imports no JAX."""

import math
from typing import Any, NamedTuple

import numpy as np

# Returns that differ by at most this fraction of their size are equal up to rounding.
_RELATIVE_TOLERANCE = 1e-9
# `is_stuck` treats scores this close as equal, because action probabilities are float32.
_SCORE_TOLERANCE = 1e-6


class ReferenceReturns(NamedTuple):
    """The expected returns of a task's reference policies. An unknown return is NaN.

    The methods that take `returns` and `sem`, its standard error, accept scalars or arrays.

    Attributes:
        value: The Bayes-optimal return, or a lower bound on it.
        upper: An upper bound on the Bayes-optimal return.
        random: The return of the uniform policy.
        blind: The return of the best known open-loop policy.
    """

    value: float
    upper: float
    random: float
    blind: float = math.nan

    @property
    def kind(self) -> str:
        """The status of `value`: "optimal", "bounded", "not optimal" or "none"."""
        if math.isnan(self.upper):
            return "none" if math.isnan(self.value) else "not optimal"
        return "optimal" if self.are_bounds_equal(self.value, self.upper) else "bounded"

    def are_bounds_equal(self, lower: float, upper: float) -> bool:
        """Return whether `lower` and `upper` differ only by rounding, at this task's scale."""
        return upper - lower <= _RELATIVE_TOLERANCE * max(abs(self.value), abs(self.random))

    def compute_score(self, returns: Any, best_return: float | None = None) -> Any:
        """Normalize `returns`, so that `random` is 0 and `best_return` (by default `value`) is 1.

        The score is NaN if those two are equal.
        """
        span = (self.value if best_return is None else best_return) - self.random
        is_defined = span > _RELATIVE_TOLERANCE * abs(self.value)
        return (returns - self.random) / (span if is_defined else math.nan)

    def is_stuck(self, returns: Any, sem: Any) -> Any:
        """Return whether `returns` are no better than `blind`, although the optimum is."""
        # Allow two standard errors of noise, but at most half of the distance to the optimum.
        margin = np.minimum(2 * sem, (self.value - self.blind) / 2)
        max_score = self.compute_score(self.blind + margin) + _SCORE_TOLERANCE
        is_blind_suboptimal = self.compute_score(self.blind) < 1 - 2 * _SCORE_TOLERANCE
        return (self.compute_score(returns) <= max_score) & is_blind_suboptimal

    def compute_metrics(self, returns: Any, sem: Any) -> dict[str, Any]:
        """Return the table columns that compare `returns` with the references.

        `regret_upper` and `score_lower` are measured against `upper` instead of `value`.
        """
        return {
            "return": returns,
            "regret": self.value - returns,
            "score": self.compute_score(returns),
            "sem": sem,
            "regret_upper": self.upper - returns,
            "score_lower": self.compute_score(returns, self.upper),
            "reference": self.kind,
            "blind_return": self.blind,
            "blind_score": self.compute_score(self.blind),
            "stuck": self.is_stuck(returns, sem),
        }

    def make_solution_summary(
        self, horizon: int | None, gamma: float, blind_upper: float
    ) -> dict[str, Any]:
        """Return the dictionary that `pcmeta.solve` reports, with None for an unknown return.

        Args:
            horizon: The task's horizon, or None if it is infinite.
            gamma: The task's discount.
            blind_upper: An upper bound on the return of any open-loop policy.
        """
        # No open-loop policy beats the optimal one, whose bound may be tighter.
        blind_upper = np.maximum(self.blind, np.fmin(blind_upper, self.upper))
        returns = {
            name: None if math.isnan(value) else float(value)
            for name, value in (self._asdict() | {"blind_upper": blind_upper}).items()
        }
        return {"horizon": horizon, "gamma": gamma, "reference": self.kind, **returns}
