"""Refuse features that a flip would change."""

import numpy as np

from offprints.shared.errors import InputError

from .._math import features
from .._math.statistics import Featured


def check_features(graphs: Featured | list[Featured]) -> None:
    """Refuse a graph, or a data set, whose inputs were evidently computed from the edges."""
    if isinstance(graphs, Featured):
        graph = _finite(graphs)
        of_nodes, of_edges = features.derived_in_graph(graph), features.derived_on_edges(graph)
    else:
        dataset = [_finite(graph) for graph in graphs]
        of_nodes = features.derived_in_dataset(dataset)
        of_edges = features.derived_on_edges_of_dataset(dataset)
    if of_nodes:
        raise InputError(
            f"A node feature follows from {of_nodes}, so flipping an edge would change it, and no "
            "certificate would hold. Take it out, and give ones if no feature is left. If it does "
            "stay the same when edges change, pass `fixed_features=True` (--fixed-features)."
        )
    if of_edges:
        raise InputError(
            f"An edge input follows from {of_edges}, so flipping another edge would change it, and "
            "no certificate would hold. Take it out, or compute it inside the model's `forward`. "
            "If it does stay the same when edges change, pass `fixed_features=True` "
            "(--fixed-features)."
        )


def _finite(graph: Featured) -> Featured:
    """The graph with its finite columns only, as floats."""
    x, edge_x = (x[:, np.isfinite(x).all(axis=0)].astype(float) for x in (graph.x, graph.edge_x))
    return Featured(x, graph.ends, edge_x)
