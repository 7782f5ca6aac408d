"""The state of a recurrent agent."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
from jaxtyping import Array, Float, PyTree

Hidden = Float[Array, "*batch features"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _OutputPlaceholder:
    """Replaces the cell's output inside a carry, so that a state stores that array only once."""


class RecurrentState(NamedTuple):
    """The results of one step of a cell.

    Attributes:
        hidden: The cell's output.
        other_carry: The cell's carry, with a placeholder wherever it contains the output.
        gates: Activations that the backward pass can reuse. Later steps do not depend on them.
        action_mask: Which actions are valid at this step, or None if the task has no masks.
    """

    hidden: Hidden
    other_carry: PyTree
    gates: PyTree = ()
    action_mask: Array | None = None

    @classmethod
    def from_cell_outputs(cls, carry: PyTree, output: Hidden, gates: PyTree = ()) -> Self:
        """Build a state from the `carry`, the `output` and any `gates` that a cell returned."""
        other_carry = jax.tree.map(
            lambda leaf: _OutputPlaceholder() if leaf is output else leaf, carry
        )
        return cls(output, other_carry, gates)

    @property
    def carry(self) -> PyTree:
        """The carry in the form that the cell returned it."""

        def is_placeholder(node: object) -> bool:
            return isinstance(node, _OutputPlaceholder)

        return jax.tree.map(
            lambda node: self.hidden if is_placeholder(node) else node,
            self.other_carry,
            is_leaf=is_placeholder,
        )
