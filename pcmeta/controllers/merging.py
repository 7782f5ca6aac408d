"""Red-blue state merging: learning a controller from the prefix tree of demonstrations.

Red nodes of the tree are the controller's nodes, and blue nodes are their other children. The
heaviest blue node is merged into the compatible red node with the most evidence, or else is
promoted to red. Two prefixes that have no later signal in common are compatible, so the controller
can be smaller than any bisimulation of the tree.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from pcmeta.controllers.controller import NO_EDGE
from pcmeta.controllers.demonstrations import Demonstrations

_ROOT = 0  # the empty prefix, before the first observation
_MISSING = object()  # in the undo log, the previous value of a new dictionary key


class ControllerGraph(NamedTuple):
    """The `actions` and `edges` of a `Controller`."""

    actions: Int[np.ndarray, " nodes"]
    edges: Int[np.ndarray, "nodes+1 signals"]

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return len(self.actions)


def merge_states(
    demonstrations: Demonstrations,
    signal_count: int,
    max_nodes: int,
    tolerance: float,
    max_comparisons: int | None = None,
) -> ControllerGraph:
    """Learn a controller by red-blue state merging.

    Args:
        demonstrations: The episodes to reproduce.
        signal_count: The number of distinct signals.
        max_nodes: Merging stops when the controller has this many nodes.
        tolerance: The fraction of the episodes through a blue node that its merge may contradict.
        max_comparisons: The number of node pairs, in breadth-first order, on which a merge is
            scored. By default all.

    Returns:
        The controller. Transitions that were never seen or merged are `NO_EDGE`.
    """
    tree = _PrefixTree(demonstrations)
    while len(tree.red_nodes) < max_nodes and (blue_edges := tree.list_blue_edges()):
        parent, signal = max(blue_edges, key=lambda edge: tree.weights[tree.get_child(*edge)])
        evidence_by_node = {}
        for red_node in tree.red_nodes:
            evidence = tree.merge_subtree(parent, signal, red_node, tolerance, max_comparisons)
            if evidence is not None:
                evidence_by_node[red_node] = evidence
            tree.roll_back()
        if evidence_by_node:
            best_node = max(evidence_by_node, key=evidence_by_node.__getitem__)
            tree.merge_subtree(parent, signal, best_node)
            tree.commit_changes()
        else:
            tree.red_nodes[tree.get_child(parent, signal)] = len(tree.red_nodes)
    return tree.to_graph(signal_count)


class _PrefixTree:
    """The prefix tree of some demonstrations' signals, with an undo log for trial merges.

    Attributes:
        children: For each node, its child by signal.
        weights: The fraction of the episodes that pass through each node.
        action_masks: Each node's allowed actions, as a bitmask.
        red_nodes: The controller's index of each red node.
    """

    def __init__(self, demonstrations: Demonstrations) -> None:
        self.children: list[dict[int, int]] = [{}]
        self.weights = [1.0]
        self.action_masks = [0]
        self.red_nodes: dict[int, int] = {}
        self._undo_log: list[tuple[Any, int, Any]] = []  # (container, key, previous value)
        episode_nodes = np.full(len(demonstrations.weights), _ROOT)
        for step, is_active in enumerate(demonstrations.mask):
            episode_nodes[is_active] = self._add_level(
                episode_nodes[is_active],
                demonstrations.signals[step, is_active],
                demonstrations.allowed_actions[step, is_active],
                demonstrations.weights[is_active],
            )

    def get_child(self, parent: int, signal: int) -> int:
        return self.children[parent][signal]

    def list_blue_edges(self) -> list[tuple[int, int]]:
        """Return each (parent, signal) that leads from the root or a red node to a blue node."""
        return [
            (parent, signal)
            for parent in (_ROOT, *self.red_nodes)
            for signal, child in self.children[parent].items()
            if child not in self.red_nodes
        ]

    def merge_subtree(
        self,
        parent: int,
        signal: int,
        red_node: int,
        tolerance: float = math.inf,
        max_comparisons: int | None = None,
    ) -> float | None:
        """Redirect the edge (`parent`, `signal`) to `red_node`, and fold its subtree in.

        Where two nodes have no allowed action in common, the lighter one's subtree is dropped. A
        red node is never dropped.

        Returns:
            The evidence for the merge, which is the weight of the steps on which both sides agree.
            None if the dropped weight exceeds the fraction `tolerance` of the subtree's.
        """
        children, weights, action_masks = self.children, self.weights, self.action_masks
        blue_node = children[parent][signal]
        conflict_budget, evidence = tolerance * weights[blue_node], 0.0
        self._set_item(children[parent], signal, red_node)
        # A breadth-first queue. Each target is looked up late, as `edges[edge_signal]`, because an
        # earlier conflict may have replaced it.
        queue = [(blue_node, children[parent], signal)]
        for source, edges, edge_signal in itertools.islice(queue, max_comparisons):
            target = edges[edge_signal]
            if not action_masks[source] & action_masks[target]:
                keeps_source = weights[source] > weights[target] and target not in self.red_nodes
                conflict_budget -= weights[target if keeps_source else source]
                if conflict_budget < 0:
                    return None
                if keeps_source:
                    self._set_item(edges, edge_signal, source)
                continue
            evidence += min(weights[source], weights[target])
            if action_masks[target] & ~action_masks[source]:
                self._set_item(action_masks, target, action_masks[source] & action_masks[target])
            self._set_item(weights, target, weights[source] + weights[target])
            for next_signal, child in children[source].items():
                if next_signal in children[target]:
                    queue.append((child, children[target], next_signal))
                else:
                    self._set_item(children[target], next_signal, child)
        return evidence

    def roll_back(self) -> None:
        """Undo all merges since the last commit."""
        for container, key, previous_value in reversed(self._undo_log):
            if previous_value is _MISSING:
                del container[key]
            else:
                container[key] = previous_value
        self._undo_log.clear()

    def commit_changes(self) -> None:
        """Make all merges so far permanent."""
        self._undo_log.clear()

    def to_graph(self, signal_count: int) -> ControllerGraph:
        """Return the red nodes as a controller, each with its lowest allowed action."""
        edges = np.full((len(self.red_nodes) + 1, signal_count), NO_EDGE)
        for row, node in enumerate((*self.red_nodes, _ROOT)):
            for signal, child in self.children[node].items():
                edges[row, signal] = self.red_nodes.get(child, NO_EDGE)
        lowest_bits = [
            self.action_masks[node] & -self.action_masks[node] for node in self.red_nodes
        ]
        return ControllerGraph(np.array([bit.bit_length() - 1 for bit in lowest_bits]), edges)

    def _add_level(
        self,
        parents: np.ndarray,
        signals: np.ndarray,
        allowed_actions: np.ndarray,
        weights: np.ndarray,
    ) -> np.ndarray:
        """Insert one step of each episode below `parents`, and return the node that it reaches."""
        stride, first_new_node = int(signals.max()) + 1, len(self.children)
        edge_keys, child_offsets = np.unique(parents * stride + signals, return_inverse=True)
        for child, edge_key in enumerate(edge_keys.tolist(), first_new_node):
            parent, signal = divmod(edge_key, stride)
            self.children[parent][signal] = child
        self.children += [{} for _ in range(len(edge_keys))]
        self.weights += np.bincount(child_offsets, weights).tolist()

        # A node allows the actions that all its episodes allow.
        action_count = allowed_actions.shape[1]
        is_allowed = np.ones((len(edge_keys), action_count), bool)
        episode, action = np.nonzero(~allowed_actions)
        is_allowed[child_offsets[episode], action] = False
        bits = 2 ** np.arange(action_count, dtype=np.int64 if action_count < 63 else object)
        self.action_masks += (is_allowed @ bits).tolist()
        return first_new_node + child_offsets

    def _set_item(self, container: Any, key: int, value: Any) -> None:
        """Set `container[key]`, and record its previous value in the undo log."""
        is_new = type(container) is dict and key not in container
        self._undo_log.append((container, key, _MISSING if is_new else container[key]))
        container[key] = value
