"""Local search for a pair, in the Python that Numba can compile. See `kernels`.

A row's slack is how far its sum of leaves is past a bound, and its score is its smallest slack.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from .._math.forest import Array
from .._math.grid import Grid

# Each sweep's penalty on the difference of the rows' scores. At 1 it maximises the lower score.
_BALANCES = (0.1, 0.3, 0.6, 1.0, 1.0)
_FULL_RESTARTS = 0.3  # The share of the restarts that draw every variable anew.
_REDRAWN = 0.25  # The share of the variables that the other restarts draw anew.


class Objective(NamedTuple):
    """Each row's leaf weights, `(2, nodes, constraints)`, and the bounds on their sums.

    If it `is_joint`, the rows' slacks count together, as for a regressor.
    """

    weights: Array
    bounds: Array
    is_joint: bool = False


@register_jitable
def _random(state: Array) -> float:
    """Park and Miller's generator, which gives the same numbers compiled and interpreted."""
    state[0] = state[0] * 48_271 % 2_147_483_647
    return state[0] / 2_147_483_647


@register_jitable
def _score(objective: Objective, slacks: Array) -> float:
    return slacks.sum() if objective.is_joint else slacks.min()


@register_jitable(inline="always")
def _child(grid: Grid, node: Any, cell: Any) -> Any:
    beyond = cell - grid.intervals[grid.variable[node]]
    is_left = cell < grid.cut[node] if beyond < 0 else grid.table[grid.offset[node] + beyond]
    return grid.left[node] if is_left else grid.right[node]


@register_jitable
def _add_leaves(grid: Grid, roots: Array, row: Array, weights: Array, sums: Array) -> None:
    for node in roots:
        while grid.variable[node] >= 0:
            node = _child(grid, node, row[grid.variable[node]])
        for k in range(len(sums)):
            sums[k] += weights[node, k]


@register_jitable
def _slacks_of(grid: Grid, objective: Objective, pair: Array) -> Array:
    """How far each row is past each of its bounds."""
    slacks = -objective.bounds
    for side in range(2):
        _add_leaves(grid, grid.roots[:-1], pair[side], objective.weights[side], slacks[side])
    return slacks


@register_jitable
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


@register_jitable
def _best_cell(
    profiles: Array, cells: int, first: int, second: int, balance: float, state: Array
) -> int:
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
            best = cell if _random(state) * ties < 1 else best
    return best


@register_jitable
def _move(
    grid: Grid,
    objective: Objective,
    variable: int,
    is_free: bool,
    balance: float,
    pair: Array,
    slacks: Array,
    scratch: tuple[Array, Array],
    state: Array,
) -> None:
    """Give a variable its best cell: each row its own if it is free, or else one for both."""
    (profiles, stack), cells = scratch, grid.cells[variable]
    for side in range(2):
        _profile(
            grid, variable, pair[side], objective.weights[side], slacks[side], profiles[side], stack
        )
    shared = (
        -1
        if is_free
        else _best_cell(profiles, cells, 0, 1, 0.0 if objective.is_joint else balance, state)
    )
    for side in range(2):
        cell = _best_cell(profiles, cells, side, side, 0.0, state) if is_free else shared
        pair[side, variable] = cell
        for k in range(slacks.shape[1]):
            slacks[side, k] = profiles[side, cell, k]


@register_jitable
def _scratch(grid: Grid, objective: Objective) -> tuple[Array, Array]:
    profiles = np.zeros((2, grid.cells.max() + 1, objective.bounds.shape[1]))
    return profiles, np.zeros((grid.depth.max() + 1, 3), dtype=np.int32)


def hill_climb(
    grid: Grid, objective: Objective, free: Array, used: Array, best: Array, steps: int, seed: int
) -> float:
    """Improve the pair `best` in place until both rows pass, and return its score.

    Args:
        grid: The trees.
        objective: What the rows must do.
        free: For each variable, whether the rows may differ in it.
        used: The variables that any tree tests. It is shuffled.
        best: Cells, shape `(2, variables)`.
        steps: Moves of one variable, at most.
        seed: From 1 to 2**31 - 2.
    """
    state = np.full(1, seed, dtype=np.int64)
    pair, scratch, slacks = (
        best.copy(),
        _scratch(grid, objective),
        _slacks_of(grid, objective, best),
    )
    best_score = _score(objective, slacks)
    while len(used):
        for balance in _BALANCES:
            for place in range(len(used)):
                steps -= 1
                if best_score >= 0 or steps < 0:
                    return best_score
                other = place + int(_random(state) * (len(used) - place))
                used[place], used[other] = used[other], used[place]
                _move(
                    grid,
                    objective,
                    used[place],
                    free[used[place]],
                    balance,
                    pair,
                    slacks,
                    scratch,
                    state,
                )
                if _score(objective, slacks) > best_score:
                    best_score = _score(objective, slacks)
                    for variable in used:
                        best[0, variable], best[1, variable] = pair[0, variable], pair[1, variable]
        share = 1.0 if _random(state) < _FULL_RESTARTS else _REDRAWN
        for variable in used:
            is_new = _random(state) < share
            cell = int(_random(state) * grid.cells[variable])
            for side in range(2):
                pair[side, variable] = cell if is_new else best[side, variable]
        slacks = _slacks_of(grid, objective, pair)
    return best_score


def pair_score(grid: Grid, objective: Objective, pair: Array) -> float:
    """A pair's score, which is 0 or more if it meets the objective."""
    return _score(objective, _slacks_of(grid, objective, pair))


def best_cells(
    grid: Grid, weights: Array, bounds: Array, variable: int, rows: Array
) -> tuple[Array, Array]:
    """For each of some sides and each row, the best cell of one variable, and its score.

    Args:
        grid: The trees.
        weights: The leaves, for the constraints of all sides end to end.
        bounds: Shape `(sides, constraints)`.
        variable: The one that changes.
        rows: Cells, shape `(rows, variables)`.
    """
    sides, width = bounds.shape
    profile, slacks = np.zeros((grid.cells[variable] + 1, bounds.size)), np.zeros(bounds.size)
    stack = np.zeros((grid.depth.max() + 1, 3), dtype=np.int32)
    cells, scores = np.zeros((sides, len(rows)), np.int32), np.full((sides, len(rows)), -np.inf)
    for index in range(len(rows)):
        for k in range(bounds.size):
            slacks[k] = -bounds[k // width, k % width]
        _add_leaves(grid, grid.roots[:-1], rows[index], weights, slacks)
        _profile(grid, variable, rows[index], weights, slacks, profile, stack)
        for side in range(sides):
            for cell in range(grid.cells[variable]):
                score = np.inf
                for k in range(side * width, (side + 1) * width):
                    score = min(score, profile[cell, k])
                if score > scores[side, index]:
                    scores[side, index], cells[side, index] = score, cell
    return cells, scores
