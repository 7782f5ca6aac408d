"""The search space of `pcmeta tune`: its default, and the parsing and validation of a user's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pcmeta.config.setting_values import validate_settings
from pcmeta.config.settings import SETTING_FIELDS, TRACED_SETTINGS, Settings
from pcmeta.config.suggestions import format_unknown_name
from pcmeta.errors import PcmetaError, check_input

# A budget is in multiples of one seed's training.
DEFAULT_BUDGET = 20
MIN_BUDGET = 3  # the preset, and one pool of candidates
MAX_BUDGET = 1000


class SearchRange(NamedTuple):
    """The values of one setting from `low` to `high`, inclusive."""

    low: float
    high: float

    @property
    def is_logarithmic(self) -> bool:
        """Whether the range is sampled and drawn on a log scale."""
        return self.low > 0


SearchSpace = dict[str, SearchRange]  # by setting name

# These are multiplied by the preset's value.
_RELATIVE_RANGES = {
    "learning_rate": SearchRange(0.5, 5),
    "model_learning_rate": SearchRange(1 / 3, 3),
    "entropy_weight": SearchRange(0.25, 4),
    "final_entropy": SearchRange(0.5, 8),
}
_ABSOLUTE_RANGES = {
    "value_weight": SearchRange(0.01, 1),
    "head_rate": SearchRange(1, 8),
    "gae_lambda": SearchRange(0.6, 0.98),
}


def make_default_space(settings: Settings) -> SearchSpace:
    """Return the default search space around the untuned `settings`, including unused settings."""
    space = {}
    for name, factors in _RELATIVE_RANGES.items():
        if value := getattr(settings, name):
            maximum = SETTING_FIELDS[name].metadata["maximum"]
            space[name] = SearchRange(value * factors.low, min(value * factors.high, maximum))
    space |= _ABSOLUTE_RANGES
    if settings.first_penalty < 1:  # otherwise the preset does not scale negative rewards
        space["first_penalty"] = SearchRange(0, 1)
    return space


def validate_space(space: Any, fixed_settings: Mapping[str, Any]) -> SearchSpace:
    """Validate a user's search space.

    Args:
        space: A mapping from settings to pairs of bounds.
        fixed_settings: The settings that are given for all agents. None may also be searched.

    Returns:
        The ranges, sorted by setting name.

    Raises:
        PcmetaError: If `space` is empty, or has an invalid range or a setting that is not traced.
    """
    check_input(
        isinstance(space, Mapping) and space,
        f"space must map at least one setting to [LOW, HIGH], not {space!r}",
    )
    for name in space:
        if name not in SETTING_FIELDS:
            raise PcmetaError(format_unknown_name("setting", name, TRACED_SETTINGS))
        check_input(
            name in TRACED_SETTINGS,
            f"space cannot have {name}; expected real-valued settings, which share one compiled "
            f"program. To compare its values, list an agent for each, as in rl2:{name}=VALUE",
        )
        check_input(name not in fixed_settings, f"{name} is given both alone and in space")
    return {name: _validate_range(name, space[name]) for name in sorted(space)}


def _validate_range(name: str, bounds: Any) -> SearchRange:
    message = f"the range of {name} must be LOW,HIGH with LOW < HIGH, not {bounds!r}"
    check_input(
        isinstance(bounds, list | tuple) and len(bounds) == len(SearchRange._fields), message
    )
    low, high = (validate_settings({name: bound})[name] for bound in bounds)
    check_input(low < high, message)
    return SearchRange(low, high)
