"""How smooth node features are."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from offprints.shared.exports import public

from .operator import Floats, Ints, Operator
from .orthonormal import components, leading_eigenpairs

_CHUNK_ENTRIES = 2**24


@public
@dataclass(frozen=True)
class Smoothness:
    r"""Four measures of features $X$, each a mean over graphs. All are NaN if $X$ is not finite.

    Attributes:
        mu: The paper's $\mu_v = \lVert X - v v^\top X \rVert_F^2$, with $v$ the dominant
            eigenvector of each connected component. Oversmoothing takes it to 0.
        share: $\mu_v / \lVert X \rVert_F^2$, which does not fall when $X$ merely shrinks. It is 0
            for features that are all zero.
        rank: The number of singular values above 1e-6 of the largest, or above ten times the
            precision of the features' dtype if that is more.
        energy: The Dirichlet energy: the sum over edges of $w_{ij} \lVert x_i - x_j \rVert^2$. For
            the GCN operator, each $x_i$ is first divided by the root of its degree.
    """

    mu: float
    share: float
    rank: float
    energy: float


class SmoothnessMeter:
    """Measures features on a graph or a batch, whose structure is analysed once for all layers."""

    def __init__(self, operator: Operator, graph_ids: Ints) -> None:
        _, self._owner, sizes = np.unique(graph_ids, return_inverse=True, return_counts=True)
        order = np.lexsort((self._owner, sizes[self._owner]))
        self._stacks = [
            order[sizes[self._owner[order]] == size].reshape(-1, size) for size in np.unique(sizes)
        ]
        self._graphs = len(sizes)
        self._dominant_eigenvectors, self._incidence = (
            _dominant_eigenvectors(operator),
            _incidence(operator),
        )

    def measure(self, x: Floats, precision: float) -> Smoothness:
        """Measure features of shape `(nodes, width)`, which were computed to this precision."""
        if not np.isfinite(x).all():
            return Smoothness(math.nan, math.nan, math.nan, math.nan)
        peak = np.full(self._graphs, np.finfo(float).tiny)
        np.maximum.at(peak, self._owner, np.abs(x).max(axis=1))
        scaled = x / peak[self._owner, None]  # Or the squares of a deep model's features underflow.
        rest = scaled - self._dominant_eigenvectors.T @ (self._dominant_eigenvectors @ scaled)
        mu, total = (np.bincount(self._owner, (part**2).sum(axis=1)) for part in (rest, scaled))
        rank = 0
        for nodes in self._stacks:
            singular = np.linalg.svdvals(scaled[nodes])
            rank += int((singular > max(1e-6, 10 * precision) * singular[:, :1]).sum())
        chunks = np.array_split(x, 1 + self._incidence.nnz * x.shape[1] // _CHUNK_ENTRIES, axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            energy = sum(float(((self._incidence @ chunk) ** 2).sum()) for chunk in chunks)
            return Smoothness(
                mu=float((mu * peak * peak).mean()),
                share=float((mu / np.maximum(total, 1e-300)).mean()),
                rank=rank / self._graphs,
                energy=energy / self._graphs,
            )


def _dominant_eigenvectors(operator: Operator) -> sparse.csr_array:
    """Each connected component's dominant eigenvector, as a row of unit length."""
    component = components(operator)
    if operator.name == "adjacency":
        v = leading_eigenpairs(operator.symmetric, component, 1, 1e-8)[1][:, 0]
    else:
        v = np.sqrt(operator.degrees) / operator.similarity
    v = v / np.sqrt(np.bincount(component, v**2))[component]
    return sparse.csr_array((v, (component, np.arange(len(v)))))


def _incidence(operator: Operator) -> sparse.csr_array:
    """The weighted incidence matrix: times the features, it gives their difference on each edge."""
    edges = sparse.triu(operator.adjacency, k=1).tocoo()
    ends, root = np.concatenate([edges.row, edges.col]), np.sqrt(np.abs(edges.data))
    values = np.concatenate([root, -root])
    if operator.name == "gcn":
        values /= np.sqrt(operator.degrees[ends])
    rows = np.tile(np.arange(edges.nnz), 2)
    return sparse.csr_array((values, (rows, ends)), shape=(edges.nnz, edges.shape[0]))
