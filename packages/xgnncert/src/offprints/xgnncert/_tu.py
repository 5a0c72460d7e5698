"""Read a folder of TU-format text files. Nothing is written there, and no pickle is opened."""

import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.records import read_text

from ._partition import Flags, Numbers

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Table:
    """The numbers in a file, and the line of each row."""

    path: Path
    values: NDArray[np.float64]
    lines: list[int]

    def refuse(self, bad: Flags | np.bool_, problem: str) -> None:
        """Name the first bad row, if there is one."""
        if bad.any():
            row = int(bad.argmax())
            found = ", ".join(f"{value:.15g}" for value in self.values[row])
            raise InputError(f"{self.path}, line {self.lines[row]}: found {found:.60}. {problem}")

    def integers(self, width: int) -> Numbers:
        """The rows, which must be this many whole numbers each."""
        wanted = "one whole number" if width == 1 else f"{width} whole numbers"
        broken = ((self.values % 1 != 0) | (np.abs(self.values) > 2**53)).any(axis=1)
        self.refuse(broken | (self.values.shape[1] != width), f"Each line needs {wanted}.")
        return self.values.astype(np.int64).reshape(-1, width)


def read_table(path: Path) -> Table:
    """Rows of finite numbers. With semicolons or tabs between them, a comma is a decimal mark."""
    text = re.sub('["\u200b\ufeff]', "", read_text(path)).replace("\N{MINUS SIGN}", "-")
    if re.search(r"\d *[;\t] *[-+.,\d]", text):
        text = text.replace(",", ".")
    rows, lines = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if not (cells := line.rstrip(",; \t\xa0").lstrip()):
            continue
        try:
            rows.append([float(cell) for cell in re.split(r"\s*[,;]\s*|\s+", cells)])
        except ValueError:
            if not rows and not re.search(r"(^|[,;\t])\s*[-+.]?\d", cells):
                logger.warning("%s, line %d: %.60r is skipped as a title.", path, number, cells)
                continue
            raise InputError(
                f"{path}, line {number}: found {cells!r:.60}. Give a number in every cell."
            ) from None
        lines.append(number)
        if len(rows[-1]) != len(rows[0]):
            raise InputError(
                f"{path}, line {number}: found {len(rows[-1])} numbers, but line {lines[0]} has "
                f"{len(rows[0])}. Give every line the same number."
            )
    table = Table(path, np.array(rows).reshape(len(rows), -1 if rows else 0), lines)
    table.refuse(~np.isfinite(table.values).all(axis=1), "Only finite numbers can be used.")
    return table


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
    owner = _owners(read_table(part(prefix, "graph_indicator")))
    graphs, ends = int(owner.max()) + 1, _edges(read_table(part(prefix, "A")), owner)
    nodes, edge_rows = _grouped(owner, graphs), _grouped(owner[ends[:, 0]], graphs)
    local = np.empty_like(owner)
    local[np.concatenate(nodes)] = np.concatenate([np.arange(len(rows)) for rows in nodes])
    labels, node_labels = (
        table.integers(1)[:, 0] if (table := _optional(prefix, kind, count)) else None
        for kind, count in (("graph_labels", graphs), ("node_labels", len(owner)))
    )
    table = _optional(prefix, "node_attributes", len(owner))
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
    table = _optional(prefix, "edge_attributes", sum(map(len, collection.edge_rows)))
    if table is None:
        raise InputError(f"{part(prefix, 'edge_attributes')} is missing. Add it, or drop --truth.")
    flags = table.values[:, :1].ravel()
    table.refuse(~np.isin(flags, (0, 1)), "--truth needs 0 or 1 as each edge's first attribute.")
    return [
        {(min(u, v), max(u, v)) for u, v in edges.T[flags[rows] == 1].tolist()}
        for edges, rows in zip(collection.edge_indices, collection.edge_rows, strict=True)
    ]


def select_graphs(words: Sequence[str], count: int) -> list[int]:
    """The numbers that --graphs names, each once. By default the first ten."""
    numbers = []
    for word in " ".join(words).replace(",", " ").split() or [f"0-{min(count, 10) - 1}"]:
        span = re.fullmatch(r"(\d+)(?:-(\d+))?", f"0-{count - 1}" if word == "all" else word)
        if span is None or not int(span[1]) <= int(span[2] or span[1]) < count:
            raise InputError(
                f"--graphs has {word!r}. Give numbers from 0 to {count - 1}, ranges of them such "
                'as 0-9, or "all".'
            )
        numbers += range(int(span[1]), int(span[2] or span[1]) + 1)
    return list(dict.fromkeys(numbers))


def find_prefix(folder: Path) -> Path:
    """The path that all files of the data set begin with."""
    if not folder.is_dir():
        raise InputError(f"{folder}: this is no folder. Give the one that holds NAME_A.txt.")
    found = [path for place in (folder, folder / "raw") for path in place.glob("[!.]*_A.txt")]
    if len(found) != 1:
        names = " and ".join(sorted(str(path.relative_to(folder)) for path in found))
        raise InputError(
            f"{folder}: found {names or 'no NAME_A.txt, here or in raw/'}. Give the folder of one "
            "data set in TU format."
        )
    return found[0].with_name(found[0].name.removesuffix("_A.txt"))


def part(prefix: Path, kind: str) -> Path:
    """One file of the data set."""
    return prefix.with_name(f"{prefix.name}_{kind}.txt")


def _optional(prefix: Path, kind: str, rows: int) -> Table | None:
    if not (path := part(prefix, kind)).exists():
        return None
    if len((table := read_table(path)).values) != rows:
        each = kind.partition("_")[0]
        raise InputError(
            f"{path}: found {len(table.values)} lines of numbers for {rows} {each}s. Give one for "
            f"each {each}."
        )
    return table


def _owners(table: Table) -> Numbers:
    """The graph of each node, from 0."""
    if not table.lines:
        raise InputError(f"{table.path}: the file is empty. Give each node's graph, one a line.")
    owner = table.integers(1)[:, 0]
    table.refuse(owner < 1, "TU files count graphs from 1.")
    gap = owner > np.unique(owner).searchsorted(owner) + 1
    table.refuse(gap, "A graph before that one has no node. Number the graphs without gaps.")
    return owner - 1


def _edges(table: Table, owner: Numbers) -> Numbers:
    """The ends of each edge, from 0."""
    ends, nodes = table.integers(2) - 1, len(owner)
    outside = ((ends < 0) | (ends >= nodes)).any(axis=1)
    table.refuse(outside, f"The graph indicator has the nodes 1 to {nodes}. Use those.")
    u, v = ends.T
    table.refuse(owner[u] != owner[v], "These nodes are in two graphs. Check the graph indicator.")
    if not len(ends):
        logger.warning("%s: there are no edges.", table.path)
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
