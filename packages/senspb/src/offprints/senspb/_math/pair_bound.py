"""An upper bound on how far two rows' margins can be apart, tree by tree."""

import numpy as np
from numba.extending import register_jitable

from .forest import Array
from .grid import Grid

_TRACKED = 62  # Points that have a bit of their own. All later ones share the next.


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
    starts, ends = np.zeros_like(grid.intervals), grid.intervals.copy()
    points = np.full(len(free), -1)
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
                variable = grid.variable[node]
                if not free[variable]:
                    points[variable] &= _points_going(grid, node, is_left)
                    if is_left:
                        ends[variable] = min(ends[variable], grid.cut[node])
                    else:
                        starts[variable] = max(starts[variable], grid.cut[node])
            stack[0], height = root, 1
            while height:
                height -= 1
                node = stack[height]
                if weights[leaf] - least[node] <= best:
                    continue
                variable = grid.variable[node]
                if variable < 0:
                    best = weights[leaf] - weights[node]
                    continue
                cut = grid.cut[node]
                if starts[variable] < min(cut, ends[variable]) or points[variable] & _points_going(
                    grid, node, True
                ):
                    stack[height], height = grid.left[node], height + 1
                if max(cut, starts[variable]) < ends[variable] or points[variable] & _points_going(
                    grid, node, False
                ):
                    stack[height], height = grid.right[node], height + 1
            node = leaf
            while node != root:
                node = parent[node]
                variable = grid.variable[node]
                starts[variable], ends[variable], points[variable] = 0, grid.intervals[variable], -1
        total += best
    return total


@register_jitable
def _points_going(grid: Grid, node: int, left: bool) -> int:
    """A bit mask of the points of a node's variable that go to one side."""
    variable, bits = grid.variable[node], 0
    for point in range(grid.cells[variable] - grid.intervals[variable]):
        if grid.table[grid.offset[node] + point] == left:
            bits |= 1 << min(point, _TRACKED)
    return bits
