"""Figures: a graph with its explanation and radii, and the course of a training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io import plot

from ._certificate import Certificate
from ._partition import as_pairs

_NAMED_NODES = 80  # In a larger graph, only the explanation's nodes have room for a name.


def draw_certificate(certificate: Certificate, path: Path, names: Sequence[object] | None) -> None:
    """Save the graph with its explanation, beside the radii for both attackers."""
    nodes = certificate._ballots.num_nodes
    if names is not None and len(names) != nodes:
        raise InputError(f"`names` has {len(names)} entries. Give one for each of {nodes} nodes.")
    with plot.figure(path, panels=2) as (left, right):
        _draw_graph(left, certificate, range(nodes) if names is None else names)
        _draw_radii(right, certificate)


def _draw_graph(axes: Any, certificate: Certificate, names: Sequence[object]) -> None:
    ballots = certificate._ballots
    graph = nx.empty_graph(ballots.num_nodes)
    graph.add_edges_from(as_pairs(ballots.edges, ballots.num_nodes))
    small = len(graph) <= _NAMED_NODES
    tidy = small and nx.is_connected(graph)
    places = nx.kamada_kawai_layout(graph) if tidy else nx.spring_layout(graph, seed=0)
    inside = {node for edge in certificate.edges for node in edge}
    nx.draw_networkx_edges(graph, places, ax=axes, edge_color="#AAAAAA")
    nx.draw_networkx_edges(graph, places, certificate.edges, 4, plot.OURS, ax=axes)
    nx.draw_networkx_nodes(
        graph,
        places,
        ax=axes,
        node_size=[230 if small or node in inside else 10 for node in graph],
        node_color="white",
        edgecolors=[plot.OURS if node in inside else "#AAAAAA" for node in graph],
    )
    texts = {node: str(names[node]) for node in graph if small or node in inside}
    nx.draw_networkx_labels(graph, places, texts, font_size=7, ax=axes)
    votes = f"{max(certificate.class_votes)} of {sum(certificate.class_votes)} votes"
    flips = f"{certificate.label_radius} flip{'s' * (certificate.label_radius != 1)}"
    axes.set(title=f"Class {certificate.label} ({votes}) survives {flips}")
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_axis_off()


def _draw_radii(axes: Any, certificate: Certificate) -> None:
    kept = np.arange(1, len(certificate.edges) + 1)
    for shift, attacker, label, colour in (
        (-0.2, "any", "any attacker", plot.OURS),
        (0.2, "keeps-explanation", "one who deletes none of them", plot.OTHER),
    ):
        radii = certificate.under(attacker=attacker).radii
        bars = axes.bar(kept + shift, radii, 0.4, color=colour, label=label, zorder=2)
        if len(kept) <= 12:
            axes.bar_label(bars, fontsize=8)
    axes.set(title="Flips that the explanation survives", xlabel="edges that stay in it, λ")
    axes.set_ylim(0, max(1, *axes.get_ylim()) * 1.25)
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_major_locator().set_params(integer=True)
    axes.legend(loc="upper right")


def draw_training(losses: Sequence[float], path: Path) -> None:
    """Save the loss of each epoch."""
    with plot.figure(path) as (axes,):
        axes.plot(range(1, len(losses) + 1), losses, ".-", color=plot.OURS)
        axes.set(title="Loss on graphs and hybrids", xlabel="epoch")
        axes.xaxis.get_major_locator().set_params(integer=True)
