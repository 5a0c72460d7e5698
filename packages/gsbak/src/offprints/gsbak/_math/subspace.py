"""The directions that the fast preset probes, and its estimate of where a model is sensitive."""

from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm
from scipy import linalg

from .goal import Array

_PRIOR = 2  # Each factor is shrunk towards 1 by this many pseudo-counts.


def expected_energy(groups: np.ndarray, energy: Array, seen: np.ndarray) -> Array:
    """Fit each basis vector's squared slope as a product of one factor for each of its groups.

    Args:
        groups: Each vector's colour, patch and frequency, shape `(3, size)`.
        energy: The squared slopes, shape `(size,)`, with a mean of about 1.
        seen: Which of them have been measured.
    """
    members, measured = groups[:, seen], energy[seen]
    factors = [np.ones(group.max() + 1) for group in groups]
    fitted = np.ones_like(measured)
    for _ in range(2):
        for factor, member in zip(factors, members, strict=True):
            fitted /= factor[member]
            ratios = np.bincount(member, measured / fitted, len(factor))
            factor[:] = (ratios + _PRIOR) / (np.bincount(member, minlength=len(factor)) + _PRIOR)
            fitted *= factor[member]
    return np.prod([factor[group] for factor, group in zip(factors, groups, strict=True)], axis=0)


@dataclass(frozen=True)
class Subspace:
    """Orthonormal directions: the `chosen` basis vectors, and then the rows of `others`."""

    chosen: np.ndarray
    others: Array

    @classmethod
    def spanning(cls, chosen: np.ndarray, rows: Array) -> "Subspace":
        """The subspace that holds the chosen basis vectors and the rows."""
        rows = rows.copy()
        rows[:, chosen] = 0
        rows = rows[rows.any(1)]
        if len(rows):
            rows /= norm(rows, axis=1, keepdims=True)
            columns, triangle, _ = linalg.qr(rows.T, mode="economic", pivoting=True)
            rows = columns.T[np.abs(triangle.diagonal()) > 1e-9]
        return cls(chosen, rows)

    def coordinates(self, change: Array) -> Array:
        """From basis coefficients to coordinates in this subspace."""
        return np.concatenate([change[self.chosen], self.others @ change])

    def change(self, coordinates: Array) -> Array:
        """From coordinates in this subspace to basis coefficients."""
        change = coordinates[..., len(self.chosen) :] @ self.others
        change[..., self.chosen] = coordinates[..., : len(self.chosen)]
        return change
