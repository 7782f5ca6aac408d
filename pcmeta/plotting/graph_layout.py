"""Directed graphs: Graphviz positions the nodes and edges, and Matplotlib draws them.

Graphviz receives sizes and no text, so it needs no fonts. Lengths here are in points.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pygraphviz
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Circle, FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path

from pcmeta.plotting.colors import GREY
from pcmeta.plotting.text_layout import measure_text_width, wrap_text
from pcmeta.plotting.theme import FONT_SIZE, POINTS_PER_INCH

_EDGE_FONT_SIZE = 7
_MAX_LABEL_INCHES = 1.3
_MAX_LABELS_PER_EDGE = 4
_NODE_PADDING, _EDGE_LABEL_PADDING = np.array([14, 8]), np.array([6, 2])
# An edge's label has a background, because other edges may cross it.
_EDGE_LABEL_BOX = {"facecolor": "white", "lw": 0, "pad": 0, "alpha": 0.85}

Point = Float[np.ndarray, " 2"]


class LabeledGraph(NamedTuple):
    """A directed graph with an entry point.

    Attributes:
        node_labels: The label of each node. A node's ID is its index here.
        edge_labels: The labels of each (source, target) edge. The list may be empty.
        start_node: The ID of an additional node, which is drawn as a dot.
    """

    node_labels: Sequence[str]
    edge_labels: Mapping[tuple[int, int], list[str]]
    start_node: int


class _NodeLayout(NamedTuple):
    text: str
    center: Point
    size: Point


class _EdgeLayout(NamedTuple):
    text: str
    text_center: Point | None
    control_points: Float[np.ndarray, "points 2"]  # of a cubic Bézier spline
    arrow_tip: Point


class GraphLayout(NamedTuple):
    """The overall `size` of a graph, and the positions of its `start` dot, `nodes` and `edges`."""

    size: Point
    start: Point
    nodes: list[_NodeLayout]
    edges: list[_EdgeLayout]

    @classmethod
    def from_graph(cls, graph: LabeledGraph) -> Self:
        """Lay out `graph` downwards or rightwards, whichever has the shorter longest side."""
        layouts = (cls._run_graphviz(graph, direction) for direction in ("TB", "LR"))
        return min(layouts, key=lambda layout: max(layout.size))

    @classmethod
    def _run_graphviz(cls, graph: LabeledGraph, direction: str) -> Self:
        node_texts = [wrap_text(label, _MAX_LABEL_INCHES) for label in graph.node_labels]
        node_sizes = [_measure_text_size(text, FONT_SIZE) + _NODE_PADDING for text in node_texts]
        edge_texts = {edge: _join_edge_labels(labels) for edge, labels in graph.edge_labels.items()}

        dot = pygraphviz.AGraph(directed=True, rankdir=direction, nodesep=0.14, ranksep=0.2)
        dot.node_attr.update(label="", shape="box", fixedsize=True)
        dot.edge_attr.update(arrowsize=0.5)
        dot.add_node(graph.start_node, shape="point", width=0.07)
        for node, (width, height) in enumerate(node_sizes):
            dot.add_node(node, width=width / POINTS_PER_INCH, height=height / POINTS_PER_INCH)
        for edge, text in edge_texts.items():
            dot.add_edge(*edge, **({"label": _make_placeholder_label(text)} if text else {}))
        dot.layout("dot")

        nodes = [
            _NodeLayout(text, _parse_point(dot.get_node(node).attr["pos"]), size)
            for node, (text, size) in enumerate(zip(node_texts, node_sizes, strict=True))
        ]
        edges = [_parse_edge(text, dot.get_edge(*edge).attr) for edge, text in edge_texts.items()]
        start = _parse_point(dot.get_node(graph.start_node).attr["pos"])
        return cls(_parse_point(dot.graph_attr["bb"]), start, nodes, edges)

    def plot_graph(self, axes: Axes, color: Any) -> None:
        """Draw the graph with nodes in `color`, into `axes` that measure `self.size` points."""
        axes.set(xlim=(0, self.size[0]), ylim=(0, self.size[1]))
        axes.set_axis_off()
        patches: list[Any] = [Circle(tuple(self.start), 2.5, color="black")]
        for edge in self.edges:
            patches += _make_arrow_patches(edge)
            if edge.text_center is not None:
                _add_text(axes, edge.text_center, edge.text, _EDGE_FONT_SIZE, bbox=_EDGE_LABEL_BOX)
        for text, center, size in self.nodes:
            corner, face_color = tuple(center - size / 2), to_rgba(color, 0.15)
            style = "round,pad=0,rounding_size=5"
            patches.append(FancyBboxPatch(corner, size[0], size[1], style, fc=face_color, ec=color))
            _add_text(axes, center, text, FONT_SIZE)
        for patch in patches:
            axes.add_artist(patch).set_clip_on(False)


def _make_arrow_patches(edge: _EdgeLayout) -> list[Any]:
    codes = [Path.MOVETO] + [Path.CURVE4] * (len(edge.control_points) - 1)
    base = edge.control_points[-1]
    normal = (edge.arrow_tip - base)[::-1] * (0.3, -0.3)
    return [
        PathPatch(Path(edge.control_points, codes), fill=False, color=GREY, lw=0.7),
        Polygon([edge.arrow_tip, base + normal, base - normal], color=GREY, lw=0),
    ]


def _add_text(axes: Axes, center: Point, text: str, font_size: float, **style: Any) -> None:
    axes.text(center[0], center[1], text, size=font_size, ha="center", va="center", **style)


def _join_edge_labels(labels: list[str]) -> str:
    if len(labels) > _MAX_LABELS_PER_EDGE:
        listed_count = _MAX_LABELS_PER_EDGE - 1
        labels = [*labels[:listed_count], f"and {len(labels) - listed_count} more"]
    return "\n".join(wrap_text(label, _MAX_LABEL_INCHES, _EDGE_FONT_SIZE) for label in labels)


def _measure_text_size(text: str, font_size: float) -> Point:
    width = measure_text_width(text, font_size) * POINTS_PER_INCH
    return np.array([width, 1.2 * font_size * (1 + text.count("\n"))])


def _make_placeholder_label(text: str) -> str:
    """Return an empty Graphviz HTML label with the size of `text`."""
    size = _measure_text_size(text, _EDGE_FONT_SIZE) + _EDGE_LABEL_PADDING
    width, height = np.ceil(size).astype(int)
    cell = f'<td fixedsize="true" width="{width}" height="{height}"></td>'
    return f'<<table border="0" cellspacing="0" cellpadding="0"><tr>{cell}</tr></table>>'


def _parse_edge(text: str, attributes: Any) -> _EdgeLayout:
    arrow_tip, *control_points = map(_parse_point, attributes["pos"].split())
    text_center = _parse_point(attributes["lp"]) if text else None
    return _EdgeLayout(text, text_center, np.array(control_points), arrow_tip)


def _parse_point(text: str) -> Point:
    """Parse the last two numbers of a Graphviz position, arrow tip or bounding box."""
    return np.array(text.split(",")[-2:], float)
