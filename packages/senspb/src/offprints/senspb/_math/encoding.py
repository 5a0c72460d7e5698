"""A goal as a pseudo-Boolean formula: the paper's encoding, and the strengthened one.

Leaves are multiplied by the precision α and rounded outwards. So if the formula has no solution,
no pair exists; a solution may miss the gap by (trees + 1) / α, and must be replayed.
"""

import math
from typing import Literal

import numpy as np

from .forest import Array
from .formula import TRUE, Formula
from .grid import Grid
from .question import Goal

# "losses" and "leaves" are two ways to write the strengthened encoding's sums.
Form = Literal["paper", "losses", "leaves"]


class Encoding:
    """The formula, and how to read a solution of it.

    Args:
        grid: The trees.
        goal: What the rows must do. A distance of -inf says nothing about their difference.
        free: For each variable, whether the rows may differ in it.
        form: Which encoding.
        precision: α.
        base: The base margins, which the paper's encoding adds to the leaves of the first tree.
    """

    def __init__(
        self, grid: Grid, goal: Goal, free: Array, form: Form, precision: int, base: Array
    ) -> None:
        self.formula, self._grid, self._precision = Formula(), grid, precision
        self._splits = np.flatnonzero(grid.variable >= 0)
        self._leaves = np.flatnonzero(grid.variable < 0)
        self._is_free_split = np.append(free, False)[grid.variable]
        # Only nodes below a split on a free variable need a Boolean for each row. Any other is
        # reached by both rows or by neither.
        self._copied = np.full(len(grid.variable), form == "paper")
        for level in grid.levels():
            below = self._copied[level] | self._is_free_split[level]
            self._copied[grid.left[level]] = self._copied[grid.right[level]] = below
        self._add_orders(free)
        self._add_nodes(with_exactly_one=form == "leaves")
        for row, side in enumerate(() if goal.is_joint else goal.sides):
            for direction, bound in zip(side.matrix, side.relaxed, strict=True):
                weights = grid.value @ direction
                if form == "paper":
                    self._add_plain_sum(row, weights, bound, base @ direction)
                else:
                    self._add_sum(row, self._rounded(weights), bound, as_losses=form == "losses")
        if form != "paper" and goal.distance > -math.inf:
            self._add_difference(grid.value @ goal.direction, goal.distance, form == "losses")

    def pair(self, truth: Array) -> Array:
        """The cells of both rows, from the truth of each Boolean."""
        cells = [[(~truth[order[1:-1]]).sum() for order in row] for row in self._before]
        return np.array(cells, dtype=np.int32)

    def other_leaves(self, truth: Array) -> list[int]:
        """The clause that forbids this solution's combination of leaves."""
        reached = np.unique(self._nodes[:, self._leaves])
        return (-reached[truth[reached]]).tolist()

    def _add_orders(self, free: Array) -> None:
        """The order encoding: `_before[row][variable][k]` says that the row's cell is below k."""
        self._before: tuple[list[Array], list[Array]] = [], []
        for cells, is_free, is_used in zip(
            self._grid.cells, free, self._grid.is_used(), strict=True
        ):
            for row in self._before:
                if row is self._before[0] or is_free:
                    inner = self.formula.new(cells - 1 if is_used else 0)
                    self.formula.add_clauses(-inner[:-1], inner[1:])
                row.append(np.concatenate([[-TRUE], inner, [TRUE]]))

    def _guards(self, row: int, nodes: Array) -> list[int]:
        """For each node, a literal that is true if the row goes left there."""
        grid, known, literals = self._grid, {}, []
        fields = (field[nodes].tolist() for field in (grid.variable, grid.cut, grid.offset))
        tests = zip(*fields, strict=True)
        points = (grid.cells - grid.intervals).tolist()
        for variable, cut, offset in tests:
            flags = grid.table[offset : offset + points[variable]]
            if (key := (variable, cut, flags.tobytes())) not in known:
                goes_left = np.append(np.arange(grid.intervals[variable]) < cut, flags)
                known[key] = self._guard(self._before[row][variable], goes_left)
            literals.append(known[key])
        return literals

    def _guard(self, before: Array, goes_left: Array) -> int:
        """A literal that is true exactly in the cells that go left."""
        changes = np.flatnonzero(np.diff(goes_left)) + 1
        if len(changes) == 1:
            return before[changes[0]] * (1 if goes_left[0] else -1)
        (guard,), starts = self.formula.new(1), np.append(0, changes)
        ends = np.append(changes, len(goes_left))  # Each run of cells decides the guard.
        self.formula.add_clauses(
            before[starts], -before[ends], np.where(goes_left[starts], guard, -guard)
        )
        return guard

    def _add_nodes(self, *, with_exactly_one: bool) -> None:
        """`_nodes[row, node]` is true if the row reaches the node."""
        grid, formula, size = self._grid, self.formula, len(self._grid.variable)
        self._nodes, self._left = np.full((2, size), TRUE), np.zeros((2, size), dtype=np.int64)
        inner, free_splits = grid.depth > 0, np.flatnonzero(self._is_free_split)
        self._nodes[:, inner] = formula.new(inner.sum())
        self._nodes[1, inner & self._copied] = formula.new((inner & self._copied).sum())
        self._left[:, self._splits] = self._guards(0, self._splits)
        self._left[1, free_splits] = self._guards(1, free_splits)
        for row, at in enumerate(
            (self._splits, self._splits[self._copied[grid.left[self._splits]]])
        ):
            parent, guard = self._nodes[row, at], self._left[row, at]
            yes, no = self._nodes[row, grid.left[at]], self._nodes[row, grid.right[at]]
            for child, condition in ((yes, guard), (no, -guard)):
                formula.add_clauses(-child, condition)
                if not with_exactly_one:
                    formula.add_clauses(-child, parent)
                    formula.add_clauses(child, -parent, -condition)
            if with_exactly_one:
                formula.exactly_one += np.stack([-parent, yes, no], axis=1).tolist()
            else:
                formula.add_clauses(-parent, yes, no)

    def _rounded(self, weights: Array) -> Array:
        return np.ceil(weights * self._precision).astype(np.int64)

    def _add_plain_sum(self, row: int, weights: Array, bound: float, base: float) -> None:
        """The paper's: in each tree, one indicator for all leaves with the same rounded weight."""
        grid, formula, literals, values = self._grid, self.formula, [], []
        weights = self._rounded(weights + base * (np.arange(len(weights)) < grid.roots[1]))
        for leaves in np.split(self._leaves, np.searchsorted(self._leaves, grid.roots[1:-1])):
            distinct, places = np.unique(weights[leaves], return_inverse=True)
            indicators = formula.new(len(distinct))
            formula.add_clauses(-self._nodes[row, leaves], indicators[places])
            formula.exactly_one.append(indicators.tolist())
            literals.append(indicators)
            values.append(distinct)
        limit = math.floor((bound + base) * self._precision)
        formula.require(np.concatenate(literals), np.concatenate(values), limit)

    def _add_sum(self, row: int, weights: Array, bound: float, *, as_losses: bool) -> None:
        """A row's constraint on its sum of leaves, in the strengthened encoding."""
        limit = math.ceil(bound * self._precision)
        if as_losses:
            best = self._grid.best(weights)
            self.formula.require(self._nodes[row], self._steps(best), limit)
        else:
            self.formula.require(self._nodes[row, self._leaves], weights[self._leaves], limit)

    def _steps(self, best: Array) -> Array:
        """How much reaching each node lowers the best leaf that is still possible: 0 or less.

        Along a path these add up to the leaf's weight, and a loss counts as soon as a path begins.
        """
        steps = best.copy()
        for children in (self._grid.left, self._grid.right):
            steps[children[self._splits]] -= best[self._splits]
        return steps

    def _add_difference(self, weights: Array, distance: float, as_losses: bool) -> None:
        """Both rows' constraints added up. The leaves that they share cancel."""
        grid, copied = self._grid, self._copied
        separate = np.stack([self._rounded(weights), self._rounded(-weights)])
        shared = np.zeros(len(weights), dtype=np.int64)
        if as_losses:
            bests = [grid.best(row) for row in separate]
            for level in reversed(grid.levels()):
                below = np.maximum(shared[grid.left[level]], shared[grid.right[level]])
                shared[level] = np.where(
                    self._is_free_split[level], bests[0][level] + bests[1][level], below
                )
            separate, shared = np.stack([self._steps(best) for best in bests]), self._steps(shared)
        literals = np.concatenate([*self._nodes[:, copied], self._nodes[0, ~copied]])
        weights = np.concatenate([*separate[:, copied], shared[~copied]])
        limit = math.ceil(distance * self._precision)
        self.formula.objective = self.formula.require(literals, weights, limit)
        if distance * self._precision <= len(grid.roots):
            self._add_divergence()

    def _add_divergence(self) -> None:
        """The rows must diverge at a split. At a tiny gap, rounding would let them be equal."""
        free_splits = np.flatnonzero(self._is_free_split)
        parts, (first, second) = self.formula.new(len(free_splits)), self._left[:, free_splits]
        for reached in self._nodes[:, free_splits]:
            self.formula.add_clauses(-parts, reached)
        self.formula.add_clauses(-parts, first, second)
        self.formula.add_clauses(-parts, -first, -second)
        self.formula.clauses.append([-TRUE, *parts.tolist()])
