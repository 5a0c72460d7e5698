"""The anchored basis: the parts of the constant vector that lie in the leading eigenspaces.

A projection onto a whole eigenspace does not depend on signs, on the basis of that space or on the
order of the nodes, as single eigenvectors do.
"""

import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from .blocks import diagonal_blocks
from .operator import Floats, Ints, Operator

logger = logging.getLogger(__name__)

NEGLIGIBLE = 1e-7  # A projection that is shorter gives no column.
MAX_STEPS = 3000


class Eigenspaces(NamedTuple):
    """The leading eigenspaces of a stack of matrices.

    Attributes:
        mixture: The coefficients of the eigenvectors in each column, shape `(stack, size, k)`.
        values: The columns' eigenvalues, shape `(stack, k)`, with NaN for a column of zeros.
        gap: The least distance from a chosen eigenvalue to any other on whose eigenspace the start
            vector's projection is not negligible.
    """

    mixture: Floats
    values: Floats
    gap: Floats


def anchored_basis(
    operator: Operator, graph_ids: Ints, graphs: int, k: int, tolerance: float
) -> tuple[Floats, Floats, Floats]:
    """The basis, shape `(nodes, k + 1)`, and each graph's eigenvalues and spectral gap.

    The last column is what remains of the constant unit vector e, so that the columns sum to e.
    """
    e = np.bincount(graph_ids)[graph_ids] ** -0.5
    columns = np.zeros((len(graph_ids), k))
    values, gap = np.full((graphs, k), np.nan), np.full(graphs, np.inf)
    for members, nodes, entries in diagonal_blocks(operator.symmetric, graph_ids) if k else ():
        start = e[nodes] * operator.similarity[nodes]
        length = np.linalg.norm(start, axis=1, keepdims=True)
        if isinstance(entries, np.ndarray):
            spectra, vectors = np.linalg.eigh(entries)
            choice = choose_eigenspaces(
                spectra, np.einsum("gn,gnm->gm", start / length, vectors), k, tolerance
            )
            found = vectors @ choice.mixture
        else:
            found, choice = lanczos(entries, (start / length)[0], k, tolerance)
        columns[nodes] = found * (length / operator.similarity[nodes])[..., None]
        values[members], gap[members] = choice.values, choice.gap
    return np.column_stack([columns, e - columns.sum(axis=1)]), values, gap


def choose_eigenspaces(spectra: Floats, overlaps: Floats, k: int, tolerance: float) -> Eigenspaces:
    """Take k distinct eigenvalues by falling size, the positive one first on a tie.

    Args:
        spectra: Rising eigenvalues, shape `(stack, size)`.
        overlaps: The start vector's inner product with each eigenvector.
        k: The number of columns.
        tolerance: Eigenvalues count as equal within this share of the largest.
    """
    stack, size = spectra.shape
    slack = tolerance * np.abs(spectra).max(axis=1, keepdims=True)
    space = np.cumsum(np.diff(spectra, prepend=spectra[:, :1]) > slack, axis=1)
    where = np.arange(stack)[:, None], space
    mass, moment = np.zeros((2, stack, max(size, k)))
    np.add.at(mass, where, overlaps**2)
    np.add.at(moment, where, overlaps**2 * spectra)
    value = moment / np.where(mass >= NEGLIGIBLE**2, mass, np.nan)
    chosen = np.argsort(-(np.abs(value) + slack * (value > 0)), axis=1)[:, :k]  # NaN goes last.
    values = np.take_along_axis(value, chosen, axis=1)
    member = (space[..., None] == chosen[:, None]) & ~np.isnan(values)[:, None]
    distance = np.abs(value[..., None] - values[:, None])
    gap = np.where(distance > 0, distance, np.inf).min(axis=(1, 2))
    return Eigenspaces(member * overlaps[..., None], values, gap)


def lanczos(
    matrix: sparse.csr_array, start: Floats, k: int, tolerance: float
) -> tuple[Floats, Eigenspaces]:
    """The columns of one large graph, in memory that does not grow with the number of steps.

    Lanczos' recurrence from the start vector sees one direction of each eigenspace: the one that
    is wanted. It runs without reorthogonalisation. Rounding then makes copies of an eigenvalue
    that has converged, but the copies share its weight, and `choose_eigenspaces` adds them up
    again. The vectors are not kept: a second run of the recurrence mixes them.
    """
    diagonal, off_diagonal, check_at, radius = [], [], 16, 0.0
    for steps, (_, alpha, beta) in enumerate(_recurrence(matrix, start), 1):
        diagonal.append(alpha)
        off_diagonal.append(beta)
        radius = max(radius, abs(alpha), beta)
        exhausted = beta <= 1e-13 * radius
        if steps < check_at and not exhausted:
            continue
        ritz, vectors = _eigh_tridiagonal(np.array(diagonal), np.array(off_diagonal[:-1]))
        choice = choose_eigenspaces(ritz[None], vectors[:1], k, tolerance)
        if exhausted or _converged(ritz, vectors, beta, choice, tolerance * radius):
            break
        if steps == MAX_STEPS:
            logger.warning(
                "The leading eigenvalues of a graph of %d nodes lie too close to part in %d steps. "
                "Its columns mix neighbouring eigenvectors, and still sum to the constant vector.",
                len(start),
                steps,
            )
            break
        check_at = min(steps + max(16, steps // 6), MAX_STEPS)
    coefficients, columns = vectors @ choice.mixture[0], np.zeros((k, len(start)))
    lanczos_vectors = (vector for vector, _, _ in _recurrence(matrix, start))
    for part in np.array_split(coefficients, -(-len(coefficients) // 8)):
        columns += part.T @ np.array(list(itertools.islice(lanczos_vectors, len(part))))
    return columns.T, choice


def _recurrence(matrix: sparse.csr_array, start: Floats) -> Iterator[tuple[Floats, float, float]]:
    previous, vector, beta = np.zeros_like(start), start, 0.0
    while True:
        following = matrix @ vector
        following -= beta * previous
        alpha = float(vector @ following)
        following -= alpha * vector
        beta = float(np.sqrt(following @ following))
        yield vector, alpha, beta
        following /= beta
        previous, vector = vector, following


def _eigh_tridiagonal(diagonal: Floats, off_diagonal: Floats) -> tuple[Floats, Floats]:
    try:
        return linalg.eigh_tridiagonal(diagonal, off_diagonal)
    except linalg.LinAlgError:  # LAPACK's fast method can fail on the tight clusters of copies.
        return np.linalg.eigh(np.diag(diagonal) + np.diag(off_diagonal, -1))


def _converged(
    ritz: Floats, vectors: Floats, beta: float, choice: Eigenspaces, slack: float
) -> bool:
    """Whether each column is an eigenvector, and no other Ritz value can still grow past theirs."""
    mixture = choice.mixture[0]
    residuals = beta * np.abs(vectors[-1] @ mixture)
    if (residuals > slack * np.linalg.norm(mixture, axis=0)).any():
        return False
    rest = np.flatnonzero(~mixture.any(axis=1) & (np.abs(vectors[0]) >= NEGLIGIBLE))
    ends = rest[[0, -1]] if len(rest) else rest
    reach = np.abs(ritz[ends]) + beta * np.abs(vectors[-1, ends])
    return bool((reach <= np.abs(choice.values).min() + 2 * slack).all())
