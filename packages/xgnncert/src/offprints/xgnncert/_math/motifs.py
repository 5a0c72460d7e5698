"""Find a graph's short paths and rings, and fit weights of at least zero to them.

A copy of a motif is a set of edges, whatever other edges join its nodes. So adding an edge never
takes a copy away.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special

from offprints.shared.errors import InputError

Edge = tuple[int, int]
Walk = tuple[int, ...]  # Its nodes.
Types = tuple[int, ...]  # Those of a node, an edge, a node, and so on.
Steps = dict[int, dict[int, Types]]  # The types that going from a node to a neighbour adds.
LONGEST_PATH, LONGEST_RING = 3, 8  # In edges.
_MOST_WALKS = 10**6  # A molecule takes a few hundred.


class Shape(NamedTuple):
    """A path or a ring, with the smallest of the ways to read its types."""

    is_ring: bool
    types: Types


def count_copies(nodes: Sequence[int], edges: dict[Edge, int]) -> Counter[Shape]:
    """How often each path and ring occurs, from the type of each node and of each edge u < v."""
    steps = _steps(nodes, edges)
    return Counter(shape for shape, _ in _paths(nodes, steps) + _rings(nodes, steps))


def find_copies(
    nodes: Sequence[int], edges: dict[Edge, int], shapes: frozenset[Shape]
) -> dict[Shape, list[list[Edge]]]:
    """The copies of these shapes, with a search that follows no others."""
    steps, (of_paths, of_rings) = _steps(nodes, edges), _prefixes(shapes)
    paths = _paths(nodes, steps, of_paths) if of_paths else []
    rings = _rings(nodes, steps, of_rings) if of_rings else []
    copies = {shape: [] for shape in shapes}
    for shape, walk in paths + rings:
        if shape in shapes:
            copies[shape].append([(u, v) if u < v else (v, u) for u, v in pairwise(walk)])
    return copies


def _steps(nodes: Sequence[int], edges: dict[Edge, int]) -> Steps:
    """The order here is that of the copies, so it decides between equally good explanations."""
    steps = {node: {} for node in reversed(dict.fromkeys(chain.from_iterable(edges)))}
    for (u, v), kind in reversed(edges.items()):
        steps[u][v], steps[v][u] = (kind, nodes[v]), (kind, nodes[u])
    return steps


def _paths(
    nodes: Sequence[int], steps: Steps, prefixes: set[Types] | None = None
) -> list[tuple[Shape, Walk]]:
    """Each path once, from its smaller end."""
    walks = _walks(nodes, steps, steps.keys(), prefixes, for_rings=False)
    return [(_shape(types), walk) for walk, types in walks if walk[0] < walk[-1]]


def _rings(
    nodes: Sequence[int], steps: Steps, prefixes: set[Types] | None = None
) -> list[tuple[Shape, Walk]]:
    """Each ring once: from its smallest node, towards the smaller of its two neighbours."""
    core = _two_core(steps)
    starts = [node for node, neighbours in core.items() if sorted(neighbours)[-2] > node]
    return [
        (_shape((*types, closing[0])), (*walk, walk[0]))
        for walk, types in _walks(nodes, core, starts, prefixes, for_rings=True)
        if walk[1] < walk[-1] and (closing := core[walk[-1]].get(walk[0]))
    ]


def _walks(
    nodes: Sequence[int],
    steps: Steps,
    starts: Iterable[int],
    prefixes: set[Types] | None,
    *,
    for_rings: bool,
) -> list[tuple[Walk, Types]]:
    """The short walks that repeat no node, with their types, by length.

    With `prefixes`, only those whose types are among them. For rings, only those that start at
    their smallest node.
    """
    found, walks = [], [((node,), (nodes[node],)) for node in starts]
    for _ in range(LONGEST_RING - 1 if for_rings else LONGEST_PATH):
        longer = (
            ((*walk, node), types + step)
            for walk, types in walks
            for node, step in steps[walk[-1]].items()
            if node not in walk and (not for_rings or node > walk[0])
            if prefixes is None or types + step in prefixes
        )
        found += (walks := list(islice(longer, _MOST_WALKS + 1 - len(found))))
        if len(found) > _MOST_WALKS:
            raise InputError(
                f"A graph of {len(nodes):,} nodes has over {_MOST_WALKS:,} short paths. Motifs "
                "suit sparse graphs, such as molecules: use `VotingClassifier` for this one."
            )
    return found


def _two_core(steps: Steps) -> Steps:
    """What is left when leaves are cut off until there are none. It holds every ring."""
    core = {node: neighbours.copy() for node, neighbours in steps.items()}
    leaves = [node for node, neighbours in core.items() if len(neighbours) == 1]
    while leaves:
        for node in core.pop(leaf := leaves.pop()):
            del core[node][leaf]
            if len(core[node]) == 1:
                leaves.append(node)
    return core


@lru_cache(maxsize=64)
def _prefixes(shapes: frozenset[Shape]) -> tuple[set[Types], set[Types]]:
    """How the types of a walk along one of the shapes can begin: for paths, and for rings."""
    of_paths, of_rings = set(), set()
    for shape in shapes:
        prefixes = of_rings if shape.is_ring else of_paths
        for types in _readings(shape.types):
            prefixes.update(types[:size] for size in range(3, len(types) + 1, 2))
    return of_paths, of_rings


@lru_cache(maxsize=2**14)
def _shape(types: Types) -> Shape:
    """The same shape, however it was read."""
    return Shape(is_ring=len(types) % 2 == 0, types=min(_readings(types)))


def _readings(types: Types) -> list[Types]:
    """A path from both ends, or a ring from each node in both directions."""
    if len(types) % 2:  # A path ends with a node, and a ring with an edge.
        return [types, types[::-1]]
    ways = types, (types[0], *types[:0:-1])
    return [way[n:] + way[:n] for way in ways for n in range(0, len(types), 2)]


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
