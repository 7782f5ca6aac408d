"""The built-in task `tiger`."""

from pcmeta.pomdp import examples
from pcmeta.tasks.finite import build_pomdp_components
from pcmeta.tasks.task import SpaceLabels, TaskComponents

_LABELS = SpaceLabels(
    ("listen", "open-left", "open-right"), ("heard-left", "heard-right", "nothing")
)


def build_components(accuracy: float, stay: float) -> TaskComponents:
    """Build the Tiger problem. `accuracy` and `stay` are those of `examples.tiger`."""
    return build_pomdp_components(examples.tiger(accuracy, stay))._replace(labels=_LABELS)
