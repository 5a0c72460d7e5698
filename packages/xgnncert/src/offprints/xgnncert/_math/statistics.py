"""The statistics of a graph's structure that are commonly used as features."""

from typing import NamedTuple

import networkx as nx
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csgraph

from .partition import IntArray

FloatArray = NDArray[np.float64]
Statistics = list[tuple[str, NDArray]]  # Each has a name, and a value for each node or edge.


class Featured(NamedTuple):
    """A graph: `x` with a row for each node, `ends` of shape `(2, edges)`, and the edges' rows."""

    x: NDArray
    ends: IntArray
    edge_x: NDArray

    @property
    def degrees(self) -> IntArray:
        """Each node's number of neighbours."""
        return np.bincount(self.ends.ravel(), minlength=len(self.x))

    @property
    def degree_pairs(self) -> IntArray:
        """For each edge, one number that stands for the degrees of its two ends."""
        low, high = np.sort(self.degrees[self.ends], axis=0)
        return high * (high + 1) // 2 + low

    @property
    def adjacency(self) -> FloatArray:
        """The dense adjacency matrix."""
        adjacency = np.zeros((len(self.x), len(self.x)))
        adjacency[tuple(self.ends)] = adjacency[tuple(self.ends[::-1])] = 1
        return adjacency


def degree_statistics(degrees: IntArray) -> Statistics:
    """The degrees, and their logarithms."""
    return [("the degrees", degrees), ("the degrees", np.log1p(degrees))]


def core_numbers(graph: Featured) -> IntArray:
    """For each node, the largest k such that it lies in a subgraph of least degree k."""
    return _by_node(nx.core_number(_networkx(graph)))


def node_statistics(graph: Featured) -> Statistics:
    """Degrees, triangles, random walks and centralities."""
    degrees, adjacency = graph.degrees, graph.adjacency
    walk = adjacency / np.maximum(degrees, 1)
    triangles = (adjacency @ adjacency * adjacency).sum(axis=1)
    distances = csgraph.shortest_path(adjacency, directed=False, unweighted=True)
    distances[np.isinf(distances)] = 0
    reached = (distances > 0).sum(axis=1)
    return [
        *degree_statistics(degrees),
        ("the neighbours' degrees", degrees @ walk),
        ("the triangles", triangles),
        ("the clustering coefficients", triangles / np.maximum(degrees * (degrees - 1), 1)),
        ("random walks", (walk * walk.T).sum(axis=1)),
        ("PageRank", np.linalg.solve(np.eye(len(degrees)) - 0.85 * walk, np.ones(len(degrees)))),
        ("closeness", reached**2 / np.maximum(distances.sum(axis=1), 1)),
        ("closeness", ((distances > 0) / np.maximum(distances, 1)).sum(axis=1)),
        ("the eccentricities", distances.max(axis=1)),
        ("betweenness", _by_node(nx.betweenness_centrality(_networkx(graph)))),
        ("the core numbers", core_numbers(graph)),
    ]


def edge_statistics(graph: Featured) -> Statistics:
    """Functions of the two ends' degrees, their common neighbours, and betweenness."""
    adjacency, (first, second) = graph.adjacency, graph.degrees[graph.ends]
    common = (adjacency @ adjacency)[tuple(graph.ends)]
    betweenness = nx.edge_betweenness_centrality(_networkx(graph))
    return [
        ("the degrees", first + second),
        ("the degrees", first * second),
        ("the degrees", (first * second) ** -0.5),
        ("the degrees", ((first + 1) * (second + 1)) ** -0.5),
        ("the common neighbours", common),
        ("the common neighbours", common / (first + second - common)),
        ("betweenness", np.array([betweenness[u, v] for u, v in graph.ends.T.tolist()])),
    ]


def _networkx(graph: Featured) -> nx.Graph:
    converted = nx.empty_graph(len(graph.x))
    converted.add_edges_from(graph.ends.T.tolist())
    return converted


def _by_node(values: dict) -> NDArray:
    return np.array([values[node] for node in range(len(values))])
