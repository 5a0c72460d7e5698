"""Recognise features of nodes and edges that were computed from the edges.

A flip changes such a feature in every hybrid at once, so no certificate holds with it.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from .partition import IntArray
from .statistics import (
    Featured,
    FloatArray,
    Statistics,
    core_numbers,
    degree_statistics,
    edge_statistics,
    node_statistics,
)

Item = TypeVar("Item")
_CHANCE = 1e-3  # A match with the degrees counts if shuffled features would give it less often.
_ORDER_CHANCE = 1e-9  # The same for a match in order, of which many are tried.
_RARE = 0.05  # In a data set, a smaller share of the nodes may be one rare element's valence.
_ROUNDING = 1e-5  # Of a squared cosine, which allows for features stored with three digits.
_SPARE = 3  # A fit counts if it has so many more distinct rows than unknowns.
_SAMPLE = 100  # So many graphs of a data set are also examined one by one.


def derived_in_graph(graph: Featured) -> str | None:
    """What a graph's node features were computed from, such as "the degrees", or None."""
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
    if len(x) > 5 and _holds_adjacency(graph):
        return "the adjacency matrix"
    if len(degrees) > 5 and _counts_edges(graph):
        return "the number of edges"
    return _matching_statistic(graph) if len(x) > 5 and _varied(x).size else None


def derived_in_dataset(graphs: Sequence[Featured]) -> str | None:
    """The same for a data set, in which a coincidence in a few graphs does not count."""
    degrees, x = [graph.degrees for graph in graphs], [graph.x for graph in graphs]
    if _is_function_throughout(np.vstack(x), np.concatenate(degrees)):
        return "the degrees"
    if _follows_edge_count(graphs):
        return "the number of edges"
    cores = np.concatenate([core_numbers(graph) for graph in _sample(graphs)])
    if _is_function_throughout(np.vstack(_sample(x)), cores):
        return "the core numbers"
    # Together, graphs show a mixture of more features than any of them has nodes.
    pooled = degree_statistics(np.concatenate(_sample(degrees)))
    return _mixed_in(np.vstack(_sample(x)), pooled) or _often(derived_in_graph, graphs)


def derived_on_edges(graph: Featured) -> str | None:
    """What a graph's edge features were computed from, or None."""
    if len(graph.edge_x) < 6 or not (varied := _varied(graph.edge_x)).size:
        return None
    sizes, _ = _split_by_degree(varied, graph.degree_pairs)
    if len(sizes) > 4 and _is_beyond_chance(sizes, graph.degree_pairs):  # Bonds have four types.
        return "the degrees"
    return _matching(varied, edge_statistics(graph))


def derived_on_edges_of_dataset(graphs: Sequence[Featured]) -> str | None:
    """The same for a data set."""
    x = np.vstack([graph.edge_x for graph in graphs])
    if x.size and _is_function_throughout(x, np.concatenate([g.degree_pairs for g in graphs])):
        return "the degrees"
    return _often(derived_on_edges, graphs)


def _sample(items: Sequence[Item]) -> Sequence[Item]:
    return items[:: -(-len(items) // _SAMPLE)]


def _often(examine: Callable[[Featured], str | None], graphs: Sequence[Featured]) -> str | None:
    """The commonest finding, if over a quarter of the graphs have one."""
    found = Counter(filter(None, map(examine, sample := _sample(graphs))))
    return found.most_common(1)[0][0] if 4 * found.total() > len(sample) else None


def _is_function_throughout(x: FloatArray, degrees: IntArray) -> bool:
    """Whether columns of a whole data set are functions of the degree."""
    sizes, _ = _split_by_degree(x, degrees)
    is_common = len(sizes) == len(np.unique(degrees)) or sizes.max() < (1 - _RARE) * len(degrees)
    return bool(is_common) and _is_beyond_chance(sizes, degrees)


def _varied(x: FloatArray) -> FloatArray:
    """The columns with four values or more."""
    return x[:, (np.diff(np.sort(x, axis=0), axis=0) > 0).sum(axis=0) > 2]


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
    log_functions = len(np.unique(degrees)) * math.log(len(sizes))
    return log_functions - _log_orders(sizes) < math.log(_CHANCE)


def _spells_degree(x: FloatArray, degrees: IntArray, columns: IntArray) -> bool:
    """Whether a column is the degree itself, or some are its one-hot code in order."""
    if degrees.max() > 1 and (x == degrees[:, None]).all(axis=0).any():
        return True
    present = np.unique(degrees)
    return len(columns) == len(present) and bool(
        np.ptp(columns - present) == 0 and (x[:, columns] == (degrees[:, None] == present)).all()
    )


def _counts_edges(graph: Featured) -> bool:
    """Whether a constant column is the number of edges, the mean degree or the density."""
    nodes, edges = len(graph.x), len(graph.ends.T)
    counts = np.array([edges, 2 * edges, 2 * edges / nodes, 2 * edges / (nodes * (nodes - 1))])
    # Small whole numbers would match by chance, as would the number of nodes.
    counts = counts[((counts > 6) | (counts % 1 > 0)) & (counts != nodes)]
    constants = graph.x[0, np.ptp(graph.x, axis=0) == 0]
    return bool(np.isclose(constants[:, None], counts, rtol=_ROUNDING, atol=0).any())


def _follows_edge_count(graphs: Sequence[Featured]) -> bool:
    """Whether a feature of whole graphs goes by their edges, among those with as many nodes."""
    constant = np.all([np.ptp(graph.x, axis=0) == 0 for graph in graphs], axis=0)
    commonest = Counter(len(graph.x) for graph in graphs).most_common(1)[0][0]
    alike = [graph for graph in graphs if len(graph.x) == commonest]
    x = _varied(np.array([graph.x[0, constant] for graph in alike]))
    return bool(x.size) and _in_order_of(x, np.array([len(graph.ends.T) for graph in alike]))


def _holds_adjacency(graph: Featured) -> bool:
    """Whether the features hold each node's row of the adjacency matrix."""
    nodes, width = graph.x.shape
    if width < nodes:
        return False
    adjacency = graph.adjacency
    starts = np.flatnonzero((graph.x == adjacency[:, :1]).all(axis=0))
    return any(np.array_equal(graph.x[:, start : start + nodes], adjacency) for start in starts)


def _matching_statistic(graph: Featured) -> str | None:
    """The usual statistic or positional encoding that a column, or a mixture of columns, equals."""
    x, degrees, adjacency = _varied(graph.x), graph.degrees, graph.adjacency
    statistics = node_statistics(graph)
    if name := _matching(x, statistics) or _mixed_in(graph.x, statistics):
        return name
    scale = np.maximum(degrees, 1)[:, None] ** -0.5
    sums = adjacency @ x
    images = (
        degrees[:, None] * x - sums,
        x - scale * (adjacency @ (scale * x)),
        x - scale**2 * sums,
        sums,
    )
    linked = degrees > 0  # On isolated nodes, any column is an eigenvector.
    if any(_any_parallel(x[linked], image[linked]) for image in images):
        return "the graph's eigenvectors"
    return "the neighbours' features" if _holds_aggregate(graph.x, adjacency) else None


def _matching(x: FloatArray, statistics: Statistics) -> str | None:
    """The statistic that a column equals, up to a scale and a shift, or that it rises with."""
    columns = _directions(x)
    for name, values in statistics:
        is_equal = ((columns.T @ _directions(values[:, None])) ** 2 > 1 - _ROUNDING).any()
        if is_equal or _in_order_of(x, values):
            return name
    return None


def _in_order_of(x: FloatArray, values: NDArray) -> bool:
    """Whether a column rises or falls with the values, as their logarithms or bins would."""
    order = np.argsort(values)
    steps = np.diff(x[order], axis=0)
    steps[np.abs(steps) <= 1e-6 * np.abs(x).max(axis=0)] = 0
    tied = np.diff(values[order]) <= 1e-9 * np.abs(values).max()
    monotone = ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)) & ~steps[tied].any(axis=0)
    for column in steps.T[monotone]:
        sizes = np.diff([-1, *np.flatnonzero(column), len(column)])
        if _log_orders(sizes) > -math.log(_ORDER_CHANCE):
            return True
    return False


def _log_orders(sizes: IntArray) -> float:
    """The log of the number of ways to deal classes of these sizes."""
    return math.lgamma(sizes.sum() + 1) - sum(math.lgamma(size + 1) for size in sizes)


def _mixed_in(x: FloatArray, statistics: Statistics) -> str | None:
    """The statistic that a weighted sum of columns gives back, as after a projection."""
    if len(x) <= x.shape[1] + _SPARE and _spare_rows(_directions(x)) < _SPARE:
        return None  # Anything would fit.
    x, targets = _directions(x), _directions(np.column_stack([row for _, row in statistics]))
    weights = np.linalg.lstsq(x, targets, rcond=_ROUNDING)[0]
    explained = (targets * (x @ weights)).sum(axis=0)
    for (name, _), share, used in zip(statistics, explained, np.abs(weights.T) > 1e-3, strict=True):
        # Only the columns in use count: elements may fit by their valence, beside coordinates.
        if share > 1 - _ROUNDING and _spare_rows(x[:, used]) >= _SPARE:
            return name
    return None


def _spare_rows(x: FloatArray) -> int:
    """The distinct rows of centred unit columns, less the unknowns of a linear fit to them."""
    rank = np.linalg.matrix_rank(x, tol=_ROUNDING) if x.size else 0
    return len(set(map(tuple, x.round(6).tolist()))) - int(rank) - 1


def _holds_aggregate(x: FloatArray, adjacency: FloatArray) -> bool:
    """Whether a column is another's sum, mean or GCN-weighted sum over the neighbours."""
    varied = _varied(x)
    # Among many sparse columns, some would match on a few nodes by chance.
    columns, sources = _directions(varied[:, (varied != 0).sum(axis=0) > 7]), _directions(x)
    for matrix in (adjacency, adjacency + np.eye(len(x))):
        sizes = np.maximum(matrix.sum(axis=1, keepdims=True), 1)
        sums = matrix @ x
        for image in map(_directions, (sums, sums / sizes, matrix @ (x / sizes**0.5) / sizes**0.5)):
            # A smooth feature, such as a position along a chain, is its own mean.
            moved = image[:, (image * sources).sum(axis=0) ** 2 < 0.99]
            if ((columns.T @ moved) ** 2 > 1 - _ROUNDING).any():
                return True
    return False


def _directions(x: NDArray) -> FloatArray:
    """Each column centred and of length 1, or zeros if it is constant up to rounding."""
    centred = x - x.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=0)
    return centred / np.where(lengths > 1e-9 * np.abs(x).max(axis=0), lengths, np.inf)


def _any_parallel(first: FloatArray, second: FloatArray) -> bool:
    """Whether any column of the one is a multiple, other than zero, of the other's."""
    lengths = (first * first).sum(axis=0) * (second * second).sum(axis=0)
    return bool(((first * second).sum(axis=0) ** 2 > (1 - _ROUNDING) * lengths).any())
