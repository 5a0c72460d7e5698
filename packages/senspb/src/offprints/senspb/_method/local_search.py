"""Local search for a pair, compiled by Numba.

A row's slack is how far its sum of leaves is past a bound, and its score is its smallest slack.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from .._math.forest import Array
from .._math.grid import Grid

# Each sweep's penalty on the difference of the rows' scores. At 1 it maximises the lower score.
_BALANCES = (0.1, 0.3, 0.6, 1.0, 1.0)
_FULL_RESTARTS = 0.3  # The share of the restarts that draw every variable anew.
_REDRAWN = 0.25  # The share of the variables that the other restarts draw anew.

compiled = njit(cache=True, nogil=True)


class Objective(NamedTuple):
    """Each row's leaf weights, `(2, nodes, constraints)`, and the bounds on their sums."""

    weights: Array
    bounds: Array


@njit(cache=True, nogil=True, inline="always")
def _child(grid: Grid, node: Any, cell: Any) -> Any:
    beyond = cell - grid.intervals[grid.variable[node]]
    is_left = cell < grid.cut[node] if beyond < 0 else grid.table[grid.offset[node] + beyond]
    return grid.left[node] if is_left else grid.right[node]


@compiled
def _add_leaves(grid: Grid, roots: Array, row: Array, weights: Array, sums: Array) -> None:
    for node in roots:
        while grid.variable[node] >= 0:
            node = _child(grid, node, row[grid.variable[node]])
        for k in range(len(sums)):
            sums[k] += weights[node, k]


@compiled
def slacks_of(grid: Grid, objective: Objective, pair: Array) -> Array:
    """How far each row is past each of its bounds."""
    slacks = -objective.bounds
    for side in range(2):
        _add_leaves(grid, grid.roots[:-1], pair[side], objective.weights[side], slacks[side])
    return slacks


@compiled
def _profile(
    grid: Grid, variable: int, row: Array, weights: Array, slacks: Array, out: Array, stack: Array
) -> None:
    """A row's slacks for every cell of one variable, from one walk of each tree that tests it."""
    intervals, cells, width = grid.intervals[variable], grid.cells[variable], len(slacks)
    roots = grid.variable_roots[grid.variable_starts[variable] : grid.variable_starts[variable + 1]]
    out[: cells + 1] = 0
    for root in roots[: len(roots) if intervals > 0 else 0]:
        node, start, end, height = root, 0, intervals, 0
        while True:
            if grid.variable[node] == variable:
                cut = grid.cut[node]
                if start < cut < end:
                    stack[height, 0] = grid.right[node]
                    stack[height, 1], stack[height, 2] = cut, end
                    height, end = height + 1, cut
                node = grid.left[node] if start < cut else grid.right[node]
            elif grid.variable[node] >= 0:
                node = _child(grid, node, row[grid.variable[node]])
            else:
                for k in range(width):  # Differences, which are summed up below.
                    out[start, k] += weights[node, k]
                    out[end, k] -= weights[node, k]
                height -= 1
                if height < 0:
                    break
                node, start, end = stack[height, 0], stack[height, 1], stack[height, 2]
    for cell in range(1, intervals + 1):
        for k in range(width):
            out[cell, k] = out[cell, k] + out[cell - 1, k] if cell < intervals else 0.0
    current = row[variable]
    for cell in range(intervals, cells):
        row[variable] = cell
        _add_leaves(grid, roots, row, weights, out[cell])
    row[variable] = current
    for k in range(width):
        rest = slacks[k] - out[current, k]
        for cell in range(cells):
            out[cell, k] += rest


@compiled
def _best_cell(profiles: Array, cells: int, first: int, second: int, balance: float) -> int:
    """The cell that is best for two rows, or for one row given twice. Ties break at random."""
    best, best_merit, ties = 0, -np.inf, 0
    for cell in range(cells):
        one = other = np.inf
        for k in range(profiles.shape[2]):
            one, other = min(one, profiles[first, cell, k]), min(other, profiles[second, cell, k])
        merit = one + other - balance * abs(one - other)
        if merit > best_merit + 1e-12:
            best, best_merit, ties = cell, merit, 1
        elif merit >= best_merit - 1e-12:
            ties += 1
            best = cell if np.random.random() * ties < 1 else best
    return best


@compiled
def _move(
    grid: Grid,
    objective: Objective,
    variable: int,
    is_free: bool,
    balance: float,
    pair: Array,
    slacks: Array,
    scratch: tuple[Array, Array],
) -> None:
    """Give a variable its best cell: each row its own if it is free, or else one for both."""
    (profiles, stack), cells = scratch, grid.cells[variable]
    for side in range(2):
        _profile(
            grid, variable, pair[side], objective.weights[side], slacks[side], profiles[side], stack
        )
    shared = -1 if is_free else _best_cell(profiles, cells, 0, 1, balance)
    for side in range(2):
        cell = _best_cell(profiles, cells, side, side, 0.0) if is_free else shared
        pair[side, variable] = cell
        for k in range(slacks.shape[1]):
            slacks[side, k] = profiles[side, cell, k]


@compiled
def _scratch(grid: Grid, objective: Objective) -> tuple[Array, Array]:
    profiles = np.zeros((2, grid.cells.max() + 1, objective.bounds.shape[1]))
    return profiles, np.zeros((grid.depth.max() + 1, 3), dtype=np.int32)


@compiled
def hill_climb(
    grid: Grid, objective: Objective, free: Array, used: Array, best: Array, steps: int, seed: int
) -> float:
    """Improve the pair `best` in place until both rows pass, and return its lower score.

    Args:
        grid: The trees.
        objective: What the rows must do.
        free: For each variable, whether the rows may differ in it.
        used: The variables that any tree tests. It is shuffled.
        best: Cells, shape `(2, variables)`.
        steps: Moves of one variable, at most.
        seed: For Numba's own generator, which is not NumPy's global one.
    """
    np.random.seed(seed)
    pair, scratch, slacks = best.copy(), _scratch(grid, objective), slacks_of(grid, objective, best)
    best_score = slacks.min()
    while len(used):
        for balance in _BALANCES:
            for place in range(len(used)):
                steps -= 1
                if best_score >= 0 or steps < 0:
                    return best_score
                other = place + int(np.random.random() * (len(used) - place))
                used[place], used[other] = used[other], used[place]
                _move(
                    grid, objective, used[place], free[used[place]], balance, pair, slacks, scratch
                )
                if slacks.min() > best_score:
                    best_score = slacks.min()
                    for variable in used:
                        best[0, variable], best[1, variable] = pair[0, variable], pair[1, variable]
        share = 1.0 if np.random.random() < _FULL_RESTARTS else _REDRAWN
        for variable in used:
            is_new = np.random.random() < share
            cell = int(np.random.random() * grid.cells[variable])
            for side in range(2):
                pair[side, variable] = cell if is_new else best[side, variable]
        slacks = slacks_of(grid, objective, pair)
    return best_score


@compiled
def vary_features(grid: Grid, objective: Objective, varied: Array, pairs: Array) -> Array:
    """Move only these variables, in each of many pairs in place, and return each one's score."""
    scratch, scores = _scratch(grid, objective), np.zeros(len(pairs))
    np.random.seed(0)
    for index in range(len(pairs)):
        slacks = slacks_of(grid, objective, pairs[index])
        for _ in range(min(len(varied), 3)):
            for variable in varied:
                _move(grid, objective, variable, True, 0.0, pairs[index], slacks, scratch)
        scores[index] = slacks.min()
    return scores
