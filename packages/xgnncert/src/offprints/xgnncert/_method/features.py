"""Refuse node features that a flip would change."""

from collections.abc import Sequence

import numpy as np

from offprints.shared.errors import InputError

from .._adapters.graph import Graph
from .._math.features import Featured, derived_in_dataset, derived_in_graph
from .._math.partition import pair_ends


def check_features(graphs: Graph | Sequence[Graph]) -> None:
    """Refuse a graph, or a data set, whose node inputs were evidently computed from the edges."""
    if isinstance(graphs, Graph):
        source = derived_in_graph(_featured(graphs))
    else:
        source = derived_in_dataset([_featured(graph) for graph in graphs])
    if source:
        raise InputError(
            f"A node feature follows from {source}, so flipping an edge would change it, and no "
            "certificate would hold. Take it out, and give ones if no feature is left. If it does "
            "stay the same when edges change, pass `fixed_features=True` (train --fixed-features)."
        )


def _featured(graph: Graph) -> Featured:
    inputs = (graph.x, *graph.node_inputs.values())
    x = np.hstack([rows.cpu().double().numpy().reshape(len(rows), -1) for rows in inputs])
    return Featured(x[:, np.isfinite(x).all(axis=0)], pair_ends(len(x))[:, graph.edges])
