"""A deterministic finite-state controller that implements the `Agent` protocol."""

from typing import Self

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from pcmeta.controllers.signals import SignalAlphabet, format_observation
from pcmeta.envs.actions import make_uniform_policy
from pcmeta.protocols import Experience, View
from pcmeta.tasks.task import SpaceLabels
from pcmeta.utils.pytrees import index_tree

NO_EDGE = -1  # the entry of `edges` for a transition that no episode took
START_NODE = -1  # the state before the first observation; it indexes the last row of `edges`


class Controller(struct.PyTreeNode):
    """A Moore machine: each node takes one action, and each signal selects the next node.

    A signal with no edge leaves the controller at its node. If it is the first signal, it leads to
    node 0.

    Attributes:
        actions: Each node's action.
        edges: The next node for each node and signal, or −1 for none. The last row holds the first
            node for each first signal.
        signals: The reward and observation of each column of `edges`.
        action_count: The number of the task's actions.
        labels: The task's names for its actions and observations.
    """

    actions: Int[np.ndarray, " nodes"]
    edges: Int[np.ndarray, "nodes+1 signals"]
    signals: SignalAlphabet
    action_count: int = struct.field(pytree_node=False)
    labels: SpaceLabels = struct.field(pytree_node=False, default=SpaceLabels())

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return len(self.actions)

    def initial_state(self, observation: Array) -> Array:
        """Return the node after the first `observation`."""
        return self._get_next_node(START_NODE, jnp.float32(0), observation)

    def update(self, node: Array, experience: Experience) -> Array:
        """Return the node that follows `node` on the reward and observation of `experience`."""
        return self._get_next_node(node, experience.reward, experience.observation)

    def policy(self, node: Array) -> distrax.Categorical:
        """Return the distribution that puts all its mass on the action of `node`."""
        return make_uniform_policy(jnp.arange(self.action_count) == jnp.asarray(self.actions)[node])

    def views(self) -> dict[str, View]:
        """Return the controller's only view: its node as a one-hot vector."""
        one_hot = View(
            read=lambda node: jax.nn.one_hot(node, self.node_count),
            write=lambda vector, step: jnp.int32(vector.argmax()),
        )
        return {"paper": one_hot}

    def get_transition_table(self, signals: SignalAlphabet) -> Int[np.ndarray, "rows signals"]:
        """Return `edges` with one column for each of `signals`, and no missing edges."""
        with_unknown_signal = np.pad(self.edges, ((0, 0), (0, 1)), constant_values=NO_EDGE)
        return fill_missing_edges(with_unknown_signal[:, self.signals.find_indices(signals)])

    def pad_to_size(self, node_count: int, signal_count: int) -> Self:
        """Return an equivalent controller with `node_count` nodes and `signal_count` signals.

        Controllers of one size share a compiled program.
        """
        edges = np.full((node_count + 1, signal_count), NO_EDGE)
        edges[np.r_[: self.node_count, START_NODE], : self.signals.size] = self.edges
        # The padding repeats the last signal. `find_index` returns its first occurrence.
        signal_indices = np.minimum(np.arange(signal_count), self.signals.size - 1)
        return self.replace(
            actions=np.resize(self.actions, node_count),
            edges=edges,
            signals=index_tree(self.signals, signal_indices),
        )

    def format_node_labels(self) -> list[str]:
        """Return the name of each node's action."""
        return [format_action(action, self.labels) for action in self.actions]

    def format_edge_labels(self) -> dict[tuple[int, int], list[str]]:
        """Return the names of the signals on each (source, target) edge. The start is node −1."""
        signal_labels = self.signals.format_labels(self.labels.observations)
        edge_labels: dict[tuple[int, int], list[str]] = {}
        for signal in np.flatnonzero(self.edges[START_NODE] != NO_EDGE):
            label = format_observation(self.signals.observations[signal], self.labels.observations)
            target = int(self.edges[START_NODE, signal])
            edge_labels.setdefault((START_NODE, target), []).append(label)
        for node, signal in np.argwhere(self.edges[:START_NODE] != NO_EDGE):
            target = int(self.edges[node, signal])
            edge_labels.setdefault((int(node), target), []).append(signal_labels[signal])
        return edge_labels

    def graphviz(self) -> str:
        """Return the controller in Graphviz's DOT language."""
        lines = ["rankdir=LR", "node [shape=box, style=rounded]", "start [shape=point]"]
        for node, label in enumerate(self.format_node_labels()):
            lines.append(f"{node} [label={_quote_dot_label([label])}]")
        for (source, target), labels in self.format_edge_labels().items():
            source_name = "start" if source == START_NODE else source
            lines.append(f"{source_name} -> {target} [label={_quote_dot_label(labels)}]")
        return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"

    def _get_next_node(self, node: Array | int, reward: Array, observation: Array) -> Array:
        signal = self.signals.find_index(reward, observation)
        target = jnp.asarray(self.edges).at[node, signal].get(mode="fill", fill_value=NO_EDGE)
        return jnp.int32(jnp.where(target == NO_EDGE, jnp.maximum(node, 0), target))


def fill_missing_edges(edges: Int[np.ndarray, "rows signals"]) -> Int[np.ndarray, "rows signals"]:
    """Replace each `NO_EDGE` in `edges` with a self-loop, or with node 0 in the start row."""
    default_targets = np.append(np.arange(len(edges) - 1), 0)
    return np.where(edges == NO_EDGE, default_targets[:, None], edges)


def format_action(action: int, labels: SpaceLabels) -> str:
    """Return the name of `action` in `labels`, or "a=0", "a=1" and so on if there are no names."""
    return labels.actions[action] if labels.actions else f"a={action}"


def _quote_dot_label(lines: list[str]) -> str:
    """Join `lines` into a DOT string, escaping backslashes, quotes and HTML entities."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " "})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'
