"""A certificate's figure, drawn from plain edges and numbers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.io import plot

Edges = Sequence[tuple[int, int]]

_NAMED_NODES = 80  # In a larger graph, only the explanation's nodes have room for a name.


def plot_certificate(
    path: Path,
    *,
    title: str,
    names: Sequence[object],
    edges: Edges,
    explanation: Edges,
    radii: Mapping[str, Sequence[int]],
) -> None:
    """Save a graph with its explanation, beside the explanation's radii.

    Args:
        path: The image file.
        title: For the graph.
        names: One for each node.
        edges: All edges of the graph.
        explanation: The edges to highlight.
        radii: By attacker, the flips that 1, 2, ... edges of the explanation survive.
    """
    with plot.figure(path, panels=2) as (left, right):
        _draw_graph(left, names, edges, explanation)
        left.set(title=title)
        _draw_radii(right, radii)


def _draw_graph(axes: Any, names: Sequence[object], edges: Edges, explanation: Edges) -> None:
    import networkx as nx

    graph = nx.empty_graph(len(names))
    graph.add_edges_from(edges)
    small = len(graph) <= _NAMED_NODES
    tidy = small and nx.is_connected(graph)
    positions = nx.kamada_kawai_layout(graph) if tidy else nx.spring_layout(graph, seed=0)
    inside = {node for edge in explanation for node in edge}
    nx.draw_networkx_edges(graph, positions, ax=axes, edge_color="#AAAAAA")
    nx.draw_networkx_edges(graph, positions, explanation, 4, plot.OURS, ax=axes)
    nx.draw_networkx_nodes(
        graph,
        positions,
        ax=axes,
        node_size=[230 if small or node in inside else 10 for node in graph],
        node_color="white",
        edgecolors=[plot.OURS if node in inside else "#AAAAAA" for node in graph],
    )
    texts = {node: str(names[node]) for node in graph if small or node in inside}
    nx.draw_networkx_labels(graph, positions, texts, font_size=7, ax=axes)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_axis_off()


def _draw_radii(axes: Any, radii: Mapping[str, Sequence[int]]) -> None:
    kept = np.arange(1, len(radii["any"]) + 1)
    for shift, attacker, label, colour in (
        (-0.2, "any", "any attacker", plot.OURS),
        (0.2, "keeps-explanation", "one who deletes none of them", plot.OTHER),
    ):
        bars = axes.bar(kept + shift, radii[attacker], 0.4, color=colour, label=label, zorder=2)
        if len(kept) <= 12:
            axes.bar_label(bars, fontsize=8)
    axes.set(title="Flips that the explanation survives", xlabel="edges that stay in it, λ")
    axes.set_ylim(0, max(1, *axes.get_ylim()) * 1.25)
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_major_locator().set_params(integer=True)
    axes.legend(loc="upper right")
