"""Greedy pruning of a controller into a sequence of smaller ones.

The objective is the fitness: the mean number of steps before a controller first deviates from a
demonstration. A demonstration that it reproduces entirely counts twice the longest one's length.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Self

import numpy as np
from jaxtyping import Float
from scipy import sparse

from pcmeta.abstraction.partitions import labels_to_partition
from pcmeta.controllers.controller import NO_EDGE, START_NODE, fill_missing_edges
from pcmeta.controllers.demonstrations import Demonstrations
from pcmeta.controllers.merging import ControllerGraph
from pcmeta.pomdp.beliefs import hash_rows

# A controller with at least this agreement is considered a faithful model of the agent.
HIGH_AGREEMENT = 0.9

_MAX_EDGE_ROUNDS = 6  # rounds of edge optimization at each size
_MIN_RELATIVE_GAIN = 5e-3  # in fitness, for another round
_REMOVAL_CANDIDATE_COUNT = 3
# A large controller below `HIGH_AGREEMENT` shrinks through these sizes, not one node at a time.
_COARSE_SIZES = (12, 16, 24, 32, 48, 64, 96, 128, 192, 256)

# For each edge and each node, the fitness from that edge on if it led to that node.
EdgeValues = Float[np.ndarray, "rows signals nodes"]


def prune_graph(
    graph: ControllerGraph, demonstrations: Demonstrations
) -> Iterator[ControllerGraph]:
    """Yield ever smaller versions of `graph`, down to one node, each fitted to `demonstrations`."""
    replay = _GraphReplay.from_partial_graph(graph, demonstrations)
    while True:
        replay = _optimize_edges(replay)
        minimized = minimize_graph(replay.graph)
        if minimized.node_count < replay.graph.node_count:
            replay = _GraphReplay(minimized, demonstrations)
            continue
        yield _remove_unvisited(replay)
        if replay.graph.node_count == 1:
            return
        candidates = (
            _GraphReplay(smaller, demonstrations) for smaller in _propose_removals(replay)
        )
        replay = max(candidates, key=lambda candidate: candidate.fitness)


def minimize_graph(graph: ControllerGraph) -> ControllerGraph:
    """Merge the nodes of `graph` that take the same action after every sequence of signals.

    The result is the coarsest bisimulation. Edges are deterministic, so Moore's partition
    refinement finds it. `graph` must have no missing edges.
    """
    blocks, block_count = labels_to_partition(graph.actions), 0
    while block_count <= blocks.max():
        block_count = blocks.max() + 1
        successor_blocks = blocks[graph.edges[:START_NODE]]
        blocks = labels_to_partition(hash_rows(np.column_stack([blocks, successor_blocks])))
    _, representatives = np.unique(blocks, return_index=True)
    edges = blocks[graph.edges[[*representatives, START_NODE]]]
    return ControllerGraph(graph.actions[representatives], edges)


def compute_agreement(graph: ControllerGraph, demonstrations: Demonstrations) -> float:
    """Return the fraction of `demonstrations` in which `graph` reproduces every action."""
    return _GraphReplay.from_partial_graph(graph, demonstrations).agreement


def compute_mean_matched_steps(graph: ControllerGraph, demonstrations: Demonstrations) -> float:
    """Return the mean number of steps of `demonstrations` before `graph` first deviates."""
    first_mismatch = _GraphReplay.from_partial_graph(graph, demonstrations).first_mismatch
    return float(demonstrations.weights @ np.minimum(first_mismatch, demonstrations.lengths))


class _GraphReplay:
    """A graph without missing edges, run along the signals of some demonstrations.

    Attributes:
        edge_indices: The index in `graph.edges.flat` of the edge into each step, [time, episodes].
        first_mismatch: Each episode's first step with a disallowed action, or `time` for none.
        agreement: The fraction of the episodes with no mismatch.
        fitness: The objective of pruning.
    """

    def __init__(self, graph: ControllerGraph, demonstrations: Demonstrations) -> None:
        self.graph = graph
        self.demonstrations = demonstrations
        step_count, signal_count = len(demonstrations.signals), graph.edges.shape[1]
        self.edge_indices = demonstrations.signals.copy()
        self.edge_indices[0] += graph.node_count * signal_count  # the start row
        target_row_offsets = graph.edges.ravel() * signal_count
        for previous, current in itertools.pairwise(self.edge_indices):
            current += target_row_offsets.take(previous)

        actions = graph.actions[graph.edges].take(self.edge_indices)
        allowed = demonstrations.allowed_actions
        step_offsets = np.arange(0, allowed.size, allowed.shape[2]).reshape(actions.shape)
        is_match = allowed.take(step_offsets + actions)
        is_reproduced = is_match.all(0)
        self.first_mismatch = np.where(is_reproduced, step_count, is_match.argmin(0))
        self.agreement = float(demonstrations.weights @ is_reproduced)
        mean_matched_steps = float(demonstrations.weights @ self.first_mismatch)
        self.fitness = mean_matched_steps + step_count * self.agreement

    @classmethod
    def from_partial_graph(cls, graph: ControllerGraph, demonstrations: Demonstrations) -> Self:
        return cls(graph._replace(edges=fill_missing_edges(graph.edges)), demonstrations)

    @functools.cached_property
    def edge_visits(self) -> sparse.coo_array:
        """[edges, time × episodes]: an episode's weight on each edge up to its first mismatch."""
        last_steps = np.minimum(self.first_mismatch, self.demonstrations.lengths - 1)
        is_reached = np.arange(len(self.edge_indices))[:, None] <= last_steps
        weights = np.broadcast_to(np.float32(self.demonstrations.weights), is_reached.shape)
        coordinates = self.edge_indices[is_reached], np.flatnonzero(is_reached)
        shape = self.graph.edges.size, is_reached.size
        return sparse.coo_array((weights[is_reached], coordinates), shape)

    @functools.cached_property
    def edge_values(self) -> EdgeValues:
        """The fitness-to-go of each possible target of each edge, summed over the edge's visits."""
        graph, signals = self.graph, self.demonstrations.signals
        step_count, episode_count = signals.shape
        targets_by_signal = np.ascontiguousarray(graph.edges[:START_NODE].T)
        episode_offsets = np.arange(episode_count)[:, None] * graph.node_count
        # The fitness-to-go from each node, [time, episodes, nodes], by backward recursion.
        values = self.demonstrations.allowed_actions.take(graph.actions, 2).astype(np.float32)
        values[-1] *= 1 + step_count
        for step in reversed(range(step_count - 1)):
            next_indices = targets_by_signal.take(signals[step + 1], 0) + episode_offsets
            values[step] *= 1 + values[step + 1].take(next_indices)
        summed = self.edge_visits @ values.reshape(-1, graph.node_count)
        return summed.reshape(*graph.edges.shape, graph.node_count)


def _get_current_values(
    graph: ControllerGraph, edge_values: EdgeValues
) -> Float[np.ndarray, "rows signals"]:
    """Return the value of each edge's current target."""
    return np.take_along_axis(edge_values, graph.edges[..., None], 2)[..., 0]


def _optimize_edges(replay: _GraphReplay) -> _GraphReplay:
    """Repeat `_redirect_edges` until the fitness stops improving."""
    for _ in range(_MAX_EDGE_ROUNDS):
        improved = _redirect_edges(replay)
        if improved.fitness <= replay.fitness * (1 + _MIN_RELATIVE_GAIN):
            return improved
        replay = improved
    return replay


def _redirect_edges(replay: _GraphReplay) -> _GraphReplay:
    """Redirect edges to their best targets, if that raises the fitness."""
    graph, edge_values = replay.graph, replay.edge_values
    gains = (edge_values.max(2) - _get_current_values(graph, edge_values)).ravel()
    improvable = np.argsort(-gains)[: np.count_nonzero(gains > 0)]
    # Each gain assumes that the other edges are fixed, so backtrack by halving the set.
    while len(improvable):
        edges = graph.edges.copy()
        edges.flat[improvable] = edge_values.argmax(2).flat[improvable]
        candidate = _GraphReplay(ControllerGraph(graph.actions, edges), replay.demonstrations)
        if candidate.fitness > replay.fitness:
            return candidate
        improvable = improvable[: len(improvable) // 2]
    return replay


def _propose_removals(replay: _GraphReplay) -> list[ControllerGraph]:
    """Return graphs without the nodes of `replay.graph` whose removal costs least."""
    graph, edge_values = replay.graph, replay.edge_values
    if graph.node_count > _COARSE_SIZES[0] and replay.agreement < HIGH_AGREEMENT:
        target_size = max(size for size in _COARSE_SIZES if size < graph.node_count)
        while graph.node_count > target_size:
            node = int(_estimate_removal_costs(graph, edge_values).argmin())
            graph, edge_values = _remove_node(graph, edge_values, node)
        return [graph]
    nodes = _estimate_removal_costs(graph, edge_values).argsort()[:_REMOVAL_CANDIDATE_COUNT]
    return [_remove_node(graph, edge_values, node)[0] for node in nodes]


def _estimate_removal_costs(
    graph: ControllerGraph, edge_values: EdgeValues
) -> Float[np.ndarray, " nodes"]:
    """Return the fitness lost if each node's incoming edges went to their best other targets."""
    is_current_target = graph.edges[..., None] == np.arange(graph.node_count)
    best_other_values = np.where(is_current_target, 0, edge_values).max(2)
    is_self_loop = graph.edges == np.arange(len(graph.edges))[:, None]
    costs = np.where(is_self_loop, 0, _get_current_values(graph, edge_values) - best_other_values)
    return np.bincount(graph.edges.ravel(), costs.ravel(), graph.node_count)


def _remove_node(
    graph: ControllerGraph, edge_values: EdgeValues, node: int
) -> tuple[ControllerGraph, np.ndarray]:
    """Delete `node` from both arguments, and redirect its incoming edges to their best targets."""
    edge_values = np.delete(np.delete(edge_values, node, 0), node, 2)
    edges = np.delete(graph.edges, node, 0)
    edges = np.where(edges == node, edge_values.argmax(2), edges - (edges > node))
    return ControllerGraph(np.delete(graph.actions, node), edges), edge_values


def _remove_unvisited(replay: _GraphReplay) -> ControllerGraph:
    """Keep the edges and nodes that the demonstrations visit, renumbered breadth first."""
    graph = replay.graph
    is_visited = np.zeros(graph.edges.shape, bool)
    is_visited.flat[replay.edge_visits.row] = True
    queue = [START_NODE]
    for node in queue:  # The loop appends to `queue`.
        targets = graph.edges[node, is_visited[node]]
        queue += dict.fromkeys(target for target in targets if target not in queue)
    nodes = queue[1:]
    new_indices = np.zeros(graph.node_count, int)
    new_indices[nodes] = np.arange(len(nodes))
    edges = np.where(is_visited, new_indices[graph.edges], NO_EDGE)
    return ControllerGraph(graph.actions[nodes], edges[[*nodes, START_NODE]])
