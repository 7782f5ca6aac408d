"""The built-in task `dynamic`."""

from pcmeta.pomdp import examples
from pcmeta.tasks.finite import build_pomdp_components
from pcmeta.tasks.task import TaskComponents


def build_components(variant: str, stay: float) -> TaskComponents:
    """Build the restless bandit `variant`, whose arms keep their level with probability `stay`."""
    return build_pomdp_components(
        examples.make_dynamic_bandit(variant.removeprefix("asymmetric_"), stay)
    )
