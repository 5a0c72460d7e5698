"""Which of the user's rows get another decision when only some features change."""

import math
from typing import NamedTuple

import numpy as np

from .._math.forest import Array
from .._math.question import Question, Side
from .kernels import Kernel, best_cells
from .witness import WitnessBuilder

# Up to this many walks of a tree, asking the library about every value beats compiling.
_LIBRARY_WALKS, _LIBRARY_ROWS = 5e7, 1e6
_MOST_WALKS = 2e8  # Beyond that, a sample of several features' combinations is tried.
_VALUES_AT_ONCE = 4_000_000


class Flips(NamedTuple):
    """How far some features can push each row.

    Attributes:
        rows: The indices of the rows that lie in the domain.
        flipped: Those of them that flip.
        is_complete: Whether every combination of the features' values was covered.
        varied: The variables that were changed.
        cells: Their best cells, for each of the question's extremes: `(extremes, rows, varied)`.
        leads: How far each row then is towards that extreme: `(extremes, rows)`.
    """

    rows: Array
    flipped: Array
    is_complete: bool
    varied: Array
    cells: Array
    leads: Array


def find_flips(builder: WitnessBuilder, free: Array, question: Question, seed: int) -> Flips:
    """Push each row each way as far as the features can. The library confirms every flip."""
    grid, rows = builder.grid, np.flatnonzero(builder.inside.all(axis=1))
    varied = np.flatnonzero(free & grid.is_used())
    varied = varied[grid.cells[varied].argsort(kind="stable")]
    if not len(rows) or not len(varied):
        return Flips(rows, rows[:0], True, varied, np.zeros((0, 0, 0)), np.zeros((0, 0)))
    scan, sizes = _Scan(builder, rows, varied, question), grid.cells[varied].tolist()
    count, trees = len(rows) * math.prod(sizes), len(grid.roots) - 1
    if not Kernel.is_compiled and count <= min(_LIBRARY_ROWS, _LIBRARY_WALKS / trees):
        cells, is_complete = scan.by_library(np.array(list(np.ndindex(*sizes)))), True
    else:
        # One walk covers all cells of the last variable, which has the most.
        most = max(1, int(_MOST_WALKS / len(rows) / trees / len(question.extremes()) / 4))
        if is_complete := math.prod(sizes[:-1]) <= most:
            others = np.array(list(np.ndindex(*sizes[:-1])), dtype=int)
        else:
            others = np.random.default_rng(seed).integers(
                sizes[:-1], size=(min(most, 256), len(sizes) - 1)
            )
        cells = scan.by_trees(others)
    before, after = builder.outputs[rows], [scan.outputs(best) for best in cells]
    flips = np.any([question.flips(before, pushed) for pushed in after], axis=0)
    leads = np.stack([question.leads(pushed)[way] for way, pushed in enumerate(after)])
    return Flips(rows, rows[flips], is_complete or bool(flips.all()), varied, cells, leads)


class _Scan:
    """Two ways to each row's best cells, shape `(extremes, rows, varied)`."""

    def __init__(
        self, builder: WitnessBuilder, rows: Array, varied: Array, question: Question
    ) -> None:
        self._builder, self._varied, self._question = builder, varied, question
        self._rows, self._cells = builder.matrix[rows], builder.cells[rows]
        self._values = [builder.values_of(at) for at in varied]

    def outputs(self, cells: Array) -> Array:
        """The library's outputs for the rows with other cells. More cells repeat the rows."""
        changed = np.tile(self._rows, (len(cells) // len(self._rows), 1))
        for at, values, chosen in zip(self._varied, self._values, cells.T, strict=True):
            changed[:, self._builder.variables[at].columns] = values[chosen]
        return self._builder.ensemble._replay(changed)

    def by_library(self, combinations: Array) -> Array:
        """Have the library predict every row with every combination of cells."""
        count, at_once = len(self._rows), max(1, _VALUES_AT_ONCE // self._rows.size)
        parts = np.split(combinations, range(at_once, len(combinations), at_once))
        outputs = np.concatenate([self.outputs(part.repeat(count, axis=0)) for part in parts])
        leads = self._question.leads(outputs).reshape(-1, len(combinations), count)
        return combinations[leads.argmax(axis=1)]

    def by_trees(self, others: Array) -> Array:
        """For each combination of the other variables, profile the last one on the parsed trees."""
        extremes = self._question.extremes()
        # Two at a time share a walk. All would take too much memory with many classes.
        found = [self._push(extremes[at : at + 2], others) for at in range(0, len(extremes), 2)]
        return np.concatenate(found)

    def _push(self, sides: list[Side], others: Array) -> Array:
        grid, trial, own = self._builder.grid, self._cells.copy(), self._cells[:, self._varied]
        weights = grid.value @ np.vstack([side.matrix for side in sides]).T
        bounds, best = np.stack([side.bounds for side in sides]), np.stack([own] * len(sides))
        scores = np.full(best.shape[:2], -np.inf)
        # First with the row's own other cells, which a sample might lack.
        for combination in [own[:, :-1], *others] if others.size else others:
            trial[:, self._varied[:-1]] = combination
            cells, tried = best_cells(grid, weights, bounds, int(self._varied[-1]), trial)
            side, row = np.nonzero(tried > scores)
            best[side, row] = np.column_stack([trial[row][:, self._varied[:-1]], cells[side, row]])
            scores = np.maximum(scores, tried)
        return best
