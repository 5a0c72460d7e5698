"""Find a graph's short paths and rings, and fit weights of at least zero to them.

A copy of a motif is a set of edges, whatever other edges join its nodes. So adding an edge never
takes a copy away.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special

from offprints.shared.errors import InputError

Edge = tuple[int, int]
LONGEST_PATH, LONGEST_RING = 3, 8  # In edges.
_MOST_WALKS = 10**6  # A molecule takes a few hundred.


class Shape(NamedTuple):
    """A path or a ring. Its `types` are those of a node, an edge, a node, and so on."""

    is_ring: bool
    types: tuple[int, ...]


def find_copies(nodes: Sequence[int], edges: Mapping[Edge, int]) -> dict[Shape, list[list[Edge]]]:
    """The copies of each path and ring, from the type of each node and of each edge u < v."""
    neighbours = defaultdict(list)
    for (u, v), kind in edges.items():
        neighbours[u].append((v, kind))
        neighbours[v].append((u, kind))
    copies = defaultdict(list)
    core = _two_core(neighbours)
    # A ring is found once: from its smallest node, towards the smaller neighbour.
    walks: list[tuple[tuple[int, ...], tuple[int, ...], bool]] = [
        ((node,), (nodes[node],), node in core) for node in neighbours
    ]
    for _ in range(_MOST_WALKS):
        if not walks:
            return copies
        walk, types, may_close = walks.pop()
        first, last, size = walk[0], walk[-1], len(walk)
        if size <= LONGEST_PATH + 1 and first < last:
            copies[Shape(is_ring=False, types=min(types, types[::-1]))].append(_edges_along(walk))
        if size > LONGEST_PATH and not may_close:
            continue
        for node, kind in neighbours[last]:
            if node not in walk:
                may_still_close = may_close and node > first and node in core
                if size <= LONGEST_PATH or (may_still_close and size < LONGEST_RING):
                    walks.append(((*walk, node), (*types, kind, nodes[node]), may_still_close))
            elif node == first and may_close and size > 2 and walk[1] < last:
                copies[_ring((*types, kind))].append(_edges_along((*walk, node)))
    raise InputError(
        f"A graph of {len(nodes):,} nodes and {len(edges):,} edges has over {_MOST_WALKS:,} short "
        "paths. Motifs suit sparse graphs, such as molecules: use `VotingClassifier` for this one."
    )


def _two_core(neighbours: Mapping[int, list[tuple[int, int]]]) -> set[int]:
    """The nodes that are left when leaves are cut off until there are none. It holds every ring."""
    degrees = {node: len(others) for node, others in neighbours.items()}
    leaves = [node for node, degree in degrees.items() if degree == 1]
    while leaves:
        for node, _ in neighbours[leaves.pop()]:
            degrees[node] -= 1
            if degrees[node] == 1:
                leaves.append(node)
    return {node for node, degree in degrees.items() if degree > 1}


def _edges_along(walk: Sequence[int]) -> list[Edge]:
    return [(u, v) if u < v else (v, u) for u, v in pairwise(walk)]


@lru_cache(maxsize=4096)
def _ring(types: tuple[int, ...]) -> Shape:
    """The same shape, from whichever node and in whichever direction the ring was read."""
    readings = types, (types[0], *types[:0:-1])
    turns = (way[n:] + way[:n] for way in readings for n in range(0, len(types), 2))
    return Shape(is_ring=True, types=min(turns))


def fit_weights(
    present: sparse.csr_array,
    labels: NDArray[np.integer],
    shares: NDArray[np.floating],
    penalty: float,
) -> tuple[NDArray[np.floating], float]:
    r"""Sparse logistic regression, with weights $w \ge 0$ and a threshold $t \ge 0$.

    $$ \min_{w, t} \sum_i s_i \, \ell(y_i, \, w^\top p_i - t) + \lambda \sum_m w_m $$

    Args:
        present: The $p_i$, shape `(graphs, motifs)`: 1 where a graph has a motif.
        labels: The $y_i$, 0 or 1.
        shares: The $s_i$, which sum to 1.
        penalty: $\lambda$.
    """

    def loss(values: NDArray[np.floating]) -> tuple[float, NDArray[np.floating]]:
        weights, threshold = values[:-1], values[-1]
        logits = present @ weights - threshold
        errors = shares * (special.expit(logits) - labels)
        total = shares @ (np.logaddexp(0, logits) - labels * logits) + penalty * weights.sum()
        return total, np.append(errors @ present + penalty, -errors.sum())

    start, bounds = np.zeros(present.shape[1] + 1), optimize.Bounds(0, np.inf)
    values = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    return values[:-1], float(values[-1])
