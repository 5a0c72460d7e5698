"""The trees over cells instead of numbers. From here on an input is one cell of each variable."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ._forest import Array, Forest, arrange


class Grid(NamedTuple):
    """Plain arrays, as the compiled search takes them. A child stands after its parent.

    Attributes:
        variable: What each node tests, or -1 at a leaf.
        cut: The intervals before this one go left.
        offset: Where a node's flags begin in `table`.
        table: For each node and point of its variable, whether it goes left.
        left: Each node's child.
        right: Likewise.
        depth: Each node's.
        roots: Each tree's first node, and last the number of nodes.
        value: The leaves: `(nodes, outputs)`.
        intervals: How many each variable has.
        cells: How many intervals and points.
        users: The roots of the trees that test each variable, end to end.
        first_user: Where each variable's begin in `users`, and last their number.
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
    users: Array
    first_user: Array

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
        return np.diff(self.first_user) > 0


def make_grid(forest: Forest, variables: Sequence[Any]) -> Grid:
    """Translate each split, and take out those that send the whole domain one way."""
    nodes, size = forest.nodes, len(forest.nodes.feature)
    variable, cut, offset = np.full(size, -1), np.zeros(size, int), np.zeros(size, int)
    target, tables, filled = np.arange(size), [np.zeros(0, dtype=bool)], 0
    for number, own in enumerate(variables):
        for place, column in enumerate(own.columns):
            at = forest.splits_by_column[column]
            variable[at], cut[at] = number, np.searchsorted(own.low, nodes.cut[at])
            table = forest.goes_left(
                *np.broadcast_arrays(at[:, None], forest.cast(own.points[:, place]))
            )
            offset[at] = filled + len(own.points) * np.arange(len(at))
            tables.append(table.ravel())
            filled += table.size
            lefts = cut[at] + table.sum(axis=1)
            target[at] = np.select(
                [lefts == 0, lefts == len(own)], [nodes.right[at], nodes.left[at]], at
            )
    while (target != target[target]).any():
        target = target[target]
    order, left, right, roots, depth = arrange(
        variable >= 0, target[nodes.left], target[nodes.right], target[forest.roots]
    )
    variable, ends = variable[order], np.append(roots, len(order))
    uses = np.unique((variable * len(order) + roots.repeat(np.diff(ends)))[variable >= 0])
    used, users = np.divmod(uses, len(order))
    indices = {
        "variable": variable,
        "cut": cut[order],
        "left": left,
        "right": right,
        "depth": depth,
        "roots": ends,
        "intervals": [len(own.low) for own in variables],
        "cells": [len(own) for own in variables],
        "users": users,
        "first_user": np.searchsorted(used, np.arange(len(variables) + 1)),
    }
    return Grid(
        **{name: np.ascontiguousarray(own, dtype=np.int32) for name, own in indices.items()},
        offset=offset[order].astype(np.int64),
        table=np.concatenate(tables),
        value=nodes.value[order],
    )
