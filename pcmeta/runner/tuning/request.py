"""The validated options of `tune`. This module does not import JAX."""

import dataclasses
from typing import Any, ClassVar, Self

from pcmeta.config.search import MAX_BUDGET, MIN_BUDGET, SearchSpace, validate_space
from pcmeta.config.validation import validate_number
from pcmeta.runner.request import DEFAULT_OPTIONS, SweepRequest

DEFAULT_TUNE_OPTIONS = {name: value for name, value in DEFAULT_OPTIONS.items() if name != "grid"}
DEFAULT_TUNE_OPTIONS |= {"out": "runs/tune", "budget": None, "space": None}


@dataclasses.dataclass(frozen=True)
class TuneRequest(SweepRequest):
    """The options of the sweep that trains the winners, and those of the search.

    Attributes:
        budget: The cost of the search for each task and agent, in multiples of one seed's training.
            None means an existing search's value, or else `DEFAULT_BUDGET`.
        space: The ranges to search, or None for the default space.
    """

    default_options: ClassVar[dict[str, Any]] = DEFAULT_TUNE_OPTIONS

    budget: int | None = None
    space: SearchSpace | None = None

    @classmethod
    def _from_merged_options(cls, merged_options: dict[str, Any]) -> Self:
        request = super()._from_merged_options(merged_options)
        budget, space = merged_options.get("budget"), merged_options.get("space")
        if budget is not None:
            budget = validate_number("budget", budget, int, MIN_BUDGET, MAX_BUDGET)
        if space is not None:
            space = validate_space(space, request.settings)
        return dataclasses.replace(request, budget=budget, space=space)
