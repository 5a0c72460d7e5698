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

from ._blocks import blocks
from ._operator import Floats, Numbers, Operator

logger = logging.getLogger(__name__)

NEGLIGIBLE = 1e-7  # A projection that is shorter gives no column.
MAX_STEPS = 3000


class Choice(NamedTuple):
    """The leading eigenspaces of a stack of matrices.

    Attributes:
        mixture: What turns eigenvectors into columns, shape `(stack, size, k)`.
        values: The columns' eigenvalues, shape `(stack, k)`, with NaN for a column of zeros.
        gap: The least distance from one of those to another whose projection is not negligible.
    """

    mixture: Floats
    values: Floats
    gap: Floats


def anchored(
    operator: Operator, owner: Numbers, graphs: int, k: int, tolerance: float
) -> tuple[Floats, Floats, Floats]:
    """The basis, and each graph's eigenvalues and gap. The last column completes the sum to e."""
    e = np.bincount(owner)[owner] ** -0.5
    columns = np.zeros((len(owner), k))
    values, gap = np.full((graphs, k), np.nan), np.full(graphs, np.inf)
    for members, nodes, entries in blocks(operator.symmetric, owner) if k else ():
        start = e[nodes] * operator.similarity[nodes]
        length = np.linalg.norm(start, axis=1, keepdims=True)
        if isinstance(entries, np.ndarray):
            spectra, vectors = np.linalg.eigh(entries)
            choice = choose(spectra, np.einsum("gn,gnm->gm", start / length, vectors), k, tolerance)
            found = vectors @ choice.mixture
        else:
            found, choice = lanczos(entries, (start / length)[0], k, tolerance)
        columns[nodes] = found * (length / operator.similarity[nodes])[..., None]
        values[members], gap[members] = choice.values, choice.gap
    return np.column_stack([columns, e - columns.sum(axis=1)]), values, gap


def choose(spectra: Floats, overlaps: Floats, k: int, tolerance: float) -> Choice:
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
    return Choice(member * overlaps[..., None], values, gap)


def lanczos(
    matrix: sparse.csr_array, start: Floats, k: int, tolerance: float
) -> tuple[Floats, Choice]:
    """The columns of one large graph, in memory that does not grow with the number of steps.

    Lanczos' recurrence from the start vector sees one direction of each eigenspace: the one that
    is wanted. It runs without reorthogonalisation. Rounding then makes copies of an eigenvalue
    that has converged, but the copies share its weight, and `choose` adds them up again. The
    vectors are not kept: a second run of the recurrence mixes them.
    """
    diagonal, beside, check_at, radius = [], [], 16, 0.0
    for steps, (_, alpha, beta) in enumerate(_recurrence(matrix, start), 1):
        diagonal.append(alpha)
        beside.append(beta)
        radius = max(radius, abs(alpha), beta)
        exhausted = beta <= 1e-13 * radius
        if steps < check_at and not exhausted:
            continue
        ritz, vectors = _tridiagonal(np.array(diagonal), np.array(beside[:-1]))
        choice = choose(ritz[None], vectors[:1], k, tolerance)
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
    recipe, columns = vectors @ choice.mixture[0], np.zeros((k, len(start)))
    again = (vector for vector, _, _ in _recurrence(matrix, start))
    for part in np.array_split(recipe, -(-len(recipe) // 8)):
        columns += part.T @ np.array(list(itertools.islice(again, len(part))))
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


def _tridiagonal(diagonal: Floats, beside: Floats) -> tuple[Floats, Floats]:
    try:
        return linalg.eigh_tridiagonal(diagonal, beside)
    except linalg.LinAlgError:  # LAPACK's fast method can fail on the tight clusters of copies.
        return np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))


def _converged(ritz: Floats, vectors: Floats, beta: float, choice: Choice, slack: float) -> bool:
    """Whether each column is an eigenvector, and neither end of the rest can still pass them."""
    mixture = choice.mixture[0]
    residuals = beta * np.abs(vectors[-1] @ mixture)
    if (residuals > slack * np.linalg.norm(mixture, axis=0)).any():
        return False
    rest = np.flatnonzero(~mixture.any(axis=1) & (np.abs(vectors[0]) >= NEGLIGIBLE))
    ends = rest[[0, -1]] if len(rest) else rest
    reach = np.abs(ritz[ends]) + beta * np.abs(vectors[-1, ends])
    return bool((reach <= np.abs(choice.values).min() + 2 * slack).all())
