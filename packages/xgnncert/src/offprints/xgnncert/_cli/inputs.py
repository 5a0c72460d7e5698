"""Read a folder of TU-format text files. Nothing is written there, and no pickle is opened."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.io.tu_dataset import (
    Table,
    edge_ends,
    find_prefix,
    part,
    read_optional,
    read_owners,
    read_table,
)

from .._math.partition import IntArray

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class GraphDataset:
    """The graphs of a TU folder. Graphs, and the nodes within each, are counted from 0.

    Attributes:
        name: The files' common prefix.
        nodes: Each graph's rows in `node_labels` and `node_attributes`.
        edge_indices: Each graph's edges as the file lists them, shape `(2, edges)`.
        edge_rows: Each graph's rows in `NAME_A.txt` and `NAME_edge_attributes.txt`.
        labels: Each graph's label, as written.
        node_labels: Each node's label, as written.
        node_attributes: Shape `(nodes, attributes)`. There may be 0 attributes.
        key: A hash of the graphs, labels and attributes.
    """

    name: str
    nodes: list[IntArray]
    edge_indices: list[IntArray]
    edge_rows: list[IntArray]
    labels: IntArray | None
    node_labels: IntArray | None
    node_attributes: NDArray[np.float64]
    key: str

    def __len__(self) -> int:
        return len(self.nodes)

    def classes(self) -> list[int]:
        """The distinct graph labels, of which training needs two or more."""
        classes = [] if self.labels is None else np.unique(self.labels).tolist()
        if len(classes) < 2:
            found = f"holds only the label {classes[0]}" if classes else "is missing"
            raise InputError(
                f"{self.name}_graph_labels.txt {found}. Training needs two classes or more."
            )
        return classes


def read_dataset(folder: Path, *, with_attributes: bool = True) -> GraphDataset:
    """Read `NAME_A.txt`, `NAME_graph_indicator.txt` and the optional files beside them."""
    prefix = find_prefix(folder)
    graph_of_node = read_owners(prefix)
    graphs, ends = (
        int(graph_of_node.max()) + 1,
        _read_edges(read_table(part(prefix, "A")), graph_of_node),
    )
    nodes, edge_rows = (
        _rows_by_graph(graph_of_node, graphs),
        _rows_by_graph(graph_of_node[ends[:, 0]], graphs),
    )
    local_index = np.empty_like(graph_of_node)
    local_index[np.concatenate(nodes)] = np.concatenate([np.arange(len(rows)) for rows in nodes])
    labels, node_labels = (
        table.integers(1)[:, 0] if (table := read_optional(prefix, kind, count)) else None
        for kind, count in (("graph_labels", graphs), ("node_labels", len(graph_of_node)))
    )
    table = (
        read_optional(prefix, "node_attributes", len(graph_of_node)) if with_attributes else None
    )
    attributes = table.values if table else np.empty((len(graph_of_node), 0))
    content = [
        array
        for array in (graph_of_node, ends, labels, node_labels, attributes)
        if array is not None
    ]
    key = hashlib.sha256(b"|".join(array.tobytes() for array in content)).hexdigest()
    edge_indices = [local_index[ends[rows]].T.copy() for rows in edge_rows]
    return GraphDataset(
        prefix.name, nodes, edge_indices, edge_rows, labels, node_labels, attributes, key
    )


def read_truth(folder: Path, dataset: GraphDataset) -> list[set[tuple[int, int]]]:
    """Each graph's true explanation: the edges whose first attribute is 1."""
    prefix = find_prefix(folder)
    table = read_optional(prefix, "edge_attributes", sum(map(len, dataset.edge_rows)))
    if table is None:
        raise InputError(f"{part(prefix, 'edge_attributes')} is missing. Add it, or drop --truth.")
    flags = table.values[:, :1].ravel()
    table.refuse(~np.isin(flags, (0, 1)), "--truth needs 0 or 1 as each edge's first attribute.")
    return [
        {(min(u, v), max(u, v)) for u, v in edges.T[flags[rows] == 1].tolist()}
        for edges, rows in zip(dataset.edge_indices, dataset.edge_rows, strict=True)
    ]


def read_edge_labels(folder: Path, dataset: GraphDataset, *, is_required: bool) -> IntArray | None:
    """The label of each row of `NAME_A.txt`, if there are any."""
    prefix = find_prefix(folder)
    table = read_optional(prefix, "edge_labels", sum(map(len, dataset.edge_rows)))
    if table is None and is_required:
        raise InputError(
            f"{part(prefix, 'edge_labels')} is missing. Add it, or drop --edge-labels."
        )
    return table.integers(1)[:, 0] if table else None


def _read_edges(table: Table, graph_of_node: IntArray) -> IntArray:
    """Each edge's two nodes. Warn of self-loops, repeated edges and one-way edges."""
    ends, nodes = edge_ends(table, graph_of_node), len(graph_of_node)
    u, v = ends.T
    listed, counts = np.unique(u * nodes + v, return_counts=True)
    is_two_way = np.isin(listed % nodes * nodes + listed // nodes, listed, assume_unique=True)
    oddities = {
        "self-loops are ignored": (u == v).sum(),
        "repeated edges count once": len(ends) - len(listed),
        "one-way edges are read as undirected": counts[~is_two_way].sum(),
    }
    for what, count in oddities.items():
        if count:
            logger.warning("%s: %s (there are %d).", table.path, what, count)
    return ends


def _rows_by_graph(graph_of_row: IntArray, count: int) -> list[IntArray]:
    """The indices of each graph's rows, in ascending order."""
    sizes = np.bincount(graph_of_row, minlength=count)
    return np.split(np.argsort(graph_of_row, kind="stable"), sizes.cumsum()[:-1])
