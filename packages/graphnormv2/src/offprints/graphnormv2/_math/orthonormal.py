"""The paper's basis: the leading eigenvectors, completed so that they span the constant vector."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import ArpackError, eigsh

from offprints.shared.errors import InputError

from .blocks import diagonal_blocks
from .operator import Floats, Ints, Operator

_ZERO = 1e-8


def orthonormal_basis(
    operator: Operator, graph_ids: Ints, graphs: int, k: int, tolerance: float
) -> tuple[Floats, Floats, Floats]:
    """The basis, and each graph's eigenvalues and gap.

    An eigenvalue that several components share goes to the largest of them first.
    """
    component = components(operator)
    values, vectors = leading_eigenpairs(operator.symmetric, component, k + 1, tolerance)
    graph = np.zeros(len(values), dtype=np.int64)
    graph[component] = graph_ids
    parts, places = np.nonzero(~np.isnan(values))
    found, radius = values[parts, places], np.full(graphs, np.finfo(float).tiny)
    np.maximum.at(radius, graph[parts], np.abs(found))
    size = np.round(np.abs(found) / radius[graph[parts]] / tolerance)
    order = np.lexsort((-np.bincount(component)[parts], found < 0, -size, graph[parts]))
    parts, places, found = parts[order], places[order], found[order]
    rank = np.arange(len(parts)) - np.searchsorted(graph[parts], graph[parts])

    spectra, columns = np.full((graphs, k + 1), np.nan), np.zeros((len(graph_ids), k))
    spectra[graph[parts[rank <= k]], rank[rank <= k]] = found[rank <= k]
    column = np.full(values.shape, k)
    column[parts, places] = rank
    nodes, places = np.nonzero(column[component] < k)
    columns[nodes, column[component[nodes], places]] = vectors[nodes, places]

    sum_by_graph = sparse.csr_array(
        (np.ones(len(graph_ids)), (graph_ids, np.arange(len(graph_ids)))),
        shape=(graphs, len(graph_ids)),
    )
    columns = _unit_columns(
        columns / operator.similarity[:, None], sum_by_graph, graph_ids, floor=0
    )
    columns *= np.where(sum_by_graph @ columns < 0, -1, 1)[graph_ids]
    steps = np.diff(np.sort(spectra, axis=1), axis=1)
    gap = np.where(np.isnan(steps), np.inf, steps).min(axis=1, initial=np.inf)
    return (
        np.column_stack([columns, _completion(columns, sum_by_graph, graph_ids)]),
        spectra[:, :k],
        gap,
    )


def components(operator: Operator) -> Ints:
    """Each node's connected component."""
    return csgraph.connected_components(operator.symmetric, directed=False)[1].astype(np.int64)


def leading_eigenpairs(
    matrix: sparse.csr_array, component: Ints, count: int, tolerance: float
) -> tuple[Floats, Floats]:
    """Each component's largest eigenvalues, padded with NaN, and its rows of their vectors.

    Components are solved apart, as an iterative solver misses copies of a repeated eigenvalue.
    """
    values = np.full((component.max(initial=-1) + 1, count), np.nan)
    vectors = np.zeros((len(component), count))
    for members, nodes, entries in diagonal_blocks(matrix, component):
        spectra, found = (
            np.linalg.eigh(entries) if isinstance(entries, np.ndarray) else _largest(entries, count)
        )
        slack = tolerance * np.abs(spectra).max(axis=1, keepdims=True)
        order = np.argsort(-(np.abs(spectra) + slack * (spectra > 0)), axis=1)[:, :count]
        values[members, : order.shape[1]] = np.take_along_axis(spectra, order, axis=1)
        vectors[nodes, : order.shape[1]] = np.take_along_axis(found, order[:, None], axis=2)
    return values, vectors


def _largest(matrix: sparse.csr_array, count: int) -> tuple[Floats, Floats]:
    """The leading eigenpairs, and one spare, as the last eigenvalue may tie with its negative."""
    nodes = matrix.shape[0]
    if 4 * count > nodes:
        return np.linalg.eigh(matrix.toarray()[None])
    start = np.random.default_rng(0).normal(size=nodes)
    try:
        values, vectors = eigsh(
            matrix, count + 1, v0=start, ncv=max(40, 3 * count), tol=1e-11, maxiter=1000
        )
    except ArpackError as error:
        raise InputError(
            f"The leading eigenvalues of a component of {nodes} nodes lie too close to part. Use "
            'the anchored basis, and for a probe operator="gcn".'
        ) from error
    return values[None], vectors[None]


def _completion(columns: Floats, sum_by_graph: sparse.csr_array, graph_ids: Ints) -> Floats:
    r"""$e - V V^+ e$ at unit length, or zero. Mean aggregation's $V$ is not orthogonal."""
    k, rest = columns.shape[1], np.bincount(graph_ids)[graph_ids] ** -0.5
    gram = np.zeros((sum_by_graph.shape[0], k, k))
    for index in range(k):
        gram[:, index] = sum_by_graph @ (columns * columns[:, [index]])
    inverse = np.linalg.pinv(gram, hermitian=True)
    for _ in range(2):  # A short remainder is mostly rounding after one pass.
        shares = np.einsum("gij,gj->gi", inverse, sum_by_graph @ (columns * rest[:, None]))
        rest = rest - (columns * shares[graph_ids]).sum(axis=1)
    return _unit_columns(rest[:, None], sum_by_graph, graph_ids, floor=_ZERO)


def _unit_columns(
    columns: Floats, sum_by_graph: sparse.csr_array, graph_ids: Ints, *, floor: float
) -> Floats:
    lengths = np.sqrt(sum_by_graph @ columns**2)
    return columns / np.where(lengths > floor, lengths, np.inf)[graph_ids]
