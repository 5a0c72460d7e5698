"""Graphs from a user's files, as arrays. Nothing is written there, and no pickle is opened."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Loaded:
    """One graph or several.

    Attributes:
        nodes: Their number.
        edges: Each in both directions, shape `(2, edges)`.
        weights: Each edge's.
        features: Shape `(nodes, features)`.
        labels: Classes from 0, or -1 for none. They are the graphs' if there is an `owner`.
        owner: Each node's graph.
        parts: 0, 1 or 2 for a node of the training, validation or test set, or -1.
    """

    nodes: int
    edges: NDArray[np.int64]
    weights: NDArray[np.float64] | None = None
    features: NDArray[np.float64] | None = None
    labels: NDArray[np.int64] | None = None
    owner: NDArray[np.int64] | None = None
    parts: NDArray[np.int64] | None = None


def both_ways(
    ends: NDArray[np.int64], weights: NDArray[np.float64], where: Callable[[int], str]
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Read rows of two nodes as undirected edges. However often one is listed, it counts once."""
    size = int(ends.max(initial=0)) + 1
    pairs = ends.min(axis=1) * size + ends.max(axis=1)
    _, first, same = np.unique(pairs, return_index=True, return_inverse=True)
    if (clash := weights != weights[first][same]).any():
        row = int(clash.argmax())
        raise InputError(
            f"{where(row)}: this edge weighs {weights[row]:g}, but {weights[first[same[row]]]:g} "
            f"in {where(first[same[row]])}. Edges are undirected: give each one weight."
        )
    listed = np.unique(ends[:, 0] * size + ends[:, 1])
    mirrored = np.isin(ends[:, 1] * size + ends[:, 0], listed)[ends[:, 0] != ends[:, 1]]
    if mirrored.any() and not mirrored.all():
        row = int(np.flatnonzero(ends[:, 0] != ends[:, 1])[mirrored.argmin()])
        logger.warning(
            "%s: this edge runs one way, and others both ways. All are read as undirected.",
            where(row),
        )
    ends, weights = ends[first], weights[first]
    proper = ends[:, 0] != ends[:, 1]
    return np.vstack([ends, ends[proper, ::-1]]).T.copy(), np.append(weights, weights[proper])
