"""The forest over a discrete domain, in which an input is one cell of each variable.

A variable is a feature or a one-hot group. A cell is a set of its values that no split separates.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .forest import Array, Forest, renumber_nodes


class Grid(NamedTuple):
    """The trees as plain arrays, which Numba can take. A child comes after its parent.

    Attributes:
        variable: What each node tests, or -1 at a leaf.
        cut: The intervals before this one go left.
        offset: Where a node's flags begin in `table`.
        table: For each node and point of its variable, whether it goes left.
        left: Each node's left child.
        right: Its right child.
        depth: Each node's depth.
        roots: Each tree's first node, and last the number of nodes.
        value: The leaves: `(nodes, outputs)`.
        intervals: The number of intervals of each variable.
        cells: Its number of cells: the intervals, and then points such as NaN or a category.
        variable_roots: The roots of the trees that test each variable, end to end.
        variable_starts: Where each variable's part of those begins, and last their number.
    """

    variable: Array
    cut: Array
    offset: Array
    table: Array
    left: Array
    right: Array
    depth: Array
    roots: Array
    value: Array
    intervals: Array
    cells: Array
    variable_roots: Array
    variable_starts: Array

    def levels(self) -> list[Array]:
        """The splits at each depth, from the roots down."""
        splits = np.flatnonzero(self.variable >= 0)
        order = splits[self.depth[splits].argsort(kind="stable")]
        return np.split(order, np.flatnonzero(np.diff(self.depth[order])) + 1)

    def best(self, weights: Array) -> Array:
        """The largest weight of a leaf under each node."""
        best = weights.copy()
        for level in reversed(self.levels()):
            best[level] = np.maximum(best[self.left[level]], best[self.right[level]])
        return best

    def is_used(self) -> Array:
        """For each variable, whether any tree tests it."""
        return np.diff(self.variable_starts) > 0


def make_grid(forest: Forest, variables: Sequence[Any]) -> Grid:
    """Restate each split over cells, and remove those that send the whole domain one way."""
    nodes, size = forest.nodes, len(forest.nodes.feature)
    variable, cut, offset = np.full(size, -1), np.zeros(size, int), np.zeros(size, int)
    target, tables, filled = np.arange(size), [np.zeros(0, dtype=bool)], 0
    for number, domain in enumerate(variables):
        for place, column in enumerate(domain.columns):
            at = forest.splits_by_column[column]
            variable[at], cut[at] = number, np.searchsorted(domain.low, nodes.cut[at])
            table = forest.goes_left(
                *np.broadcast_arrays(at[:, None], forest.cast(domain.points[:, place]))
            )
            offset[at] = filled + len(domain.points) * np.arange(len(at))
            tables.append(table.ravel())
            filled += table.size
            lefts = cut[at] + table.sum(axis=1)
            target[at] = np.select(
                [lefts == 0, lefts == len(domain)], [nodes.right[at], nodes.left[at]], at
            )
    while (target != target[target]).any():
        target = target[target]
    order, left, right, roots, depth = renumber_nodes(
        variable >= 0, target[nodes.left], target[nodes.right], target[forest.roots]
    )
    variable, ends = variable[order], np.append(roots, len(order))
    uses = np.unique((variable * len(order) + roots.repeat(np.diff(ends)))[variable >= 0])
    used, variable_roots = np.divmod(uses, len(order))
    indices = {
        "variable": variable,
        "cut": cut[order],
        "left": left,
        "right": right,
        "depth": depth,
        "roots": ends,
        "intervals": [len(domain.low) for domain in variables],
        "cells": [len(domain) for domain in variables],
        "variable_roots": variable_roots,
        "variable_starts": np.searchsorted(used, np.arange(len(variables) + 1)),
    }
    return Grid(
        **{name: np.ascontiguousarray(array, np.int32) for name, array in indices.items()},
        offset=offset[order].astype(np.int64),
        table=np.concatenate(tables),
        value=nodes.value[order],
    )
