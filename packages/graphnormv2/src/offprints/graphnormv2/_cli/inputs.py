"""Graphs from a user's files, as arrays. Nothing is written there, and no pickle is opened."""

import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io import tu_dataset
from offprints.shared.io.records import column_name
from offprints.shared.io.records.columns import Columns, read_columns

from .._math.operator import Floats, Ints

logger = logging.getLogger(__name__)

_SPLITS = {"train": 0, "val": 1, "test": 2, "": -1} | {"training": 0, "valid": 1, "validation": 1}
_NO_LABEL = ("", "na", "n/a", "#n/a", "nan", "null")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")
_FRACTION = re.compile(r"-?\d*[.,]\d+(e[-+]?\d+)?")


@dataclass(frozen=True, eq=False)
class GraphArrays:
    """One graph or several.

    Attributes:
        nodes: The number of nodes.
        edges: Each edge in both directions, shape `(2, edges)`.
        weights: The weight of each edge.
        features: Shape `(nodes, features)`.
        labels: Classes from 0, or -1 for none. One for each graph if there are `graph_ids`, and
            otherwise for each node.
        graph_ids: Each node's graph.
        splits: 0, 1 or 2 for a node of the training, validation or test set, or -1.
    """

    nodes: int
    edges: Ints
    weights: Floats | None = None
    features: Floats | None = None
    labels: Ints | None = None
    graph_ids: Ints | None = None
    splits: Ints | None = None


def read_graph(
    data: Path, features: Path | None, ignore: Sequence[str], *, in_order: bool = False
) -> GraphArrays:
    """Read a TU folder, or else tables of edges and nodes as `read_tables` does."""
    if not data.exists():
        raise InputError(f"{data}: there is no such file or folder. Check the path.")
    if not data.is_dir():
        return read_tables(data, features, ignore, in_order=in_order)
    if features or ignore:
        raise InputError(
            f"--features and --ignore go with a table of edges, and {data} is a folder."
        )
    return read_folder(data)


def to_undirected(ends: Ints, weights: Floats, where: Callable[[int], str]) -> tuple[Ints, Floats]:
    """List each edge once in each direction, however often and whichever way a file lists it.

    Args:
        ends: Each row's two nodes, shape `(rows, 2)`.
        weights: Each row's weight. All rows of one edge must agree.
        where: Gives a row's place in its file.

    Returns:
        The edges, shape `(2, edges)`, and their weights.
    """
    source, target = ends.T
    size = int(ends.max(initial=0)) + 1
    keys = np.minimum(source, target) * size + np.maximum(source, target)
    _, first_row, edge_of_row = np.unique(keys, return_index=True, return_inverse=True)
    if (clash := weights != weights[first_row][edge_of_row]).any():
        row = int(clash.argmax())
        first = first_row[edge_of_row[row]]
        raise InputError(
            f"{where(row)}: this edge weighs {weights[row]:g}, but {weights[first]:g} in "
            f"{where(first)}. Edges are undirected: give each one weight."
        )
    is_two_way = np.zeros(len(first_row), dtype=bool)
    is_two_way[edge_of_row[source != source[first_row][edge_of_row]]] = True
    if is_two_way.any() and (is_one_way := ~is_two_way[edge_of_row] & (source != target)).any():
        logger.warning(
            "%s: this edge runs one way, and others both ways. All are read as undirected.",
            where(int(is_one_way.argmax())),
        )
    source, target, weights = source[first_row], target[first_row], weights[first_row]
    is_proper = source != target  # A self-loop has only one direction.
    edges = np.array([np.append(source, target[is_proper]), np.append(target, source[is_proper])])
    return edges, np.append(weights, weights[is_proper])


def read_folder(folder: Path) -> GraphArrays:
    """Graphs in TU format. The features are the one-hot node labels, and then any attributes."""
    if any(any(place.glob("ind.*.graph")) for place in (folder, folder / "raw")):
        raise InputError(
            f"{folder}: Planetoid's files are pickles, which can run code, so they are not read. "
            "Give CSV files, or use PyG's Planetoid from Python."
        )
    prefix = tu_dataset.find_prefix(folder)
    graph_ids, links = (
        tu_dataset.read_owners(prefix),
        tu_dataset.read_table(tu_dataset.part(prefix, "A")),
    )
    ends, nodes = tu_dataset.edge_ends(links, graph_ids), len(graph_ids)

    features, labels = [], None
    if table := tu_dataset.read_optional(prefix, "node_labels", nodes):
        kinds = _classes(table)
        features.append((kinds[:, None] == np.arange(kinds.max() + 1)).astype(float))
    if table := tu_dataset.read_optional(prefix, "node_attributes", nodes):
        table.refuse((np.abs(table.values) >= 2**53).any(axis=1), "Scale such attributes down.")
        features.append(table.values)
    if table := tu_dataset.read_optional(prefix, "graph_labels", int(graph_ids.max()) + 1):
        labels = _classes(table)
    edges, _ = to_undirected(ends, np.ones(len(ends)), links.where)
    joined = np.hstack(features) if features else None
    return GraphArrays(nodes, edges, features=joined, labels=labels, graph_ids=graph_ids)


def _classes(table: tu_dataset.Table) -> tu_dataset.Numbers:
    return np.unique(table.integers(1)[:, 0], return_inverse=True)[1]


def read_tables(
    edges: Path, features: Path | None, ignore: Sequence[str], *, in_order: bool = False
) -> GraphArrays:
    """One graph from a table of edges and, if there is one, a table of nodes.

    Args:
        edges: It has the columns source, target and perhaps weight.
        features: It has the column node, perhaps label and split, and features.
        ignore: Columns of that table to leave out.
        in_order: Keep the features in the file's order, as a trained model needs them. Otherwise
            they are sorted by name, so that the order of the columns changes no result.
    """
    links = read_columns(edges, required=["source", "target"], keep=["source", "target", "weight"])
    nodes = read_columns(features, required=["node"]) if features else None
    codes, names = _node_names(links, "source", "target")
    node_names = _linked_nodes(links, codes, names) if nodes is None else _listed_nodes(nodes)
    index_of = {name: index for index, name in enumerate(node_names)}
    ends = np.array([index_of.get(name, -1) for name in names])[codes]
    if (ends < 0).any():
        row, side = np.argwhere(ends < 0)[0]
        raise InputError(
            f"{links.where(row)}: the node {names[codes[row, side]]!r:.40} is not in {features}. "
            "Add it there."
        )
    is_weighted = "weight" in links.names
    weights = _numbers(links, ["weight"])[:, 0] if is_weighted else np.ones(len(links))
    if (weights < 0).any():
        where = links.where(int(weights.argmin()))
        raise InputError(f"{where}: the weight is {weights.min():g}. Give one of at least 0.")
    edge_index, weights = to_undirected(ends, weights, links.where)
    graph = GraphArrays(len(node_names), edge_index, weights if is_weighted else None)

    present = [] if nodes is None else nodes.names
    skipped = [column_name(name) for name in ignore]
    if absent := [name for name in skipped if name not in present]:
        raise InputError(f"--ignore {absent[0]}: the file of --features has no such column.")
    if nodes is None:
        return graph
    kept = [name for name in (present if in_order else sorted(present)) if name not in skipped]
    columns = [name for name in kept if name not in ("node", "label", "split")]
    graph = replace(
        graph,
        features=_numbers(nodes, columns) if columns else None,
        labels=_labels(nodes) if "label" in kept else None,
        splits=_splits(nodes) if "split" in kept else None,
    )
    if len(isolated := np.flatnonzero(np.bincount(ends.ravel(), minlength=len(nodes)) == 0)):
        logger.warning(
            "%s: %.40r is kept as a node without edges (of which there are %d).",
            nodes.where(isolated[0]),
            node_names[isolated[0]],
            len(isolated),
        )
    return graph


def _texts(table: Columns, *columns: str) -> tuple[Ints, list[str]]:
    """`Columns.categories`, with the texts normalised. Some of them may then be equal."""
    codes, texts = table.categories(*columns)
    texts = [unicodedata.normalize("NFC", text).strip() for text in texts]
    # Spreadsheets write the same whole number as 3 in one file and as 3.0 in another.
    return codes, [whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text for text in texts]


def _node_names(table: Columns, *columns: str) -> tuple[Ints, list[str]]:
    """`_texts`, none of which may be empty."""
    codes, names = _texts(table, *columns)
    if not all(names):
        row, column = np.argwhere(np.array([not name for name in names])[codes])[0]
        raise InputError(f"{table.where(row)}: {columns[column]} is empty. Name a node there.")
    return codes, names


def _linked_nodes(links: Columns, codes: Ints, names: list[str]) -> list[str]:
    """The nodes that the edges name. Two that differ only in case may be one or two."""
    spellings: dict[str, str] = {}
    for code, name in enumerate(names):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"{links.where(int((codes == code).any(axis=1).argmax()))}: {name!r:.40} and "
                f"{other!r:.40} differ only in case. Spell them alike or, if they are two nodes, "
                "list all nodes in --features."
            )
    return sorted(spellings.values())


def _listed_nodes(nodes: Columns) -> list[str]:
    """Each row's node, which must have no other row."""
    codes, names = _node_names(nodes, "node")
    listed, seen = [names[code] for code in codes[:, 0].tolist()], set()
    for row, name in enumerate(listed):
        if name in seen:
            where = nodes.where(row)
            raise InputError(f"{where}: the node {name!r:.40} is there twice. Keep one row.")
        seen.add(name)
    return listed


def _numbers(table: Columns, columns: Sequence[str]) -> Floats:
    """Finite numbers, shape `(rows, columns)`."""
    values = np.empty((len(table), len(columns)))
    for index, name in enumerate(columns):
        try:
            values[:, index] = table.numbers(name)
        except InputError as error:
            advice = "" if name == "weight" else f" If it is no feature, pass --ignore {name}."
            raise InputError(str(error).replace(", or leave it empty", "") + advice) from None
    if (broken := ~np.isfinite(values)).any():
        row, column = np.argwhere(broken)[0]
        raise InputError(
            f"{table.where(row)}: {columns[column]} is empty or not finite. Give a number."
        )
    return values


def _labels(nodes: Columns) -> Ints:
    """Each node's class, numbered in alphabetical order, or -1 for none."""
    codes, texts = _texts(nodes, "label")
    codes, texts = codes[:, 0], [text.casefold() for text in texts]
    if (is_fraction := np.array([bool(_FRACTION.fullmatch(text)) for text in texts])[codes]).any():
        row = int(is_fraction.argmax())
        raise InputError(
            f"{nodes.where(row)}: the label is {texts[codes[row]]}. Give a class, or --ignore "
            "label."
        )
    classes = {text: index for index, text in enumerate(sorted(set(texts) - set(_NO_LABEL)))}
    return np.array([classes.get(text, -1) for text in texts])[codes]


def _splits(nodes: Columns) -> Ints:
    """Each node's entry of `GraphArrays.splits`."""
    codes, texts = _texts(nodes, "split")
    codes, texts = codes[:, 0], [text.lower() for text in texts]
    if (is_unknown := np.array([text not in _SPLITS for text in texts])[codes]).any():
        row = int(is_unknown.argmax())
        raise InputError(
            f"{nodes.where(row)}: split is {texts[codes[row]]!r:.40}. Use train, val, test or "
            "nothing."
        )
    return np.array([_SPLITS[text] for text in texts])[codes]
