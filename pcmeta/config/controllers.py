"""Options of controller extraction, which the command line validates before it imports JAX."""

from typing import NamedTuple

from pcmeta.config.validation import validate_number

DEFAULT_MAX_NODES = 32
DEFAULT_TOLERANCE = 0.01


class ControllerLimits(NamedTuple):
    """Limits on the search for a finite-state controller.

    Attributes:
        max_nodes: The maximum number of nodes.
        tolerance: The fraction of episodes that the controller may fail to reproduce.
    """

    max_nodes: int
    tolerance: float


def validate_controller_limits(max_nodes: int, tolerance: float) -> ControllerLimits:
    """Return `max_nodes` and `tolerance`, or raise `PcmetaError` if either is out of range."""
    return ControllerLimits(
        validate_number("max_nodes", max_nodes, int, 1, 128),
        validate_number("tolerance", tolerance, float, 0, 1, exclusive_maximum=True),
    )
