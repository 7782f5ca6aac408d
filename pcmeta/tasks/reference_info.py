"""The optional attributes of a Bayes reference, with their defaults."""

import math
from dataclasses import dataclass
from typing import Self

from pcmeta.protocols import BayesReference, HasValues, implements_protocol
from pcmeta.utils.reference_returns import ReferenceReturns


@dataclass(frozen=True)
class ReferenceInfo:
    """What a Bayes reference declares about itself. Read it from `Task.reference_info`.

    Attributes:
        returns: The returns that regret and score are measured against.
        blind_upper: An upper bound on the return of any open-loop policy, or NaN if unknown.
        value_sem: The standard error of `returns.value`, or None if that is not a sample mean.
        has_action_values: Whether `gaps` are differences of values, V − Q. Otherwise they only
            rank the actions, as those of an index policy do.
        has_costly_gaps: Whether `gaps` costs so much more than an environment step that
            evaluation should sum sampled rewards instead.
        is_time_invariant: Whether values depend on the timestep only through the number of
            remaining steps. One plan then also serves every shorter horizon.
    """

    returns: ReferenceReturns
    blind_upper: float
    value_sem: float | None
    has_action_values: bool
    has_costly_gaps: bool
    is_time_invariant: bool

    @classmethod
    def from_reference(cls, reference: BayesReference) -> Self:
        """Read the attributes of `reference`, and use the default for each that it omits."""
        is_optimal = bool(getattr(reference, "optimal", True))
        returns = ReferenceReturns(
            value=float(reference.value),
            upper=float(getattr(reference, "upper", reference.value)) if is_optimal else math.nan,
            random=float(reference.random),
            blind=float(getattr(reference, "blind", math.nan)),
        )
        return cls(
            returns=returns,
            blind_upper=float(getattr(reference, "blind_upper", returns.blind)),
            value_sem=getattr(reference, "value_sem", None),
            has_action_values=is_optimal or implements_protocol(reference, HasValues),
            has_costly_gaps=getattr(reference, "has_costly_gaps", False),
            is_time_invariant=getattr(reference, "is_time_invariant", False),
        )
