"""Many graphs from a folder of TU-format text files."""

from pathlib import Path

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io import tu_dataset

from ._files import Loaded, both_ways


def read_folder(folder: Path) -> Loaded:
    """Features are the one-hot node labels, followed by any node attributes."""
    if any(any(place.glob("ind.*.graph")) for place in (folder, folder / "raw")):
        raise InputError(
            f"{folder}: Planetoid's files are pickles, which can run code, so they are not read. "
            "Give CSV files, or use PyG's Planetoid from Python."
        )
    prefix = tu_dataset.find_prefix(folder)
    owner, links = (
        tu_dataset.read_owners(prefix),
        tu_dataset.read_table(tu_dataset.part(prefix, "A")),
    )
    ends, nodes = tu_dataset.edge_ends(links, owner), len(owner)

    features, labels = [], None
    if table := tu_dataset.read_optional(prefix, "node_labels", nodes):
        kinds = _classes(table)
        features.append((kinds[:, None] == np.arange(kinds.max() + 1)).astype(float))
    if table := tu_dataset.read_optional(prefix, "node_attributes", nodes):
        table.refuse((np.abs(table.values) >= 2**53).any(axis=1), "Scale such attributes down.")
        features.append(table.values)
    if table := tu_dataset.read_optional(prefix, "graph_labels", int(owner.max()) + 1):
        labels = _classes(table)
    edges, _ = both_ways(ends, np.ones(len(ends)), links.where)
    joined = np.hstack(features) if features else None
    return Loaded(nodes, edges, features=joined, labels=labels, owner=owner)


def _classes(table: tu_dataset.Table) -> tu_dataset.Numbers:
    return np.unique(table.integers(1)[:, 0], return_inverse=True)[1]
