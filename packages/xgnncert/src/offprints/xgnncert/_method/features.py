"""Refuse features that a flip would change."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from offprints.shared.errors import InputError

from .._adapters.graph import Graph
from .._math import features
from .._math.partition import pair_ends
from .._math.statistics import Featured, FloatArray


def check_features(graphs: Graph | Sequence[Graph]) -> None:
    """Refuse a graph, or a data set, whose inputs were evidently computed from the edges."""
    if isinstance(graphs, Graph):
        graph = _featured(graphs)
        of_nodes, of_edges = features.derived_in_graph(graph), features.derived_on_edges(graph)
    else:
        dataset = [_featured(graph) for graph in graphs]
        of_nodes = features.derived_in_dataset(dataset)
        of_edges = features.derived_on_edges_of_dataset(dataset)
    if of_nodes:
        raise InputError(
            f"A node feature follows from {of_nodes}, so flipping an edge would change it, and no "
            "certificate would hold. Take it out, and give ones if no feature is left. If it does "
            "stay the same when edges change, pass `fixed_features=True` (train --fixed-features)."
        )
    if of_edges:
        raise InputError(
            f"An edge input follows from {of_edges}, so flipping another edge would change it, and "
            "no certificate would hold. Take it out, or compute it inside the model's `forward`. "
            "If it does stay the same when edges change, pass `fixed_features=True`."
        )


def _featured(graph: Graph) -> Featured:
    x = _columns((graph.x, *graph.node_inputs.values()))
    inputs = graph.edge_inputs.values()
    edge_x = _columns(inputs)[graph.rows] if inputs else np.zeros((len(graph.edges), 0))
    return Featured(x, pair_ends(len(x))[:, graph.edges], edge_x)


def _columns(inputs: Iterable[Tensor]) -> FloatArray:
    """The finite columns of tensors that have the same rows."""
    x = np.hstack([rows.cpu().double().numpy().reshape(len(rows), -1) for rows in inputs])
    return x[:, np.isfinite(x).all(axis=0)]
