"""From edges to the symmetric matrix whose spectrum is that of message passing."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
OperatorName = Literal["gcn", "adjacency", "mean"]


@dataclass(frozen=True, eq=False)
class Operator:
    r"""Message passing $A = C^{-1} S C$, with $S$ symmetric and $C$ diagonal.

    Attributes:
        name: Which one.
        symmetric: $S$.
        similarity: The diagonal of $C$: ones, but for mean aggregation.
        adjacency: The weights of the edges, with any self-loops that the operator adds.
        degrees: Their sums at each node, or 1 where there are none.
    """

    name: OperatorName
    symmetric: sparse.csr_array
    similarity: Floats
    adjacency: sparse.csr_array
    degrees: Floats


def make_operator(
    edges: Ints, weights: Floats, nodes: int, name: OperatorName, *, symmetrize: bool
) -> Operator:
    """Follow PyG's layers: repeated edges add up, and GCN gives a self-loop to nodes without."""
    check_choice("operator", name, OperatorName)
    if not np.isfinite(weights).all():
        raise InputError("An edge weight is NaN or infinite. Give finite weights.")
    if name != "adjacency" and (weights < 0).any():
        raise InputError(
            f"An edge weight is {weights.min():g}, but operator={name!r} divides by degrees. Give "
            'weights of at least 0, or use operator="adjacency".'
        )
    if name == "gcn":
        loop, loop_weights = edges[0] == edges[1], np.ones(nodes)
        loop_weights[edges[0, loop]] = weights[loop]
        edges = np.hstack([edges[:, ~loop], np.tile(np.arange(nodes), (2, 1))])
        weights = np.concatenate([weights[~loop], loop_weights])
    index = np.int32 if max(nodes, 2 * len(weights)) < 2**31 else np.int64  # A faster product.
    adjacency = sparse.csr_array((weights, tuple(edges.astype(index))), shape=(nodes, nodes))
    adjacency.eliminate_zeros()
    adjacency = _undirected(adjacency, symmetrize=symmetrize)
    degrees = adjacency.sum(axis=1)
    degrees[degrees == 0] = 1
    if name == "adjacency":
        return Operator(name, adjacency, np.ones(nodes), adjacency, degrees)
    root, symmetric = np.sqrt(degrees), adjacency.copy()
    symmetric.data /= np.repeat(root, np.diff(symmetric.indptr)) * root[symmetric.indices]
    return Operator(name, symmetric, root if name == "mean" else np.ones(nodes), adjacency, degrees)


def eigenvector_misfit(operator: Operator, columns: Floats, graph_ids: Ints) -> float:
    r"""How far the columns are from being each graph's eigenvectors.

    It is the largest entry of $S q - \lambda q$ for the best $\lambda$, as a share of the graph's
    largest entry of $|S| |q|$ or $|q|$. Unlike a norm, that shows one edge in a large graph.
    """
    if not columns.size:
        return 0.0
    nodes, vectors = len(graph_ids), columns * operator.similarity[:, None]
    sum_by_graph = sparse.csr_array((np.ones(nodes), (graph_ids, np.arange(nodes))))
    products, lengths = operator.symmetric @ vectors, sum_by_graph @ vectors**2
    values = sum_by_graph @ (vectors * products) / np.where(lengths > 0, lengths, 1)
    sizes = np.maximum(abs(operator.symmetric) @ np.abs(vectors), np.abs(vectors))
    scales = np.full(len(values), np.finfo(float).tiny)
    np.maximum.at(scales, graph_ids, sizes.max(axis=1))
    return float((np.abs(products - values[graph_ids] * vectors) / scales[graph_ids, None]).max())


def _undirected(adjacency: sparse.csr_array, *, symmetrize: bool) -> sparse.csr_array:
    """Mirror one-way edges, and average the others, which may differ by rounding."""
    mirrored = adjacency.T.tocsr()
    difference = (adjacency - mirrored).tocoo()
    if not difference.nnz:
        return adjacency
    worst = np.abs(difference.data).argmax()
    if not symmetrize and abs(difference.data[worst]) > 1e-6 * np.abs(adjacency.data).max():
        u, v = int(difference.row[worst]), int(difference.col[worst])
        raise InputError(
            f"The graph is directed: {u} -> {v} weighs {adjacency[u, v]:g}, and {v} -> {u} weighs "
            f"{adjacency[v, u]:g}. Its eigenvectors may be complex. Pass `symmetrize=True` to use "
            "the undirected graph."
        )
    listings = (adjacency != 0).astype(float) + (mirrored != 0).astype(float)
    return sparse.csr_array((adjacency + mirrored).multiply(listings.power(-1)))
