"""A pytree wrapper, so that a user's agent or Bayes reference can be an ordinary object."""

from typing import Any

import jax


@jax.tree_util.register_static
class _StaticProxy:
    """A pytree without leaves. The wrapped object's arrays become constants of a program."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)


def as_pytree(instance: Any) -> Any:
    """Return `instance` if it is a pytree node, and otherwise a proxy that `jit` accepts."""
    return _StaticProxy(instance) if jax.tree_util.all_leaves([instance]) else instance
