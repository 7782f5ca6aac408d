"""The built-in task `cart`."""

from pcmeta.bayes.cart import CartBayes
from pcmeta.envs.cart import Cart
from pcmeta.tasks.task import TaskComponents


def build_components() -> TaskComponents:
    """Build the cart task, which has no options."""
    return TaskComponents(Cart(), CartBayes.plan)
