"""Recognise node features that were computed from the edges.

A flip changes such a feature in every hybrid at once, so no certificate holds with it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .partition import IntArray

FloatArray = NDArray[np.float64]
_CHANCE = 1e-3  # A match with the degrees counts if shuffled features would give it less often.
_RARE = 0.05  # In a data set, a smaller share of the nodes may be one rare element's valence.
_ROUNDING = 1e-5  # Of a squared cosine, which allows for features stored with three digits.
_SAMPLE = 100  # So many graphs of a data set are also examined one by one.


class Featured(NamedTuple):
    """A graph: `x` of shape `(nodes, features)`, and each edge's `ends`, shape `(2, edges)`."""

    x: FloatArray
    ends: IntArray

    @property
    def degrees(self) -> IntArray:
        """Each node's number of neighbours."""
        return np.bincount(self.ends.ravel(), minlength=len(self.x))


def derived_in_graph(graph: Featured) -> str | None:
    """What a graph's features were computed from, such as "the degrees", or None."""
    x, degrees = graph.x, graph.degrees
    if not len(graph.ends.T):
        return None
    sizes, columns = _split_by_degree(x, degrees)
    # Two kinds of node are no evidence: in many a molecule, the oxygens are just the leaves.
    # Nor are three that leave some degrees together, as with a sulfonyl group.
    least = 3 if len(sizes) == len(np.unique(degrees)) else 4
    is_function = len(sizes) >= least and _is_beyond_chance(sizes, degrees)
    if is_function or (len(x) > 5 and _spells_degree(x, degrees, columns)):
        return "the degrees"
    varied = x[:, (np.diff(np.sort(x, axis=0), axis=0) > 0).sum(axis=0) > 2]
    return _matching_statistic(varied, graph) if varied.size and len(x) > 5 else None


def derived_in_dataset(graphs: Sequence[Featured]) -> str | None:
    """The same for a data set, in which a coincidence in a few graphs does not count."""
    degrees = np.concatenate([graph.degrees for graph in graphs])
    sizes, _ = _split_by_degree(np.vstack([graph.x for graph in graphs]), degrees)
    is_common = len(sizes) == len(np.unique(degrees)) or sizes.max() < (1 - _RARE) * len(degrees)
    if is_common and _is_beyond_chance(sizes, degrees):
        return "the degrees"
    sample = graphs[:: -(-len(graphs) // _SAMPLE)]
    found = Counter(filter(None, map(derived_in_graph, sample)))
    return found.most_common(1)[0][0] if 4 * found.total() > len(sample) else None


def _split_by_degree(x: FloatArray, degrees: IntArray) -> tuple[IntArray, IntArray]:
    """The sizes of the classes of node that functions of the degree part, and those columns."""
    _, first, kind, counts = np.unique(
        degrees, return_index=True, return_inverse=True, return_counts=True
    )
    columns = np.flatnonzero((x == x[first[kind]]).all(axis=0) & (x != x[0]).any(axis=0))
    if not len(columns):
        return np.array([len(x)]), columns
    _, merged = np.unique(x[first][:, columns], axis=0, return_inverse=True)
    return np.bincount(merged, counts).astype(np.int64), columns


def _is_beyond_chance(sizes: IntArray, degrees: IntArray) -> bool:
    """Whether few of the ways to deal classes of these sizes are functions of the degree."""
    log_ways = math.lgamma(len(degrees) + 1) - sum(math.lgamma(size + 1) for size in sizes)
    log_functions = len(np.unique(degrees)) * math.log(len(sizes))
    return log_functions - log_ways < math.log(_CHANCE)


def _spells_degree(x: FloatArray, degrees: IntArray, columns: IntArray) -> bool:
    """Whether a column is the degree itself, or some are its one-hot code in order."""
    if degrees.max() > 1 and (x == degrees[:, None]).all(axis=0).any():
        return True
    present = np.unique(degrees)
    return len(columns) == len(present) and bool(
        np.ptp(columns - present) == 0 and (x[:, columns] == (degrees[:, None] == present)).all()
    )


def _matching_statistic(x: FloatArray, graph: Featured) -> str | None:
    """The usual statistic or positional encoding that a column equals, up to scale."""
    nodes, degrees = len(x), graph.degrees
    adjacency = np.zeros((nodes, nodes))
    adjacency[tuple(graph.ends)] = adjacency[tuple(graph.ends[::-1])] = 1
    walk = adjacency / np.maximum(degrees, 1)
    triangles = (adjacency @ adjacency * adjacency).sum(axis=1)
    statistics = {
        "the degrees": degrees,
        "the neighbours' degrees": degrees @ walk,
        "the triangles": triangles,
        "the clustering coefficients": triangles / np.maximum(degrees * (degrees - 1), 1),
        "random walks": (walk * walk.T).sum(axis=1),
        "PageRank": np.linalg.solve(np.eye(nodes) - 0.85 * walk, np.ones(nodes)),
    }
    centred, scale = x - x.mean(axis=0), np.maximum(degrees, 1)[:, None] ** -0.5
    for name, values in statistics.items():
        if _any_parallel(centred, (values - values.mean())[:, None]):
            return name
    images = degrees[:, None] * x - adjacency @ x, x - scale * (adjacency @ (scale * x))
    if any(_any_parallel(x, image) for image in (*images, x - walk.T @ x)):
        return "the Laplacian's eigenvectors"
    return None


def _any_parallel(first: FloatArray, second: FloatArray) -> bool:
    """Whether any column of the one is a multiple, other than zero, of the other's."""
    lengths = (first * first).sum(axis=0) * (second * second).sum(axis=0)
    return bool(((first * second).sum(axis=0) ** 2 > (1 - _ROUNDING) * lengths).any())
