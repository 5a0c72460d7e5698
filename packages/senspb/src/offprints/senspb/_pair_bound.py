"""An upper bound on how far two rows' margins can be apart, tree by tree."""

import numpy as np

from ._forest import Array
from ._grid import Grid
from ._search import compiled

_TRACKED = 62  # Points that have a bit of their own. All later ones share the next.


@compiled
def pair_bound(
    grid: Grid, weights: Array, least: Array, free: Array, first: int, last: int
) -> float:
    """The sum over some trees of the largest v1 - v2 for leaves whose boxes meet outside `free`.

    Args:
        grid: The trees.
        weights: Each leaf's v.
        least: The smallest v under each node.
        free: For each variable, whether the rows may differ in it.
        first: The first tree.
        last: The one after the last.
    """
    # The box of the first leaf: for each variable its intervals, and its points as bits.
    starts, ends, points = (
        np.zeros_like(grid.intervals),
        grid.intervals.copy(),
        np.full(len(free), -1),
    )
    parent, stack = np.zeros_like(grid.left), np.zeros(grid.depth.max() + 2, dtype=np.int32)
    total = 0.0
    for tree in range(first, last):
        root, best, has_free = grid.roots[tree], 0.0, False
        for node in range(root, grid.roots[tree + 1]):
            if grid.variable[node] >= 0:
                parent[grid.left[node]] = parent[grid.right[node]] = node
                has_free |= free[grid.variable[node]]
        for leaf in range(root, grid.roots[tree + 1] if has_free else root):
            if grid.variable[leaf] >= 0 or weights[leaf] - least[root] <= best:
                continue
            node = leaf
            while node != root:
                is_left, node = grid.left[parent[node]] == node, parent[node]
                own = grid.variable[node]
                if not free[own]:
                    points[own] &= _points_going(grid, node, is_left)
                    if is_left:
                        ends[own] = min(ends[own], grid.cut[node])
                    else:
                        starts[own] = max(starts[own], grid.cut[node])
            stack[0], height = root, 1
            while height:
                height -= 1
                node = stack[height]
                if weights[leaf] - least[node] <= best:
                    continue
                own = grid.variable[node]
                if own < 0:
                    best = weights[leaf] - weights[node]
                    continue
                cut = grid.cut[node]
                if starts[own] < min(cut, ends[own]) or points[own] & _points_going(
                    grid, node, True
                ):
                    stack[height], height = grid.left[node], height + 1
                if max(cut, starts[own]) < ends[own] or points[own] & _points_going(
                    grid, node, False
                ):
                    stack[height], height = grid.right[node], height + 1
            node = leaf
            while node != root:
                node = parent[node]
                own = grid.variable[node]
                starts[own], ends[own], points[own] = 0, grid.intervals[own], -1
        total += best
    return total


@compiled
def _points_going(grid: Grid, node: int, left: bool) -> int:
    variable, bits = grid.variable[node], 0
    for point in range(grid.cells[variable] - grid.intervals[variable]):
        if grid.table[grid.offset[node] + point] == left:
            bits |= 1 << min(point, _TRACKED)
    return bits
