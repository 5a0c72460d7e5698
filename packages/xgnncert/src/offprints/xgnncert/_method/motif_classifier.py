"""A classifier that is monotone in the edges, so that an explanation provably suffices.

This is our addition, and not in the paper. It works on arrays, and imports torch and PyG only to
read a `Data`: their import takes longer than all of `xgnncert motifs`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.formats import Format, parsing
from offprints.shared.validate import check_float, check_int

from .._math.motifs import Edge, Shape, count_copies, find_copies, fit_weights
from .._math.partition import IntArray
from .._math.statistics import Featured
from .features import check_features

if TYPE_CHECKING:
    from torch_geometric.data import Data

MOTIFS = Format("xgnncert/motifs", 1, ["offprints-xgnncert"])
_MOST_COPIES = 4  # A motif may ask for up to so many copies of its shape.
_MOST_TYPES = 500
Row = tuple[float, ...]
Found = dict["Motif", list[list[Edge]]]


class UnseenTypesError(InputError):
    """All of a graph's nodes, or all of its edges, are of types that training never saw."""


@public
@dataclass(frozen=True)
class Motif:
    """Evidence for class 1: that a graph has at least `copies` of a path or a ring.

    Attributes:
        is_ring: Whether it is a ring.
        nodes: The type of each node along it, as an index into the classifier's `node_types`.
        edges: The type of the edge after each node, as an index into its `edge_types`.
        copies: How many the graph must have. They may overlap.
        weight: What it then adds to the score. It is positive.
    """

    is_ring: bool
    nodes: tuple[int, ...]
    edges: tuple[int, ...]
    copies: int
    weight: float

    @property
    def _shape(self) -> Shape:
        types = [0] * (len(self.nodes) + len(self.edges))
        types[::2], types[1::2] = self.nodes, self.edges
        return Shape(self.is_ring, tuple(types))


@public
@dataclass(frozen=True)
class MotifCertificate:
    """A label, and the flips that cannot change it. The nodes and their features stay fixed.

    Attributes:
        label: Class 1 survives any number of flips outside `edges`. Class 0 survives any number of
            deletions, but an added edge may change it.
        edges: The explanation: edges (u, v) that give class 1 by themselves, and of which none can
            be left out. Class 0 has none.
        motifs: Those that the explanation holds.
    """

    label: int
    edges: tuple[Edge, ...]
    motifs: tuple[Motif, ...]

    @property
    def survives_without_edges(self) -> bool:
        """Whether the label survives deleting all edges. Class 1 never does."""
        return self.label == 0


@public
@dataclass(frozen=True)
class MotifClassifier:
    """Gives class 1 to a graph whose motifs' weights sum to more than a threshold. `fit` makes one.

    No weight is negative, so edges that reach the threshold do so in any graph that holds them.

    Attributes:
        motifs: Paths of up to 3 edges and rings of up to 8, the heaviest first.
        threshold: At least 0.
        node_types: The distinct rows of `x` in the training graphs. One-hot rows are in the order
            of their columns.
        edge_types: The same for the attribute `edge_labels`.
        edge_labels: The name of the graphs' attribute that has each edge's type, or None.
    """

    motifs: tuple[Motif, ...]
    threshold: float
    node_types: tuple[Row, ...]
    edge_types: tuple[Row, ...]
    edge_labels: str | None

    def __post_init__(self) -> None:
        check_float("threshold", self.threshold, least=0)
        for motif in self.motifs:
            check_float("A motif's weight", motif.weight, above=0)
            check_int("A motif's copies", motif.copies)
            check_int("A motif's edges", len(motif._shape.types) // 2)

    @classmethod
    def fit(
        cls,
        graphs: Sequence["Data"],
        *,
        edge_labels: str | None = None,
        penalty: float = 0.01,
        balance: bool = False,
        fixed_features: bool = False,
    ) -> "MotifClassifier":
        """Choose motifs and their weights, by sparse logistic regression. Nothing is random.

        Args:
            graphs: With categorical features `x`, `edge_index`, and a class `y`. Class 1 must be
                the one that is marked by having something, and class 0 by lacking it.
            edge_labels: The attribute with each edge's type, such as "edge_attr" for bond types.
            penalty: On the sum of the weights. A larger one keeps fewer motifs.
            balance: Weigh the loss so that both classes count alike.
            fixed_features: As for `VotingClassifier`.
        """
        from .training import read_graphs, read_labels

        if edge_labels is not None and not str(edge_labels).startswith("edge_"):
            raise InputError(f"`edge_labels` is {edge_labels!r}. Its name must start with edge_.")
        checked = read_graphs(graphs, [edge_labels] if edge_labels else [])
        return cls._fit_arrays(
            [graph.arrays() for graph in checked],
            read_labels(graphs).numpy(),
            edge_labels=edge_labels,
            penalty=penalty,
            balance=balance,
            fixed_features=fixed_features,
        )

    @classmethod
    def _fit_arrays(
        cls,
        graphs: list[Featured],
        labels: IntArray,
        *,
        edge_labels: str | None,
        penalty: float,
        balance: bool,
        fixed_features: bool,
    ) -> "MotifClassifier":
        penalty = check_float("penalty", penalty, above=0)
        if (classes := np.unique(labels).tolist()) != [0, 1]:
            raise InputError(
                f"The graphs have the classes {classes!s:.40}. Give both 0 and 1 only."
            )
        if not fixed_features:
            check_features(graphs)
        node_types = _types("x", (row for graph in graphs for row in _rows(graph.x)))
        edge_types = _types(edge_labels, (row for graph in graphs for row in _rows(graph.edge_x)))
        counts = [count_copies(*_typed(graph, node_types, edge_types)) for graph in graphs]
        shares = 1 / np.bincount(labels)[labels] if balance else np.ones(len(labels))
        motifs, threshold = _fit_motifs(counts, labels, shares / shares.sum(), penalty)
        return cls(motifs, threshold, node_types, edge_types, edge_labels)

    def predict(self, graph: "Data") -> int:
        """A graph's class."""
        return int(self._suffice(self._found(self._read(graph))))

    def certify(self, graph: "Data") -> MotifCertificate:
        """A graph's class and explanation, with the flips that the class survives."""
        return self._certify_arrays(self._read(graph))

    def _certify_arrays(self, graph: Featured) -> MotifCertificate:
        if not self._suffice(found := self._found(graph)):
            return MotifCertificate(0, (), ())
        kept: dict[Edge, None] = {}  # In the motifs' order, so the lightest are dropped first.
        for motif, copies in found.items():
            left = list(copies)
            for _ in range(motif.copies):
                nearest = min(left, key=lambda copy: len(set(copy) - kept.keys()))
                left.remove(nearest)
                kept |= dict.fromkeys(nearest)
        explanation = set(kept)
        found = _within(found, explanation)
        for edge in reversed(kept):
            if self._suffice(rest := _within(found, explanation - {edge})):
                found = rest
                explanation.remove(edge)
        return MotifCertificate(1, tuple(sorted(explanation)), tuple(found))

    def save(self, path: Path | str) -> None:
        """Write the whole classifier as JSON."""
        MOTIFS.write(Path(path), self)

    @classmethod
    def load(cls, path: Path | str) -> "MotifClassifier":
        """Read what `save` wrote."""
        data = MOTIFS.read(Path(path))
        with parsing(path, "Fit the classifier again."):
            motifs = tuple(
                Motif(**motif | {name: tuple(map(int, motif[name])) for name in ("nodes", "edges")})
                for motif in data["motifs"]
            )
            types = {
                name: tuple(tuple(map(float, row)) for row in data[name])
                for name in ("node_types", "edge_types")
            }
            return cls(**data | types | {"motifs": motifs})

    def _read(self, graph: "Data") -> Featured:
        from torch_geometric.data import Data

        from .training import read_graphs

        if not isinstance(graph, Data) or getattr(graph, "num_graphs", 1) != 1:
            raise InputError(f"`graph` is a {type(graph).__name__}. Give one graph, as a `Data`.")
        (checked,) = read_graphs([graph], [self.edge_labels] if self.edge_labels else [])
        return checked.arrays()

    def _found(self, graph: Featured) -> Found:
        """The motifs that a graph has, each with all copies of its shape."""
        nodes, edges = _typed(graph, self.node_types, self.edge_types)
        shapes = {motif: motif._shape for motif in self.motifs}
        copies = find_copies(nodes, edges, frozenset(shapes.values()))
        return _with_enough_copies({motif: copies[shape] for motif, shape in shapes.items()})

    def _suffice(self, motifs: Iterable[Motif]) -> bool:
        # An exact sum, so that rounding cannot make more motifs weigh less.
        return math.fsum(motif.weight for motif in motifs) > self.threshold


def _within(found: Found, edges: set[Edge]) -> Found:
    """The motifs that are left of `found` when a graph is cut down to `edges`."""
    left = {motif: list(filter(edges.issuperset, copies)) for motif, copies in found.items()}
    return _with_enough_copies(left)


def _with_enough_copies(found: Found) -> Found:
    return {motif: copies for motif, copies in found.items() if len(copies) >= motif.copies}


def _fit_motifs(
    counts: Sequence[Mapping[Shape, int]], labels: np.ndarray, shares: np.ndarray, penalty: float
) -> tuple[tuple[Motif, ...], float]:
    """The motifs that get a weight, and the threshold, from each graph's count of each shape."""
    holders = defaultdict(list)
    for number, graph in enumerate(counts):
        for shape, count in graph.items():
            for copies in range(1, min(count, _MOST_COPIES) + 1):
                holders[shape, copies].append(number)
    # Of motifs that the same graphs have, the fewest copies of the largest shape stand for all.
    by_size = sorted(holders, key=lambda key: (-key[1], len(key[0].types) // 2, key))
    candidates = {tuple(holders[key]): key for key in by_size}
    rows = [number for numbers in candidates for number in numbers]
    columns = np.repeat(np.arange(len(candidates)), [len(numbers) for numbers in candidates])
    size = len(counts), len(candidates)
    present = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=size)
    weights, threshold = fit_weights(present, labels, shares, penalty)
    motifs = [
        Motif(shape.is_ring, shape.types[::2], shape.types[1::2], copies, weight)
        for (shape, copies), weight in zip(candidates.values(), weights.tolist(), strict=True)
        if weight > 0
    ]
    is_right = (present @ weights > threshold) == labels
    if shares @ is_right <= max(shares @ labels, shares @ (1 - labels)) + 1e-9:
        raise InputError(
            "No short paths or rings mark class 1: the fit is no better than naming one class. If "
            "it is the rare class, pass `balance=True` (--balance); if it is marked by lacking "
            "something, swap the classes (--marked); or lower the penalty."
        )
    return tuple(sorted(motifs, key=lambda motif: -motif.weight)), threshold


def _rows(x: np.ndarray) -> list[Row]:
    return list(map(tuple, x.tolist()))


def _types(name: str | None, rows: Iterable[Row]) -> tuple[Row, ...]:
    if len(types := set(rows)) > _MOST_TYPES:
        raise InputError(
            f"`{name}` has {len(types):,} distinct rows, and motifs need at most {_MOST_TYPES} "
            "types. Keep its categorical columns only."
        )
    return tuple(sorted(types, key=lambda row: row[::-1]))


def _typed(
    graph: Featured, node_types: Sequence[Row], edge_types: Sequence[Row]
) -> tuple[list[int], dict[Edge, int]]:
    """The type of each node and edge. One that training never saw is -1, and in no motif."""
    found = []
    for rows, types in ((_rows(graph.x), node_types), (_rows(graph.edge_x), edge_types)):
        if rows and types and len(rows[0]) != len(types[0]):
            raise InputError(
                f"A node or an edge has {len(rows[0])} features, where the training graphs have "
                f"{len(types[0])}. Give the same ones."
            )
        index = {row: number for number, row in enumerate(types)}
        if unseen := list(set(rows) - index.keys()):  # Perhaps only their dtype is another.
            rounded = {row: number for number, row in enumerate(_in_float32(types))}
            for row, near in zip(unseen, _in_float32(unseen), strict=True):
                index[row] = rounded.get(near, -1) if row == near or near in types else -1
        if rows and all(index[row] == -1 for row in rows):
            raise UnseenTypesError(
                f"No {'edge' if found else 'node'} of the graph has features that training saw: "
                f"the first has {list(rows[0])!s:.60}. Code and scale them as in training."
            )
        found.append([index[row] for row in rows])
    return found[0], {
        (u, v): kind for u, v, kind in zip(*graph.ends.tolist(), found[1], strict=True)
    }


def _in_float32(rows: Sequence[Row]) -> list[Row]:
    with np.errstate(over="ignore"):
        return _rows(np.array(rows, dtype=np.float32))
