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

from ._partition import Numbers

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Collection:
    """The graphs of a TU folder. Graphs, and the nodes within each, are counted from 0.

    Attributes:
        name: The files' common prefix.
        nodes: Each graph's rows in `node_labels` and `node_attributes`.
        edge_indices: Each graph's edges as the file lists them, shape `(2, edges)`.
        edge_rows: Their rows in the files about edges.
        labels: Each graph's label, as written.
        node_labels: Each node's, as written.
        node_attributes: Shape `(nodes, attributes)`, which may be none.
        key: Changes whenever any of this does.
    """

    name: str
    nodes: list[Numbers]
    edge_indices: list[Numbers]
    edge_rows: list[Numbers]
    labels: Numbers | None
    node_labels: Numbers | None
    node_attributes: NDArray[np.float64]
    key: str

    def __len__(self) -> int:
        return len(self.nodes)


def read_collection(folder: Path) -> Collection:
    """Read `NAME_A.txt`, `NAME_graph_indicator.txt` and the optional files beside them."""
    prefix = find_prefix(folder)
    owner = read_owners(prefix)
    graphs, ends = int(owner.max()) + 1, _edges(read_table(part(prefix, "A")), owner)
    nodes, edge_rows = _grouped(owner, graphs), _grouped(owner[ends[:, 0]], graphs)
    local = np.empty_like(owner)
    local[np.concatenate(nodes)] = np.concatenate([np.arange(len(rows)) for rows in nodes])
    labels, node_labels = (
        table.integers(1)[:, 0] if (table := read_optional(prefix, kind, count)) else None
        for kind, count in (("graph_labels", graphs), ("node_labels", len(owner)))
    )
    table = read_optional(prefix, "node_attributes", len(owner))
    attributes = table.values if table else np.empty((len(owner), 0))
    content = [each for each in (owner, ends, labels, node_labels, attributes) if each is not None]
    key = hashlib.sha256(b"|".join(each.tobytes() for each in content)).hexdigest()
    edge_indices = [local[ends[rows]].T.copy() for rows in edge_rows]
    return Collection(
        prefix.name, nodes, edge_indices, edge_rows, labels, node_labels, attributes, key
    )


def read_truth(folder: Path, collection: Collection) -> list[set[tuple[int, int]]]:
    """Each graph's true explanation: the edges whose first attribute is 1."""
    prefix = find_prefix(folder)
    table = read_optional(prefix, "edge_attributes", sum(map(len, collection.edge_rows)))
    if table is None:
        raise InputError(f"{part(prefix, 'edge_attributes')} is missing. Add it, or drop --truth.")
    flags = table.values[:, :1].ravel()
    table.refuse(~np.isin(flags, (0, 1)), "--truth needs 0 or 1 as each edge's first attribute.")
    return [
        {(min(u, v), max(u, v)) for u, v in edges.T[flags[rows] == 1].tolist()}
        for edges, rows in zip(collection.edge_indices, collection.edge_rows, strict=True)
    ]


def _edges(table: Table, owner: Numbers) -> Numbers:
    """The ends of each edge, with a warning about any that the method reads in its own way."""
    ends, nodes = edge_ends(table, owner), len(owner)
    u, v = ends.T
    listed = np.unique(u * nodes + v)
    oddities = {
        "self-loops are ignored": (u == v).sum(),
        "repeated edges count once": len(ends) - len(listed),
        "one-way edges are read as undirected": (~np.isin(v * nodes + u, listed)).sum(),
    }
    for what, count in oddities.items():
        if count:
            logger.warning("%s: %s (there are %d).", table.path, what, count)
    return ends


def _grouped(owner: Numbers, count: int) -> list[Numbers]:
    """The rows of each owner, in their order."""
    sizes = np.bincount(owner, minlength=count)
    return np.split(np.argsort(owner, kind="stable"), sizes.cumsum()[:-1])
