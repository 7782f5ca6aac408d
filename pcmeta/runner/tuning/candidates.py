"""The record of one candidate in a search, and the rungs at which it is evaluated."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any, Self

# The fractions of training at which the candidates are evaluated. The schedules span all of it.
RUNGS = (0.25, 0.5, 1.0)


@dataclasses.dataclass
class Candidate:
    """One assignment of the searched settings, and its results so far.

    A return is NaN if training diverged.

    Attributes:
        settings: The value of each searched setting.
        pool: The index of the pool in which it competes. None for the preset, which never stops.
        rung_returns: Its return at each of `RUNGS` that it has reached, on its first seed.
        repeat_returns: Its final return on each further seed.
        is_stopped: Whether it was stopped before the end of training.
    """

    settings: dict[str, float]
    pool: int | None = None
    rung_returns: list[float] = dataclasses.field(default_factory=list)
    repeat_returns: list[float] = dataclasses.field(default_factory=list)
    is_stopped: bool = False

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Deserialize `saved`, a result of `to_dict`."""
        returns = {
            name: [math.nan if value is None else float(value) for value in saved[name]]
            for name in ("rung_returns", "repeat_returns")
        }
        return cls(**{**saved, **returns})

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with null for NaN."""
        return vars(self) | {
            name: [None if math.isnan(value) else value for value in getattr(self, name)]
            for name in ("rung_returns", "repeat_returns")
        }

    @property
    def is_complete(self) -> bool:
        """Whether it has been trained to the end."""
        return len(self.rung_returns) == len(RUNGS)

    @property
    def final_returns(self) -> list[float]:
        """Its return at the end of training, for each seed on which it got there."""
        return [self.rung_returns[-1], *self.repeat_returns] if self.is_complete else []

    @property
    def mean_return(self) -> float:
        """The mean of `final_returns`, or NaN if there are none."""
        return statistics.fmean(self.final_returns) if self.is_complete else math.nan

    @property
    def cost(self) -> float:
        """Its training so far, in multiples of one seed's."""
        return (0, *RUNGS)[len(self.rung_returns)] + len(self.repeat_returns)


def to_objective(episode_return: float) -> float:
    """Return `episode_return` as a value to maximize: NaN, from divergence, becomes −∞."""
    return -math.inf if math.isnan(episode_return) else episode_return
